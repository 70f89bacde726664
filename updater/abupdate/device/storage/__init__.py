"""Btrfs, and the two strategies of laying releases on it."""
