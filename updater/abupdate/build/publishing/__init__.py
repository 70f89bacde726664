"""Putting releases into channels."""
