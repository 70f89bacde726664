"""Trial, commit, fallback, rollback and clean-up."""
