"""Runs the user's command on a hang, a death or another urgent finding."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch_tui.diagnosis.finding import Severity
from gpuwatch_tui.diagnosis.rules import RULES
from gpuwatch_tui.diagnosis.verdict import Verdict, judge_gpu
from gpuwatch_tui.model.machine import Machine
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import death, objects
from gpuwatch_tui.outputs.printing import json_text, tell

_TIMEOUT_S = 60
_OF_A_GPU = {rule.kind for rule in RULES if rule.check_gpu}


class _Lasting(NamedTuple):
    """A trouble that is told once, though a forecast may come and go."""

    run_id: str
    kind: str
    step: int | None


class Alerts:
    """Runs the command once for each trouble, as it appears. The details go to its standard input
    and never into its text, since they hold whatever the job said."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._raised: set[object] = set()
        self._threads: list[threading.Thread] = []

    def check(self, machine: Machine, runs: list[tuple[Run, Verdict]]) -> None:
        troubles = dict(_troubles(machine, runs))
        for key, details in troubles.items():
            if key not in self._raised:
                thread = threading.Thread(target=self._run, args=(json_text(details),), daemon=True)
                thread.start()
                self._threads = [*(t for t in self._threads if t.is_alive()), thread]
        self._raised = {key for key in self._raised if isinstance(key, _Lasting)} | set(troubles)

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def _run(self, details: str) -> None:
        line = details.encode() + b"\n"
        try:
            done = subprocess.run(
                self._command, shell=True, input=line, stdout=sys.stderr, timeout=_TIMEOUT_S
            )
            if done.returncode:
                tell(f"the alert command exited with {done.returncode}")
        except (OSError, subprocess.TimeoutExpired) as error:
            tell(f"the alert command failed: {error}")


def _troubles(
    machine: Machine, runs: list[tuple[Run, Verdict]]
) -> Iterator[tuple[object, objects.Object]]:
    def alert(kind: str, summary: str, **details: object) -> objects.Object:
        blank = {"run": None, "finding": None, "gpu": None}
        return {"kind": kind, "summary": summary, "host": machine.name, **blank, **details}

    local_faults = set()
    for sample in machine.latest_gpus():
        for fault in judge_gpu(sample):
            local_faults.add(fault.summary)
            yield fault.summary, alert(fault.kind, fault.summary, gpu=objects.gpu([sample]))
    for run, verdict in runs:
        heading = objects.run_heading(run)
        if (ending := death.of(run, verdict)) is not None:
            summary = f"{run.name} {run.culprit.state}: {run.error}"
            cause = objects.finding(ending.finding) if ending.finding else None
            yield (run.id, "death"), alert("death", summary, run=heading, finding=cause)
        is_running = run.state == "running"
        for found in verdict.findings:
            details = alert(found.kind, found.summary, run=heading, finding=objects.finding(found))
            if found.severity is Severity.STANDSTILL and is_running:
                yield (run.id, found.kind), details  # Its summary changes as it lasts.
            elif found.severity is Severity.FAULT and found.kind not in _OF_A_GPU:
                yield _Lasting(run.id, found.kind, found.step), details
            elif (
                found.severity is Severity.FAULT
                and is_running
                and found.summary not in local_faults
            ):
                yield found.summary, details
