"""Multi-modal factor analysis with donor random effects."""
