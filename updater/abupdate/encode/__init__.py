"""Making deltas."""
