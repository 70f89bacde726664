"""The boot loader: its entries, its one-shot and its partition."""
