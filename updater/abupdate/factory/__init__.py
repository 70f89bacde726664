"""Giving each card its identity and its secrets."""
