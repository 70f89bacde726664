"""Where releases come from. A source says what it offers and hears the result, and changes no device."""
