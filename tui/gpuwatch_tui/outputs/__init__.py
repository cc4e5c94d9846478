"""Results as plain text and JSON, for commands that print and exit."""
