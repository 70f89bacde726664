"""Formats: manifests, signatures and bundles, and writing the tree that they describe."""
