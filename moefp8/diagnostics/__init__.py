"""Self-tests, reports, accuracy and timing."""
