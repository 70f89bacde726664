"""What mkosi's scripts do to a release's tree, and check in it."""
