"""Working on a device from a workstation, over SSH."""
