"""The command line. A command's code is imported only when it runs, to keep start-up short."""

import argparse
import importlib
import os
import sys
from types import ModuleType

from gpuwatch_tui.errors import UsageError

_OVERVIEW = """\
Watch model training live. Add `import gpuwatch; gpuwatch.watch()` to a script,
and run `gpuwatch` in another terminal. With no job, it shows the GPUs and host.

commands:
{}

`gpuwatch COMMAND --help` explains each."""


# name: (module, what it does, an example). A command with no description is not for people.
_COMMANDS = {
    "run": ("launch", "watch a command, with no edit to it", "run -- python train.py"),
    "demo": ("demo", "watch real training with a real bottleneck", "demo --fixed"),
    "runs": ("runs", "list the recorded runs, or delete old ones", "runs --prune 30"),
    "report": ("report", "explain a whole run", "report exp-7 --json"),
    "compare": (
        "compare",
        "put runs side by side, and say if a change helped",
        "compare old --vs new",
    ),
    "export": (
        "export",
        "write a run's steps or samples as a table or a timeline",
        "export exp-7 --output steps.csv",
    ),
    "profile": ("profile", "profile the next steps of a running job", "profile --steps 10"),
    "stacks": ("stacks", "show where a running job is", "stacks exp-7"),
    "trace": ("trace", "summarise profiler trace files", "trace before.json.gz after.json.gz"),
    "sync": ("sync", "send a run to Weights & Biases", "sync exp-7"),
    "exporter": ("exporter", "serve Prometheus metrics", "exporter --port 9555"),
    "doctor": ("doctor", "check the set-up, and say how to mend it", "doctor"),
    "_stream": ("stream", "", ""),
}


def _command(module: str) -> ModuleType:
    return importlib.import_module(f"gpuwatch_tui.commands.{module}")


def _parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    # Not argparse's subcommands, which cannot share the first word with an optional RUN.
    if words and words[0] in _COMMANDS:
        name, words = words[0], words[1:]
        module, description, example = _COMMANDS[name]
        program = f"gpuwatch {name}"
    else:
        listing = "\n".join(f"  {name:10}{c[1]}" for name, c in _COMMANDS.items() if c[1])
        module, description = "view", _OVERVIEW.format(listing)
        program, example = "gpuwatch", "--plain --on-alert 'mail -s gpuwatch $USER'"
    parser = argparse.ArgumentParser(
        program,
        description=description,
        epilog=f"example: gpuwatch {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new flag could break a script that abbreviates an old one
    )
    _command(module).add_arguments(parser)
    arguments = parser.parse_args(words)
    return "remote" if module == "view" and arguments.ssh else module, arguments


def main(words: list[str] | None = None) -> int:
    module, arguments = _parse(sys.argv[1:] if words is None else words)
    try:
        return int(_command(module).run(arguments))
    except UsageError as error:
        from gpuwatch_tui.units import printable

        print(f"gpuwatch: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
