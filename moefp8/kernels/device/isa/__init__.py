"""Instructions and number formats."""
