"""The `gpuwatch` command. Nothing here is a public Python interface."""
