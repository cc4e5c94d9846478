"""Adds up the latest sampled steps, and records the time of each module."""

from collections import Counter, deque
from dataclasses import dataclass, field
from statistics import median
from typing import Final, NamedTuple

from gpuwatch.probes.torch import graphs, setup
from gpuwatch.probes.torch.module_tree import NamedModule
from gpuwatch.probes.torch.sampled_step import SampledStep, Spoiled
from gpuwatch.records.modules import Limit, Modules, ModuleTime
from gpuwatch.records.structs import clean_text
from gpuwatch.session.session import Session

PROBE: Final = "timing modules"
_KEPT_STEPS: Final = 12
_MOST_RECORDED: Final = 1500
_LONGEST_NAME: Final = 100
_NO_DEVICE: Final = (None, "cpu", "meta")


class _Times(NamedTuple):
    calls: float
    forward_ns: float
    backward_ns: float


@dataclass
class _Model:
    """A model's modules as last seen, and their times by name in each step that is kept."""

    modules: list[NamedModule]
    steps: deque[dict[str, _Times]] = field(default_factory=lambda: deque(maxlen=_KEPT_STEPS))

    def usual_times(self, name: str) -> _Times:
        """The median leaves out a step that was disturbed. A module that runs only in some steps,
        as a GAN's generator may, has its time spread over them all."""
        seen = [step[name] for step in self.steps if name in step]
        if not seen:
            return _Times(0, 0, 0)
        return _Times(*(self._spread(column) for column in zip(*seen, strict=True)))

    def _spread(self, values: tuple[float, ...]) -> float:
        taken = [value for value in values if value]
        return median(taken) * len(taken) / len(self.steps) if taken else 0


class ModuleTimes:
    """The observer of sampled steps that times modules."""

    probe = PROBE
    needs_times = True

    def __init__(self, session: Session) -> None:
        self._session = session
        self._models: dict[str, _Model] = {}
        self._steps = 0  # those kept
        self._replays = 0

    def began(self, step: SampledStep) -> None:
        self._replays = graphs.replays(self._session)

    def ended(self, step: SampledStep, spoiled: Spoiled | None) -> None:
        if spoiled is Spoiled.TOO_LARGE and not self._models:
            self._session.emit(
                Modules(self._session.detector.now_ns(), 0, [], limits=["too_large"])
            )
        if graphs.replays(self._session) != self._replays:
            step.limits.add("graph")

    def measured(self, step: SampledStep) -> None:
        devices = {module.device for module in step.tree.modules}.difference(_NO_DEVICE)
        if devices and step.device is None:  # The host's times would be those of the launches.
            step.limits.add("device")
        else:
            self._keep(step)
        if len(devices) > 1 and step.device is not None:
            step.limits.add("devices")
        if not self._models and not step.limits:
            step.limits.add("no_modules")
        modules = [module for model in self._models.values() for module in model.modules]
        setup.note_models(self._session, modules or step.tree.modules)
        self._session.emit(self._record(sorted(step.limits), step.device is not None))

    def _keep(self, step: SampledStep) -> None:
        called: dict[str, list[NamedModule]] = {}
        for module in step.tree.modules:
            called.setdefault(module.model, []).append(module)
        if any(self._was_another(label, modules) for label, modules in called.items()):
            self._models, self._steps = {}, 0  # A sweep has gone on to its next model.
        for label, modules in called.items():
            if label not in self._models:
                self._models[label] = _Model(modules)
                self._models[label].steps.extend({} for _ in range(self._steps))
            self._models[label].modules = modules
        self._steps = min(self._steps + 1, _KEPT_STEPS)
        for label, model in list(self._models.items()):
            model.steps.append(
                {
                    each.name: _Times(calls, step.forward_ns[each], step.backward_ns[each])
                    for each in called.get(label, ())
                    if (calls := step.calls[each]) or each in step.backward_ns
                }
            )
            if not any(model.steps):
                del self._models[label]

    def _was_another(self, label: str, modules: list[NamedModule]) -> bool:
        known = self._models.get(label)
        return known is not None and _outline(known.modules) != _outline(modules)

    def _record(self, limits: list[Limit], device_timed: bool) -> Modules:
        times = {
            module: model.usual_times(module.name)
            for model in self._models.values()
            for module in model.modules
        }
        parameters = Counter({module: module.parameters for module in times})
        for module in reversed(times):
            if module.parent is not None:
                parameters[module.parent] += parameters[module]
        cut = _fold_smallest(times)
        places = {module: place for place, module in enumerate(times)}
        sources: dict[tuple[str, int], int] = {}
        modules = [
            ModuleTime(
                None if module.parent is None else places[module.parent],
                clean_text(_short_name(module), _LONGEST_NAME),
                clean_text(module.type, _LONGEST_NAME),
                parameters[module],
                spent.calls,
                int(spent.forward_ns),
                None if "compiled_backward" in limits else int(spent.backward_ns),
                module.forward_at and sources.setdefault(module.forward_at, len(sources)),
                module.unseen or ("too_many" if module in cut else None),
            )
            for module, spent in times.items()
        ]
        return Modules(
            self._session.detector.now_ns(),
            self._steps,
            modules,
            [(clean_text(file), line) for file, line in sources],
            device_timed,
            limits,
        )


def _outline(modules: list[NamedModule]) -> tuple[str, int]:
    return modules[0].type, sum(module.parameters for module in modules)


def _short_name(module: NamedModule) -> str:
    if module.parent is None:
        return module.model
    return module.name.removeprefix(f"{module.parent.name}.") if module.parent.name else module.name


def _fold_smallest(times: dict[NamedModule, _Times]) -> set[NamedModule]:
    """Bounds the record, by giving the cheapest modules' time to their parents. Returns those."""
    if len(times) <= _MOST_RECORDED:
        return set()
    totals = {module: spent.forward_ns + spent.backward_ns for module, spent in times.items()}
    for module in reversed(times):
        if module.parent is not None:
            totals[module.parent] += totals[module]
    # The sort is stable, so a parent stays ahead of a child that has all of its time.
    kept = set(sorted(times, key=lambda module: -totals[module])[:_MOST_RECORDED])
    cut = set()
    for module in reversed(list(times)):
        if module not in kept:
            spent = times.pop(module)
            if module.parent is not None:
                calls, forward_ns, backward_ns = times[module.parent]
                times[module.parent] = _Times(
                    calls, forward_ns + spent.forward_ns, backward_ns + spent.backward_ns
                )
                cut.add(module.parent)
    return cut
