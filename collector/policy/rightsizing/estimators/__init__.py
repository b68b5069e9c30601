"""A file for each estimator. The manager finds them here."""
