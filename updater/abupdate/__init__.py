"""An image builder and A/B updater for Raspberry Pi appliances on Btrfs."""

__version__ = "0.1.0"
