"""Tries each thing that gpuwatch depends on, in this environment. Nothing leaves the machine."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final, Literal, NamedTuple

from gpuwatch import settings, system
from gpuwatch.records import paths
from gpuwatch.records.structs import GpuSample
from gpuwatch.sampling.gpu import BACKENDS
from gpuwatch.sampling.gpu.backend import Backend
from gpuwatch_tui import units
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.machine import faults, old_ecc_errors
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.live.local import LocalSampler

_OLDEST_TORCH: Final = (2, 5)
_TRIAL_TIMEOUT_S: Final = 180
_LITTLE_ROOM_BYTES: Final = 1 << 30
# It trains on the CPU, so that it takes no memory from a job on the GPU.
_TRIAL: Final = """
import gpuwatch; gpuwatch.watch()
import io, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    for batch in torch.utils.data.DataLoader(torch.ones(10, 2), 4):
        model(batch).sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), io.BytesIO())
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(torch.ones(10, 2), 4):
            model.eval()(batch)
    model.train()
"""
# In a job's shell, the launcher's variables make the trial look like a rank of it.
_OUT_OF_THE_WAY: Final = {"CUDA_VISIBLE_DEVICES": "", "GPUWATCH_TCP": "0"}
_TRIAL_PHASES: Final = ("data", "forward", "backward", "optimizer", "eval", "checkpoint")
_BY_HAND: Final = "gpuwatch.batches(), step() and phase() work without it."


class Check(NamedTuple):
    name: str
    state: Literal["ok", "note", "problem"]
    detail: str
    advice: str | None = None


def run_all(of_trackers: Iterable[Check] = ()) -> Iterator[Check]:
    if not system.IS_LINUX:
        yield from _as_a_viewer()
        return
    if not settings.is_on("GPUWATCH"):
        yield Check("shim", "problem", "GPUWATCH=0 turns it off", "Unset GPUWATCH.")
    yield from _drivers()
    yield from (check() for check in (_run_folder, _socket, _terminal))
    yield from of_trackers
    yield _torch()
    if installed_version("torch"):
        yield _probes()


def _as_a_viewer() -> Iterator[Check]:
    advice = "From here, use gpuwatch --ssh HOST, report, compare and trace."
    yield Check("system", "note", f"Jobs are watched on Linux, and this is {system.NAME}", advice)
    if ssh := shutil.which("ssh"):
        yield Check("ssh", "ok", ssh)
    else:
        yield Check("ssh", "problem", "There is no ssh on the PATH", "Install OpenSSH's client.")
    if not system.IS_WINDOWS:
        yield _terminal()


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _drivers() -> Iterator[Check]:
    """Checks each backend. Beside cards of one make, it is no news that another make is absent."""
    sampler = LocalSampler()
    gpus = sampler.snapshot().latest_gpus()
    sampler.close()
    for backend in BACKENDS:
        if broken := backend.broken_library():
            yield Check("driver", "problem", *broken)
        elif own := [gpu for gpu in gpus if sampler.gpus.backend_of(gpu.index) is backend]:
            yield _cards(backend, own)
        elif (is_loaded := backend.is_driver_loaded()) or not gpus:
            why = sampler.gpus.error_of(backend) or "No GPU was found"
            yield Check("driver", "problem" if is_loaded else "note", why, backend.no_cards_advice)


def _cards(backend: Backend, gpus: list[GpuSample]) -> Check:
    if faulty := [f"GPU {gpu.index}: {', '.join(faults(gpu))}" for gpu in gpus if faults(gpu)]:
        return Check("driver", "problem", "; ".join(faulty), backend.fault_advice)
    names = ", ".join(dict.fromkeys(gpu.name or "unnamed" for gpu in gpus))
    detail = f"{units.count(len(gpus), 'GPU')}: {names}"
    if earlier := [
        f"GPU {gpu.index} has had {units.count(errors, 'uncorrected memory error')}"
        for gpu in gpus
        if (errors := old_ecc_errors(gpu))
    ]:
        return Check("driver", "note", "; ".join([detail, *earlier]), backend.memory_errors_advice)
    return Check("driver", "ok", detail)


def _run_folder() -> Check:
    folder = paths.runs_folder()
    advice = "Set GPUWATCH_DIR to another, for the job and the viewer."
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b".")
        free_bytes = shutil.disk_usage(folder).free
    except OSError as error:
        return Check("run folder", "problem", f"Cannot write to {folder}: {error.strerror}", advice)
    detail = f"{folder}, with {units.size(free_bytes)} free"
    if free_bytes < _LITTLE_ROOM_BYTES:
        return Check("run folder", "note", detail, "Make room: gpuwatch runs --prune 30")
    return Check("run folder", "ok", detail)


def _socket() -> Check:
    import zmq

    try:
        path = paths.socket_folder() / f"doctor-{os.getpid()}"
        with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
            socket.bind(f"ipc://{path}")
            path.unlink()
    except (OSError, zmq.ZMQError) as error:
        advice = "Without it the view reads the journal, and cannot ask for a profile or stacks."
        return Check("socket", "problem", str(error), advice)
    if not zmq.has("curve"):
        advice = "To follow other nodes with no shared folder, install pyzmq from its wheel."
        return Check("socket", "note", "This ZeroMQ cannot encrypt", advice)
    return Check("socket", "ok", f"{path.parent}, with ZeroMQ {zmq.zmq_version()}")


def _terminal() -> Check:
    kind = os.environ.get("TERM", "dumb")
    if kind == "dumb" or not sys.stdout.isatty():
        advice = "In a pipe, or with TERM=dumb, the view prints plain lines. Over ssh, use ssh -t."
        return Check("terminal", "note", "This is not a full terminal", advice)
    columns, rows = shutil.get_terminal_size()
    detail = f"{kind}, {columns}×{rows}, {sys.stdout.encoding}"
    if "utf" not in sys.stdout.encoding.lower():
        return Check("terminal", "note", detail, "Charts are drawn in ASCII. Set LANG=C.UTF-8.")
    if columns < 80 or rows < 24:
        return Check("terminal", "note", detail, "Some figures are left out under 80×24.")
    return Check("terminal", "ok", detail)


def _torch() -> Check:
    if (version := installed_version("torch")) is None:
        return Check("torch", "note", f"Not installed for {sys.executable}", _BY_HAND)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH:
        advice = f"Detection has been tried from 2.5 on. {_BY_HAND}"
        return Check("torch", "problem", f"{version} is too old", advice)
    return Check("torch", "ok", version)


def _probes() -> Check:
    """Trains a few steps, and reads back what was recorded."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {name: value for name, value in os.environ.items() if "GPUWATCH" not in name}
        try:
            trial = subprocess.run(
                [sys.executable, "-c", _TRIAL],
                env=variables | {"GPUWATCH_DIR": folder, **_OUT_OF_THE_WAY},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TRIAL_TIMEOUT_S,
            )
            run = Catalog(Path(folder)).open(None)
        except (subprocess.TimeoutExpired, UsageError):
            return Check("probes", "problem", "A trial of six steps recorded nothing", _BY_HAND)
    if trial.returncode:
        return Check("probes", "problem", f"A trial failed: {run.error}", "Reinstall torch.")
    return _judge_trial(run)


def _judge_trial(run: Run) -> Check:
    time_ns = run.lead.progress.items[-1].time_ns
    works = {"steps": run.steps() == 6, "samples": run.samples() == 20}
    works |= {phase: phase in time_ns for phase in _TRIAL_PHASES}
    seen = ", ".join(name for name, is_right in works.items() if is_right) or "nothing"
    backends = {backend.name for backend in BACKENDS}  # Each has a check of its own.
    wrong = [f"{part} is off ({why})" for part, why in run.lead.off.items() if part not in backends]
    wrong += [f"{name} went unseen" for name, is_right in works.items() if not is_right]
    if wrong:
        advice = f"Try another version of torch, or a newer gpuwatch. {_BY_HAND}"
        return Check("probes", "problem", f"A trial measured {seen}; {'; '.join(wrong)}", advice)
    return Check("probes", "ok", f"A trial on the CPU measured {seen}")
