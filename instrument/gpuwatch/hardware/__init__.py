"""Readings of the GPUs, the host and a job's processes, for the shim and the viewer alike."""
