"""Every command, with its help. A command's code is imported only when it is named."""

import argparse
import importlib
from types import ModuleType
from typing import NamedTuple, NoReturn

from gpuwatch_tui.errors import UsageError


class Command(NamedTuple):
    does: str  # It is empty for a command that is not for people.
    examples: tuple[str, ...] = ()
    module: str | None = None  # It is needed only where it differs from the command's name.


COMMANDS = {
    "run": Command(
        "watch a command, with no edit to it",
        ("run -- python train.py", "run --name exp-7 -- torchrun --nproc-per-node 8 train.py"),
        module="launch",
    ),
    "demo": Command(
        "watch real training with a real bottleneck",
        ("demo", "demo --list", "demo validation --fixed"),
    ),
    "runs": Command("list the recorded runs, or delete old ones", ("runs", "runs --prune 30")),
    "report": Command("explain a whole run", ("report", "report exp-7 --html exp-7.html")),
    "compare": Command(
        "put runs side by side, and say if a change helped",
        ("compare old --vs new", "compare old@3 --vs new@3 --fail-if-slower 5"),
    ),
    "export": Command(
        "write a run's steps or samples as a table or a timeline",
        ("export exp-7 --output steps.csv", "export --format perfetto --output t.json"),
    ),
    "profile": Command(
        "profile the next steps of a running job", ("profile", "profile exp-7 --steps 10 --rank 0")
    ),
    "stacks": Command(
        "show where a running job, or any Python process, is",
        ("stacks", "stacks exp-7", "stacks 41872"),
    ),
    "trace": Command(
        "summarise profiler trace files", ("trace logs/", "trace before.json.gz after.json.gz")
    ),
    "sync": Command(
        "send a run to W&B, MLflow or TensorBoard",
        ("sync", "sync exp-7 --project speed --traces", "sync --to tensorboard"),
    ),
    "exporter": Command("serve Prometheus metrics", ("exporter --port 9555",)),
    "doctor": Command("check the set-up, and say how to mend it", ("doctor",)),
    "completion": Command(
        "print the script that completes these words in a shell",
        ("completion bash >> ~/.bashrc", "completion fish | source"),
    ),
    "_stream": Command("", module="stream"),
}
_LISTING = "\n".join(f"  {name:12}{each.does}" for name, each in COMMANDS.items() if each.does)
VIEW = Command(
    f"""\
Watch model training live. Add `import gpuwatch; gpuwatch.watch()` to a script,
and run `gpuwatch` in another terminal. With no job, it shows the GPUs and host.

commands:
{_LISTING}

`gpuwatch COMMAND --help` explains each.""",
    ("", "--ssh gpu-box", "--plain --on-alert 'mail -s gpuwatch $USER'"),
    module="view",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")


def load(first_word: str) -> ModuleType:
    module = COMMANDS.get(first_word, VIEW).module or first_word
    return importlib.import_module(f"{__package__}.{module}")


def _sentence(phrase: str) -> str:
    return f"{phrase[:1].upper()}{phrase[1:]}."


def parser_for(first_word: str) -> argparse.ArgumentParser:
    # argparse's subcommands cannot share the first word with an optional RUN.
    command = COMMANDS.get(first_word, VIEW)
    parser = _Parser(
        "gpuwatch" if command is VIEW else f"gpuwatch {first_word}",
        description=command.does if command is VIEW else _sentence(command.does),
        epilog="\n".join(["examples:", *(f"  gpuwatch {e}".rstrip() for e in command.examples)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # A new flag could break a script that abbreviates an old one.
    )
    load(first_word).add_arguments(parser)
    return parser
