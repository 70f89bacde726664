"""The life cycle of an update, on a running device or on its disk."""
