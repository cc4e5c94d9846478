"""What each run was set up with, and where runs differ in that."""

import re
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from msgspec.structs import asdict

from gpuwatch_tui import units
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Run

Setup = dict[tuple[str, str], str]  # The keys are a setting's kind and name.

KINDS: Final = (
    *("work", "command", "config", "model", "optimizer", "torch", "loader"),
    *("code", "files", "versions", "environment", "hardware"),
)
# A job that trains has these, unless an earlier gpuwatch recorded it.
_NEWER_KINDS: Final = ("model", "optimizer", "torch")
_OPTION: Final = re.compile(r"--?[A-Za-z][^\s=]*")
_ASSIGNMENT: Final = re.compile(r"([-+]*[A-Za-z][\w.-]*)=(.*)", re.DOTALL)
_NEVER_THE_SAME: Final = ("environment", "SLURM_JOB_ID")
_BATCH_SIZE: Final = ("work", "batch size")
_SAME_BATCH: Final = 1.05  # Batches that are filled by length vary a little.


class Difference(NamedTuple):
    kind: str
    name: str
    values: list[str | None]  # Each run has one, which is None if it has no such setting.


def describe(run: Run) -> Setup:
    lead = run.lead
    loader = asdict(lead.loaders[-1]) if lead.loaders else {}
    groups: dict[str, Iterable[tuple[str, object]]] = {
        "work": [*_batches(lead), ("ranks", run.world_size)],
        "loader": [(name, value) for name, value in loader.items() if name != "batch_size"],
        "model": _model(lead),
        "hardware": _hardware(run),
    }
    groups |= {kind: values.items() for kind, values in lead.setup.items() if kind in KINDS}
    settings: dict[str, object] = {}
    if lead.settings is not None:
        settings["torch threads"] = lead.settings.threads
        settings["anomaly detection"] = lead.settings.anomaly_detection
        settings["cudnn.benchmark"] = lead.settings.cudnn_benchmark
    if (environment := lead.environment) is not None:
        groups["command"] = _arguments(environment.command)
        groups["code"] = [("commit", environment.git_commit), ("folder", environment.directory)]
        groups["versions"] = environment.versions.items()
        settings |= environment.variables
    groups["environment"] = settings.items()
    return {
        (kind, name): str(value)
        for kind, pairs in groups.items()
        for name, value in pairs
        if value is not None
    }


def _batches(process: Process) -> Iterator[tuple[str, int | None]]:
    sizes = [s.samples / s.steps for s in process.steps.stretches.items if s.samples]
    per_step = round(statistics.median_high(sizes)) if sizes else None
    batch_size = process.loaders[-1].batch_size if process.loaders else None
    yield "batch size", batch_size or per_step
    if batch_size and per_step:
        yield "batches a step", max(1, round(per_step / batch_size))


def _model(process: Process) -> Iterator[tuple[str, str]]:
    if (size := process.model_size) is not None:
        yield "parameters", units.count(size.parameters)
        yield "trainable parameters", units.count(size.trainable_parameters)
        yield "dtypes", ", ".join(size.dtypes)


def _hardware(run: Run) -> Iterator[tuple[str, object]]:
    hosts = sorted({process.start.host for process in run.ranks if process.start})
    yield "host", ", ".join(hosts)
    if host := next(filter(None, (process.host.latest for process in run.ranks)), None):
        yield "CPU cores", f"{host.cores:g}"
        yield "RAM", host.memory_total_bytes and units.size(host.memory_total_bytes)
    if job := run.lead.job.latest:
        yield "cores allowed", job.cores_allowed
    latest = (series.latest for process in run.ranks for series in process.gpus.values())
    gpus = {gpu.uuid or gpu.index: gpu for gpu in latest if gpu is not None}.values()
    models = Counter(gpu.name or "unknown" for gpu in gpus)
    yield "GPUs", ", ".join(f"{n} × {name}" for name, n in sorted(models.items())) or None
    limits = sorted({round(gpu.power_limit_w) for gpu in gpus if gpu.power_limit_w})
    yield "GPU power limit", ", ".join(f"{limit} W" for limit in limits) or None


def _arguments(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pairs each option with the words after it, so that neither their order nor `=` matters."""
    found: defaultdict[str, list[str]] = defaultdict(list)
    name = "program"
    for word in command:
        if assignment := _ASSIGNMENT.fullmatch(word):
            found[assignment[1]].append(assignment[2])
            name = "arguments"
        elif _OPTION.fullmatch(word):
            name = word
            found.setdefault(name, [])
        elif word.endswith(".py") and len(found["program"]) == 1 and "-m" not in found:
            found["program"].append(word)  # It may follow a flag of Python's own, such as -u.
            name = "arguments"
        else:
            found[name].append(word)
    for name, words in found.items():
        yield name, shlex.join(words) or "given"


def differences(setups: Sequence[Setup]) -> list[Difference]:
    keys = list(dict.fromkeys(key for setup in setups for key in setup))
    keys.sort(key=lambda key: KINDS.index(key[0]))
    kinds = [{kind for kind, _ in setup} for setup in setups]
    found = []
    for key in keys:
        values = [setup.get(key) for setup in setups]
        if key[0] == "work":  # Where it is missing it is unknown, which is no difference.
            sizes = [int(value) for value in values if value]
            differs = max(sizes) > min(sizes) * (_SAME_BATCH if key == _BATCH_SIZE else 1)
        elif key[0] in _NEWER_KINDS:
            recorded = {v for v, has in zip(values, kinds, strict=True) if key[0] in has}
            differs = len(recorded) > 1
        else:
            differs = len(set(values)) > 1
        if differs and key != _NEVER_THE_SAME:
            found.append(Difference(*key, values))
    return found
