"""Making patches."""
