"""A model of the Raspberry Pi's firmware, for checking a build and for QEMU, which cannot run it."""
