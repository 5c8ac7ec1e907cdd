"""Records and rules that every layer above shares."""
