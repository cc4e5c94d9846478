"""The command line: finds the command, runs it, and turns what goes wrong into one line."""

import os
import sys

from gpuwatch_tui.commands import table
from gpuwatch_tui.errors import UsageError


def main(words: list[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    first = words[0] if words else ""
    command = table.COMMANDS.get(first, table.VIEW)
    arguments = table.parser_for(first).parse_args(words if command is table.VIEW else words[1:])
    module = "remote" if command is table.VIEW and arguments.ssh else command.module
    try:
        return int(table.load(module).run(arguments))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UsageError, OSError) as error:
        from gpuwatch_tui.units import printable

        print(f"gpuwatch: {printable(str(error))}{_near_miss(first)}", file=sys.stderr)
        return 2


def _near_miss(word: str) -> str:
    """A mistyped command is taken for the name of a run."""
    import difflib

    close = difflib.get_close_matches(word, table.COMMANDS, n=1, cutoff=0.8)
    return f" Did you mean `gpuwatch {close[0]}`?" if close and close[0] != word else ""
