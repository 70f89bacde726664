"""Where updates come from, and when: channels, hawkBit and USB sticks."""
