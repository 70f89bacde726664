"""Running mkosi: its workspace, its cached layers, and its results."""
