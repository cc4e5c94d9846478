"""Batches records on a background thread, and sends them to the journal and to viewers."""
