"""The command line: finds the command, runs it, and turns what goes wrong into one line."""

import os
import sys

from gpuwatch import system
from gpuwatch_tui import importing
from gpuwatch_tui.commands import table
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs.printing import discard_output, tell

# These start a job, or talk to one on this machine.
_NEED_LINUX = ("demo", "exporter", "profile", "stacks")
_NOT_ON_WINDOWS = ("run", "sync")  # On macOS, `run` starts its command, which is not watched.


def main(words: list[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    first = words[0] if words else ""
    is_view = first not in table.COMMANDS
    # A stream that the shell has closed is None, and print() takes that for stdout.
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    try:
        with importing.without_collections():
            parser = table.parser_for(first)
        arguments = parser.parse_args(words if is_view else words[1:])
        _check_system(first)
        return int(table.load(first).run(arguments))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has left, as `head` does.
        discard_output()
        return 0
    except (UsageError, OSError) as error:
        meant = _meant(words) if is_view and words else None
        stop = "" if str(error).endswith(".") else "."
        tell(f"{error}{stop} Did you mean `gpuwatch {meant}`?" if meant else str(error))
        return 2


def _check_system(command: str) -> None:
    if (command in _NEED_LINUX and not system.IS_LINUX) or (
        command in _NOT_ON_WINDOWS and system.IS_WINDOWS
    ):
        raise UsageError(
            f"`gpuwatch {command}` does not work on {system.NAME}. Run it on the job's own "
            "machine, or watch that from here with `gpuwatch --ssh HOST`."
        )


def _meant(words: list[str]) -> str | None:
    """Guesses the command that was meant, since what is no command is taken for a run's name."""
    import difflib
    import shlex

    first, rest = words[0], words[1:]
    named = next((word for word in rest if word in table.COMMANDS), None)
    if first == "help":
        return f"{named} --help" if named else "--help"
    if first == "version":
        return "--version"
    command = rest if first == "--" else words
    if any(word.endswith(".py") for word in command) and not command[0].startswith("-"):
        return "run -- " + ("python " if command[0].endswith(".py") else "") + shlex.join(command)
    if named and first.startswith("-") and "--ssh" not in words:
        return shlex.join([named, *(word for word in words if word != named)])
    close = difflib.get_close_matches(first, table.COMMANDS, n=1, cutoff=0.8)
    return close[0] if close else None
