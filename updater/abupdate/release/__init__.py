"""The formats: manifest, bundle and channel index."""
