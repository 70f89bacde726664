"""Backups of a device's data with restic, and restoring one."""
