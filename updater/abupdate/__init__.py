"""An image builder and A/B updater for Raspberry Pi appliances on Btrfs."""

__version__ = "0.3.0"
JSON_FORMAT = 1  # of all that commands and the API answer
