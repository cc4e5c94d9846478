"""Finds how far a script means to go, from its progress bars, schedulers and loaders."""
