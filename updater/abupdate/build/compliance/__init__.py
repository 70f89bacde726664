"""Knowing what a release holds: its SBOM, newer versions, licence texts and sources."""
