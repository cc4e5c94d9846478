"""Asks another program one question, from a thread of ours."""

import subprocess
from typing import Final

_PATIENCE_S: Final = 20


def output_of(command: list[str], variables: dict[str, str]) -> bytes | None:
    """Returns None if the program is missing, fails or takes too long."""
    try:
        return subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            timeout=_PATIENCE_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
