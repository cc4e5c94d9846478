"""Runs → what differs between them, and how sure that is. Pure."""
