"""A comparison in words, tables and charts, and as JSON."""
