"""What the shim writes and the viewer reads: structs, their framing, and where runs live."""
