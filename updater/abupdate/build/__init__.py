"""Running mkosi, and making disks and bundles."""
