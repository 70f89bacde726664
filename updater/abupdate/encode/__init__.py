"""Making bundles and deltas."""
