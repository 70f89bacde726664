"""The folders that fall back with a release, and what is set aside when they do."""
