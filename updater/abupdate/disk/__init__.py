"""The partition table, FAT and mounts."""
