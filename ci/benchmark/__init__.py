"""What ci/bench runs."""
