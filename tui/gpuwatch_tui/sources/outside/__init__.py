"""Looks from outside into a Python process that need not have the shim."""
