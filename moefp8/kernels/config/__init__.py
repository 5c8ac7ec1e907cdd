"""What host and device both read: Specs, argument records and tile arithmetic."""
