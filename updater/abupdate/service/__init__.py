"""The only way to a device, for the command line, the API and all that systemd starts."""
