"""A maker's project: its settings, its files, its lock file, and what has changed in them."""
