"""Listing, scanning and writing a file tree."""
