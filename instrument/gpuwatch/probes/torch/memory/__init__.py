"""Measures what the memory is made of, and what held it when it ran out."""
