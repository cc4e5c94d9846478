class UsageError(Exception):
    """Bad usage or input. The message is shown as it is, and the exit code is 2."""
