"""Decoding patches. The encoder is in `encode`."""
