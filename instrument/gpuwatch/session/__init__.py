"""One watched process: who it is, what it ran with, and how it ended."""
