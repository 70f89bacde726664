"""Making the disk image."""
