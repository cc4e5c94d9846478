"""Rules that set the ranks of a run beside one another."""
