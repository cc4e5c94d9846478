"""Describes a job's memory at the moment when a request failed, from the frames that made it."""

import sys
from collections import Counter
from itertools import takewhile
from types import FrameType
from typing import Any, Final

from gpuwatch.probes.torch import frame_locals
from gpuwatch.probes.torch.known_models import Known, named_modules, named_weights, unseen_by_modes
from gpuwatch.probes.torch.memory import allocator, need
from gpuwatch.probes.torch.memory.census import Census
from gpuwatch.probes.torch.memory.gauge import Gauge
from gpuwatch.probes.torch.memory.holders import Search
from gpuwatch.probes.torch.saved_tensors import (
    leaves_of,
    node_of,
    nodes_under,
    saved_by,
    storage_of,
    weight_of,
)
from gpuwatch.records.memory import MemoryKinds, Need, OutOfMemory
from gpuwatch.records.places import Place
from gpuwatch.records.structs import clean_text
from gpuwatch.sampling.host.job import resident_bytes
from gpuwatch.sampling.stacks.origins import is_library
from gpuwatch.sampling.stacks.sites import place_at
from gpuwatch.session.session import Session

PATIENCE_S: Final = 0.3
_MOST_MODULES: Final = 3
# These functions of torch's say what asked for memory, whatever they have called.
_PHASES: Final = {"_engine_run_backward": "backward", "_next_data": "data"}
# These count only if torch's own code asked, since an optimizer's closure runs the whole pass.
_UPDATING: Final = ("_use_grad", "_init_group")

Lines = list[tuple[FrameType, int]]  # innermost first


def describe(session: Session, lines: Lines, device: Any, requested: int | None) -> OutOfMemory:
    with unseen_by_modes():
        return _Moment(session, lines, device, requested).record()


def _is_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.")


