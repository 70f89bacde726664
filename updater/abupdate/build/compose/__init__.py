"""A project's Compose file as quadlets: `model` reads it, and `release` makes the files for the build."""
