"""`gpuwatch _stream`: what `gpuwatch --ssh` runs on the host."""

import os
from argparse import ArgumentParser, Namespace

from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs import brief
from gpuwatch_tui.outputs.printing import tell
from gpuwatch_tui.sources.ssh.messages import GarbledError
from gpuwatch_tui.sources.ssh.streaming import Streamer


def add_arguments(parser: ArgumentParser) -> None:
    """There are none: all that the user typed comes in the stream, out of the shell's reach."""


def run(arguments: Namespace) -> int:
    if os.isatty(1):
        raise UsageError("_stream is for `gpuwatch --ssh HOST` to run, and not for a terminal")
    output = os.fdopen(os.dup(1), "wb", buffering=1 << 16)
    os.dup2(2, 1)  # what a library prints must not get into the stream
    streamer, code = Streamer(output, brief.of), 0
    try:
        streamer.serve(os.fdopen(0, "rb", buffering=0))
    except GarbledError as error:
        tell(f"the viewer's stream is garbled: {error}")
        code = 2
    os._exit(code)  # an orderly exit would flush into a link that may take nothing more
