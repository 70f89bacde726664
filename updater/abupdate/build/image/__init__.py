"""Running mkosi, and making the disk image."""
