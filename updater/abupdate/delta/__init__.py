"""Decoding patches. The encoder is in build.deltas."""
