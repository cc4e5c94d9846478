"""Nests the host's events into calls, as `key_averages()` does."""

import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Final

from gpuwatch.traces import families
from gpuwatch.traces.reading import Arguments, Event

_OPERATORS: Final = frozenset({"cpu_op", "user_annotation", "Operator"})
_RUNTIME: Final = frozenset({"cuda_runtime", "cuda_driver", "Runtime"})
_STEP: Final = re.compile(r"ProfilerStep#\d+")
_LATEST_US: Final = Decimal(10**16)
_LONGEST_US: Final = 1e13
STEP: Final = "ProfilerStep*"


class Call:
    __slots__ = (
        "allocated_bytes",
        "arguments",
        "children",
        "device_ns",
        "end",
        "family",
        "is_runtime",
        "name",
        "parent",
        "self_ns",
        "start",
    )

    def __init__(self, event: Event) -> None:
        self.start, self.end = span(event)
        self.name = STEP if _STEP.fullmatch(event.name) else event.name
        self.arguments: Arguments | None = event.args
        self.is_runtime = event.cat in _RUNTIME
        self.parent: Call | None = None
        self.family = "other"
        self.self_ns = self.end - self.start
        self.children = self.device_ns = self.allocated_bytes = 0

    @property
    def is_repeat(self) -> bool:
        """An operator that only calls its own overload is one call."""
        parent = self.parent
        return parent is not None and parent.children == 1 and parent.name == self.name

    def ancestors(self) -> Iterator["Call"]:
        call = self.parent
        while call is not None:
            yield call
            call = call.parent


def span(event: Event) -> tuple[int, int]:
    if not (-_LATEST_US < event.ts < _LATEST_US and event.dur < _LONGEST_US):
        raise ValueError("no such time")
    start = int(event.ts * 1000)
    return start, start + max(0, round(event.dur * 1000))


def nest(events: list[Event]) -> tuple[list[Call], bool]:
    """Every call, with its parent, self time and allocations; and whether any were recorded."""
    threads: defaultdict[tuple[object, object], list[Call]] = defaultdict(list)
    allocations: defaultdict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for event in events:
        if event.ph == "X" and (event.cat in _OPERATORS or event.cat in _RUNTIME):
            threads[event.pid, event.tid].append(Call(event))
        elif event.name == "[memory]" and event.args is not None:
            size = event.args.allocated_bytes
            if isinstance(size, int) and 0 < size < 1 << 50:
                allocations[str(event.pid), str(event.tid)].append((span(event)[0], size))
    has_allocations = bool(allocations)
    # One thread's id is a number in some events, and text in others.
    by_thread: defaultdict[tuple[str, str], list[Call]] = defaultdict(list)
    for (pid, tid), calls in threads.items():
        by_thread[str(pid), str(tid)] += calls
    for thread, calls in by_thread.items():
        calls.sort(key=_nesting_order)
        _link(calls)
        _add_allocations(calls, sorted(allocations.get(thread, ())))
    return [call for _, calls in sorted(by_thread.items()) for call in calls], has_allocations


def _nesting_order(call: Call) -> tuple[int, int, bool, str]:
    return call.start, -call.end, call.is_runtime, call.name


def _link(calls: list[Call]) -> None:
    parent: Call | None = None
    for call in calls:
        while parent is not None and (call.start >= parent.end or call.end > parent.end):
            parent = parent.parent
        call.family = families.of_operator(call.name)
        if parent is not None:
            call.parent = parent
            call.family = families.within(parent.family, call.family)
            parent.children += 1
            parent.self_ns -= call.end - call.start
        parent = call


def _add_allocations(calls: list[Call], allocations: list[tuple[int, int]]) -> None:
    begun = 0
    for at, size in allocations:
        while begun < len(calls) and calls[begun].start <= at:
            begun += 1
        call = calls[begun - 1] if begun else None
        while call is not None and (call.end < at or call.is_runtime):
            call = call.parent
        if call is not None:
            call.allocated_bytes += size
