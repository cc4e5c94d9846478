"""Counts the floating-point operations of a sampled step, without changing how it runs."""
