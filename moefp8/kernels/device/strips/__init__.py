"""The layer for a token or two, in two launches and with no sort."""
