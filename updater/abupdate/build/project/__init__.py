"""Reading a maker's project: its settings, its files, and what has changed in them."""
