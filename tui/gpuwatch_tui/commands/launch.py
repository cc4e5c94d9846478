"""`gpuwatch run -- COMMAND`: watches a command with no edit to it."""

import os
import signal
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

import gpuwatch
from gpuwatch import settings
from gpuwatch_tui.errors import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "gpuwatch run [--name NAME] -- COMMAND..."
    parser.add_argument("--name", help="what to call the run (default: the script's name)")
    parser.add_argument(
        "command",
        metavar="COMMAND",
        nargs=REMAINDER,
        help="python, torchrun, mpirun, srun, a shell script and so on",
    )


def run(arguments: Namespace) -> int:
    """Becomes the command, so its signals, streams and exit code are simply its own."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise UsageError("give a command, as in: gpuwatch run -- python train.py")
    bootstrap = str(Path(gpuwatch.__file__).with_name("bootstrap"))
    paths = [bootstrap, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths), settings.LAUNCH_PID: str(os.getpid())}
    if arguments.name:
        variables[settings.LAUNCH_NAME] = arguments.name
    # Python ignores these, and exec would keep that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except (OSError, ValueError) as error:
        hint = f". Try: gpuwatch run -- python {command[0]}" if command[0].endswith(".py") else ""
        cause = getattr(error, "strerror", error)
        raise UsageError(f"cannot run '{command[0]}': {cause}{hint}") from error
