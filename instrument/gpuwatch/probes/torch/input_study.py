"""Follows all the calls of one forward pass, to learn which of them brings the batch."""

import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Final

from gpuwatch.probes.guard import Arguments, Options
from gpuwatch.probes.torch import input_layout
from gpuwatch.probes.torch.input_layout import GivenInput, Layer, Layout
from gpuwatch.probes.torch.saved_tensors import nodes_under
from gpuwatch.records.counting import GRAPH_NODES, NO_CALL, SEVERAL_INPUTS

_MOST_LAYERS: Final = 2048
_MOST_SITES: Final = 256
_MOST_CALLS_KEPT: Final = 16


@dataclass
class _Site:
    """The calls that one place in the script has made."""

    model: int
    given: GivenInput
    layers: list[Layer] = field(default_factory=list)
    # Autograd numbers its nodes in turn. These are the numbers made in each of the latest calls.
    nodes: deque[range] = field(default_factory=lambda: deque(maxlen=_MOST_CALLS_KEPT))
    is_recurrent: bool = False  # Its second call took up what its first gave.


@dataclass
class Lesson:
    """The site whose call brings the batch, and how to read it."""

    site: int
    model: int
    given: GivenInput
    layout: Layout


class InputStudy:
    def __init__(self) -> None:
        self.sites: dict[int, _Site] = {}
        self._open: _Site | None = None
        self._first_node = 0

    def call_began(self, site: int, model: Any, arguments: Arguments, options: Options) -> bool:
        """Notes an outermost call. Returns whether the calls inside it are needed too."""
        seen = self.sites.get(site)
        if seen is None:
            if len(self.sites) >= _MOST_SITES:
                return False
            seen = _Site(id(model), input_layout.input_of(model, arguments, options))
            self.sites[site] = seen
        elif len(seen.nodes) == 1:
            given = (tensor for _, tensor in input_layout.tensors_of(arguments, options))
            seen.is_recurrent = not _numbers_under(given).isdisjoint(seen.nodes[0])
        self._open, self._first_node = seen, _next_node()
        self.layer_called(model, arguments, options)
        return not seen.nodes

    def layer_called(self, module: Any, arguments: Arguments, options: Options) -> None:
        site = self._open
        if site is None or len(site.layers) >= _MOST_LAYERS:
            return
        if (layer := input_layout.layer_of(module, arguments, options)) is not None:
            site.layers.append(layer)

    def call_ended(self) -> None:
        if self._open is not None:
            self._open.nodes.append(range(self._first_node, _next_node()))
            self._open = None

    def lesson(self, roots: Iterable[Any] | None) -> Lesson | str:
        """Returns what was learned, or a doubt. With no backward pass, all calls count."""
        used = self.sites
        if roots is not None:
            nodes = _numbers_under(roots)
            reached = {
                key: [not nodes.isdisjoint(made) for made in site.nodes]
                for key, site in self.sites.items()
            }
            # The other calls' backward passes may be still to come, as in a pipeline.
            if any(any(calls) and not all(calls) for calls in reached.values()):
                return SEVERAL_INPUTS
            used = {key: site for key, site in used.items() if any(reached[key])}
        if not used:
            return NO_CALL
        return _lesson_of(used)


def _lesson_of(used: dict[int, _Site]) -> Lesson | str:
    (key, lead), *rest = used.items()
    if any(site.given.is_graph for site in used.values()):
        return GRAPH_NODES
    layers = [layer for site in used.values() for layer in site.layers]
    layout = input_layout.layout_of(lead.given, layers)
    if isinstance(layout, str):
        return layout
    # A loop that carries no state may run over batches, views or the moves of an episode.
    is_looped = len(lead.nodes) > 1
    if is_looped and not any(site.is_recurrent for site in used.values()):
        return SEVERAL_INPUTS
    other_data = [site for _, site in rest if site.given.shape and not site.given.is_derived]
    if layout.axes:
        samples = lead.given.shape[layout.axes[0]]
        if any(samples not in site.given.shape[:2] for site in other_data):
            return SEVERAL_INPUTS
    if is_looped or any(site.model == lead.model for site in other_data):
        layout = layout._replace(has_tokens=False)  # The first call has only some of them.
    return Lesson(key, lead.model, lead.given, layout)


def _next_node() -> int:
    return int(sys.modules["torch"].autograd._get_sequence_nr())


def _numbers_under(tensors: Iterable[Any]) -> set[int]:
    """Returns the numbers of the autograd nodes that lead to these tensors."""
    return {number for number, _ in nodes_under(tensors)}
