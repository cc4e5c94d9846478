"""`gpuwatch stacks [RUN]`: shows where each thread and worker is, of a job or of any process."""

import re
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import NamedTuple

import psutil

from gpuwatch.records.requests import SendStacks
from gpuwatch.records.structs import Place, Stack
from gpuwatch_tui.commands import options, running_job
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs import objects, phrases
from gpuwatch_tui.outputs.printing import print_json, print_lines, wrapped
from gpuwatch_tui.sources.journal.catalog import Catalog, Entry
from gpuwatch_tui.sources.outside import snapshot
from gpuwatch_tui.sources.outside.py_spy import CannotLookError, NotPythonError

_PATIENCE_S = 3.0
_SILENT = "no answer: it is stopped, or a call is holding the GIL"
_PID = re.compile(r"[0-9]{1,7}")


class Answer(NamedTuple):
    rank: int | None  # A process with no shim has none.
    stacks: list[Stack]
    error: str | None = None


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        nargs="?",
        help=f"{options.RUN_HELP}; or the pid of any Python process of yours "
        "(default: the newest run that is running)",
    )
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    is_number = _PID.fullmatch(arguments.run or "")
    answers = _by_number(arguments.run) if is_number else _ask(arguments.run)
    if arguments.json:
        print_json({"ranks": [_as_object(answer) for answer in answers]})
    else:
        for answer in answers:
            _print(answer, f"Rank {answer.rank}, " if len(answers) > 1 else "")
    return int(any(answer.error for answer in answers))


def _by_number(wanted: str) -> list[Answer]:
    """A number may also be a run's name or the start of its id. A running job comes first."""
    catalog = Catalog()
    jobs = [entry for entry in catalog.entries() if entry.state == "running"]
    if not any(job.name == wanted or job.id.startswith(wanted) for job in jobs):
        if int(wanted) and psutil.pid_exists(int(wanted)):
            return _look_into(int(wanted), jobs)
        try:
            catalog.find(wanted)
        except UsageError:
            raise UsageError(f"no process has the pid {wanted}, and no run has that name") from None
    return _ask(wanted)


def _look_into(pid: int, jobs: list[Entry]) -> list[Answer]:
    """Reads it from outside, which works even while it holds the GIL. Where that cannot be done,
    a process that has the shim is asked instead."""
    job = next((job for job in jobs if pid in job.pids), None)
    rank = job.pids[pid] if job else None
    try:
        return [Answer(rank, snapshot.of_process(pid) + snapshot.of_descendants(pid))]
    except NotPythonError as error:  # It may be the shell script that started the job.
        stacks = snapshot.of_descendants(pid)
        return [Answer(rank, stacks, None if stacks else str(error))]
    except CannotLookError as error:
        asked = _ask(str(job.folder), pid) if job else []
        return [each for each in asked if not each.error] or [Answer(rank, [], str(error))]


def _ask(wanted: str | None, only_pid: int | None = None) -> list[Answer]:
    with running_job.running_job(wanted) as follower:
        reachable = [follower.run.process(rank) for rank in follower.reachable]
        pids = {each.rank: each.start.process.pid for each in reachable if each.start}
        asked = [each for each in reachable if only_pid in (None, pids.get(each.rank))]
        follower.ask(SendStacks(), [process.rank for process in asked])
        deadline = time.monotonic() + _PATIENCE_S
        while any(process.answer is None for process in asked) and time.monotonic() < deadline:
            time.sleep(0.02)
            follower.poll()
    answers = []
    for process in asked:
        if process.answer is not None:
            answers.append(Answer(process.rank, process.answer.stacks))
        else:
            advice = f"On its machine, `gpuwatch stacks {pids.get(process.rank)}` can still look"
            answers.append(Answer(process.rank, [], f"{_SILENT}. {advice}"))
    return answers


def _print(answer: Answer, title: str) -> None:
    # A job's own workers each say how long they have been loading, so they are never the same.
    for stack in _without_repeats(answer.stacks) if answer.rank is None else answer.stacks:
        first, *frames = phrases.stack_lines(stack)
        print_lines([title + first, *frames, ""])
    if answer.error is not None:
        print_lines(wrapped(title + answer.error))


def _without_repeats(stacks: Iterable[Stack]) -> list[Stack]:
    alike: dict[tuple[Place, ...], list[Stack]] = {}
    for stack in stacks:
        alike.setdefault(tuple(stack.places), []).append(stack)
    return [
        Stack(f"{first.owner}, and {len(rest)} more like it", first.places) if rest else first
        for first, *rest in alike.values()
    ]


def _as_object(answer: Answer) -> objects.Object:
    stacks = [objects.stack(stack) for stack in answer.stacks]
    return {"rank": answer.rank, "error": answer.error, "stacks": stacks}