class _Moment:
    def __init__(self, session: Session, lines: Lines, device: Any, requested: int | None) -> None:
        torch, gauge = sys.modules["torch"], session.state(Gauge)
        self._session, self._gauge, self._device = session, gauge, device
        self._lines, self._requested = lines, requested
        self._frames = frames = [frame for frame, _ in lines]
        self._calls = [f for f in frames if f.f_code is torch.nn.Module._call_impl.__code__]
        self._has_called_the_model = gauge.call.ended_steps == session.counter.steps
        self._reading = allocator.allocated(device.index) if device.type == "cuda" else None
        self._in_use = self._reading.now_bytes if self._reading else resident_bytes() or 0

        variables = [value for _, value in frame_locals.of_frames(frames)]
        self._models = session.state(Known).models(variables)
        self._optimizers = session.state(Known).optimizers()
        self._census = census = Census(self._models, self._optimizers, device)
        # What a module holds in the middle of its call is gone once that returns.
        outside = frames[frames.index(self._calls[-1]) + 1 :] if self._calls else frames
        search = Search(census, gauge.call.first_node, PATIENCE_S)
        self._holders = search.among(outside)
        tensors = [value for value in variables if issubclass(type(value), torch.Tensor)]
        live = search.of_this_pass + tensors
        self._pass = _Pass(census, self._models, live, gauge.call.first_node)
        self._other = max(0, self._in_use - census.of_the_model - self._pass.total_bytes)

    def record(self) -> OutOfMemory:
        census, gauge, reading = self._census, self._gauge, self._reading
        first_other = gauge.other.first_bytes if self._device == gauge.device else None
        of_the_model = census.parameters, census.gradients, census.optimizer
        return OutOfMemory(
            self._in_use,
            self._asked_at(),
            self._holders,
            pool="gpu" if reading else "host",
            requested_bytes=self._requested,
            phase=self._phase(),
            module=self._running_module(),
            kinds=MemoryKinds(*of_the_model, self._pass.total_bytes, self._other),
            activations_by_module=dict(self._pass.by_module.most_common(_MOST_MODULES)),
            shape=gauge.call.shapes.latest if self._has_called_the_model else (),
            shapes=gauge.call.shapes.summary(),
            grown_bytes=None if first_other is None else self._other - first_other,
            card=allocator.card(self._device.index, reading.reserved_bytes) if reading else None,
            need=self._need() if reading else None,
        )

    def _asked_at(self) -> Place | None:
        for frame, line in self._lines:
            if not is_library((code := frame.f_code).co_filename):
                return place_at(code.co_filename, line, code.co_name)
        return None

    def _phase(self) -> str:
        names = {frame.f_code.co_name for frame in self._frames if _is_torchs(frame)}
        if found := next((phase for name, phase in _PHASES.items() if name in names), None):
            return found
        if any(frame.f_code.co_name in _UPDATING for frame in takewhile(_is_torchs, self._frames)):
            return "optimizer"
        if not self._has_called_the_model:
            return "other" if self._session.counter.steps else "startup"
        if not self._gauge.call.is_training:
            return "eval"
        return "forward" if self._calls or self._gauge.call.awaits_backward else "other"

    def _running_module(self) -> str | None:
        """Returns the innermost that has a name. One may be no child of any model."""
        names = {id(module): name for name, module in named_modules(self._models)}
        running = (id(dict(frame_locals.locals_of(frame)).get("self")) for frame in self._calls)
        return next((clean_text(names[each]) for each in running if names.get(each)), None)

    def _need(self) -> Need:
        gauge, phase = self._gauge, self._phase()
        weights = (weight for _, weight in named_weights(self._models))
        to_come = need.to_come(self._optimizers, weights, self._device)
        fixed = self._census.of_the_model + to_come.gradients + to_come.optimizer
        if self._device != gauge.device or phase in ("data", "other", "startup"):
            return Need(fixed + self._other, to_come.update, None, None)
        asked = 0 if phase == "optimizer" else self._requested or 0
        used = self._in_use - self._census.of_the_model - gauge.other.latest_bytes + asked
        shape, modules = gauge.call.shapes.latest, named_modules(self._models)
        batch_bytes = need.of_the_batch(
            max(used, gauge.measured_activations()),
            max(asked, self._pass.largest_bytes),
            need.layers_among((module for _, module in modules), self._device),
            self._pass.weights_used if self._calls and phase == "forward" else None,
            shape,
        )
        batch_size = self._session.detector.batches.latest_size() or next(iter(shape), None)
        return Need(fixed + gauge.other.latest_bytes, to_come.update, batch_bytes, batch_size)


class _Pass:
    """The activations of the pass in progress: what its graph has saved, and its live tensors."""

    def __init__(
        self, census: Census, models: list[Any], tensors: list[Any], first_node: int
    ) -> None:
        self.by_module: Counter[str] = Counter()
        self.weights_used: set[int] = set()  # the addresses of their storages
        self.total_bytes = self.largest_bytes = 0
        names = {id(weight): clean_text(name) for name, weight in named_weights(models)}
        module = None
        module_of: dict[Any, str | None] = {}  # for each node
        for number, node in reversed(nodes_under(tensors)):
            if number < first_node:
                continue
            if (weight := weight_of(node)) is not None:
                module = names.get(id(weight), module)
            module_of[node] = module
            self.weights_used.update(storage_of(leaf)[0] for leaf in leaves_of(node))
            for saved in saved_by(node):
                self.weights_used.add(storage_of(saved)[0])  # A frozen one has no node.
                self._add(census.add([saved]), module)
        for tensor in tensors:
            if (node := node_of(tensor)) is not None:
                self._add(census.add([tensor]), module_of.get(node))

    def _add(self, size_bytes: int, module: str | None) -> None:
        self.total_bytes += size_bytes
        self.largest_bytes = max(self.largest_bytes, size_bytes)
        if module is not None and size_bytes:
            self.by_module[module] += size_bytes
