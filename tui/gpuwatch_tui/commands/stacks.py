"""`gpuwatch stacks [RUN]`: asks a running job where each of its threads and workers is."""

import contextlib
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpuwatch.records.requests import SendStacks
from gpuwatch.records.structs import Stacks
from gpuwatch_tui.commands import options
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs import objects, phrases
from gpuwatch_tui.outputs.printing import print_json, print_lines
from gpuwatch_tui.sources.catalog import Catalog
from gpuwatch_tui.sources.job_socket import JobSocket, live_sockets

_PATIENCE_S = 3.0
_SILENT = "no answer: it is stopped, or a call is holding the GIL. py-spy dump can still look"


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    catalog = Catalog()
    folder = catalog.find_running(arguments.run)
    addresses = live_sockets(folder.parent).get(folder.name)
    if not addresses:
        ended = catalog.open(str(folder))
        if ended.state == "running":
            raise UsageError(f"{ended.name} has no socket on this machine: ask on the job's own")
        raise UsageError(f"{ended.name} is {ended.state}. `gpuwatch report` shows how it ended.")
    answers = _ask(addresses)
    if arguments.json:
        print_json({"ranks": [_as_object(rank, answer) for rank, answer in answers.items()]})
    else:
        for rank, answer in answers.items():
            title = f"Rank {rank}, " if len(answers) > 1 else ""
            for stack in answer.stacks if answer else ():
                first, *frames = phrases.stack_lines(stack)
                print_lines([title + first, *frames, ""])
            if answer is None:
                print_lines([title + _SILENT])
    return 0 if all(answers.values()) else 1


def _ask(addresses: dict[int, Path]) -> dict[int, Stacks | None]:
    with contextlib.ExitStack() as stack:
        jobs = {
            rank: stack.enter_context(contextlib.closing(JobSocket(address)))
            for rank, address in sorted(addresses.items())
        }
        for job in jobs.values():
            job.ask(SendStacks())
        deadline = time.monotonic() + _PATIENCE_S
        answers: dict[int, Stacks | None] = {}
        for rank, job in jobs.items():
            frames = job.receive(max(0.0, deadline - time.monotonic()))
            records = (record for frame in frames for record in frame.records)
            answers[rank] = next((record for record in records if isinstance(record, Stacks)), None)
        return answers


def _as_object(rank: int, answer: Stacks | None) -> objects.Object:
    stacks = [objects.stack(stack) for stack in answer.stacks] if answer else []
    return {"rank": rank, "error": None if answer else _SILENT, "stacks": stacks}
