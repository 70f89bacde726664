"""Container images as part of a release."""
