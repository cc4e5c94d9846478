"""The command line. A command's code is imported only when it runs, to keep start-up short."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable

import gpuwatch
from gpuwatch_tui.errors import UsageError

_RUN_HELP = "a run's name, the start of its id, or its folder (default: the newest)"
_OVERVIEW = """\
Watch model training live. Add `import gpuwatch; gpuwatch.watch()` to a script,
and run `gpuwatch` in another terminal. With no job, it shows the GPUs and host.

commands:
{}

`gpuwatch COMMAND --help` explains each."""


def _days(text: str) -> float:
    try:
        if 0 <= (days := float(text)) < float("inf"):
            return days
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days, such as 30")


def _json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _run_and_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help=_RUN_HELP)
    _json_flag(parser)


def _view(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--once", action="store_true", help="print one snapshot and exit")
    mode.add_argument("--plain", action="store_true", help="print a line at intervals")
    _run_and_json(parser)
    parser.add_argument(
        "--on-alert",
        metavar="COMMAND",
        help="with --plain: run this shell command on a hang, a death or a GPU fault, "
        "with the details as JSON on its standard input",
    )
    parser.add_argument("--version", action="version", version=f"gpuwatch {gpuwatch.__version__}")


def _launch(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpuwatch run [--name NAME] -- COMMAND..."
    parser.add_argument("--name", help="what to call the run (default: the script's name)")
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER)


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenario", metavar="SCENARIO", nargs="?", default="slow-data")
    parser.add_argument("--list", action="store_true", help="list the scenarios")
    parser.add_argument("--fixed", action="store_true", help="run it with its fault mended")
    _json_flag(parser)


def _runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prune", metavar="DAYS", type=_days, help="delete runs that ended more than DAYS ago"
    )
    _json_flag(parser)


# name: (module, what it does, an example, its arguments)
_COMMANDS: dict[str, tuple[str, str, str, Callable[[argparse.ArgumentParser], None]]] = {
    "run": ("launch", "watch a command, with no edit to it", "run -- python train.py", _launch),
    "demo": ("demo", "watch real training with a real bottleneck", "demo --fixed", _demo),
    "runs": ("runs", "list the recorded runs, or delete old ones", "runs --prune 30", _runs),
    "report": ("report", "explain a whole run", "report exp-7 --json", _run_and_json),
    "stacks": ("stacks", "show where a running job is", "stacks exp-7", _run_and_json),
}


def _parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    # Not argparse's subcommands, which cannot share the first word with an optional RUN.
    if words and words[0] in _COMMANDS:
        name, words = words[0], words[1:]
        module, description, example, add_arguments = _COMMANDS[name]
        program = f"gpuwatch {name}"
    else:
        listing = "\n".join(f"  {name:10}{command[1]}" for name, command in _COMMANDS.items())
        module, description, add_arguments = "view", _OVERVIEW.format(listing), _view
        program, example = "gpuwatch", "--plain --on-alert 'mail -s gpuwatch $USER'"
    parser = argparse.ArgumentParser(
        program,
        description=description,
        epilog=f"example: gpuwatch {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new flag could break a script that abbreviates an old one
    )
    add_arguments(parser)
    return module, parser.parse_args(words)


def main(words: list[str] | None = None) -> int:
    module, arguments = _parse(sys.argv[1:] if words is None else words)
    try:
        return int(importlib.import_module(f"gpuwatch_tui.commands.{module}").run(arguments))
    except UsageError as error:
        from gpuwatch_tui.units import printable

        print(f"gpuwatch: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
