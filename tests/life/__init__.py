"""A device's life against a real channel, in seeded random steps."""
