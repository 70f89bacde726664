"""Keeping channels, in a folder or on a host."""
