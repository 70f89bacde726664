"""What lies on a card: the formats that `build` writes and `device` reads, and access to them."""
