"""What a device knows of itself: its settings, state, keys and history, and the facts of this boot."""
