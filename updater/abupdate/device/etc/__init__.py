"""The local changes to /etc."""
