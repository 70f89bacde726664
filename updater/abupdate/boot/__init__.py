"""All that knows systemd-boot or U-Boot. A device uses it through `loader.BootLoader` alone."""
