"""Puts together how far a rank has got in each channel, and what it has left unfinished."""

import sys
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuwatch.probes.torch.collectives import flight_recorder, groups
from gpuwatch.probes.torch.collectives.flight_recorder import Entry
from gpuwatch.probes.torch.collectives.groups import Group
from gpuwatch.probes.torch.collectives.messages import Message, Route
from gpuwatch.records.collectives import GLOO, NCCL, SEND, Call, group_channel, message_channel


@dataclass
class Reading:
    entered: dict[str, int] = field(default_factory=dict)
    unfinished: list[Call] = field(default_factory=list)
    statuses: dict[str, object] = field(default_factory=dict)  # of backends with unfinished calls
    unrecorded: set[str] = field(default_factory=set)  # backends in use whose recorder is off

    def add_entries(self, entries: list[Entry], live: Mapping[str, Group], unix_ns: int) -> None:
        """Adds a recorder's unfinished calls, with their ages as of `unix_ns`."""
        for channel, calls in flight_recorder.unfinished_calls(entries, live, unix_ns).items():
            first = calls[0]
            if first.is_message:
                self.entered[channel] = max(self.entered.get(channel, 0), len(calls))
                first = replace(first, number=self.entered[channel] - len(calls) + 1)
            self.unfinished.append(first)


def read(
    counts: Mapping[tuple[str, str], int],
    sent: Counter[Route],
    awaited: tuple[Message, int] | None,
    captures: Collection[object],
    still_ns: int,
) -> Reading | None:
    """Returns nothing if the recorder cannot be read just now."""
    reading, live, since_unix_ns = Reading(), groups.described(), time.time_ns() - still_ns
    for (backend, name), count in counts.items():
        reading.entered[group_channel(backend, name)] = count
    for route, count in sent.items():
        if (ends := _ends(route, live)) is not None:
            reading.entered[message_channel(route.on_device, route.group, *ends)] = count
            if (GLOO, route.group) in counts and not route.on_device:
                reading.entered[group_channel(GLOO, route.group)] -= count
    for backend in {backend for backend, _ in counts}:
        used = {name for (kind, name), count in counts.items() if kind == backend and count}
        status = flight_recorder.status(backend)
        if used and not status.pg_status:
            reading.unrecorded.add(backend)
        if not status.pg_status or (backend == NCCL and not status.has_unfinished):
            continue
        if (dump := flight_recorder.whole(backend, captures)) is None:
            return None
        entries = flight_recorder.of_live_groups(dump.entries, used & live.keys())
        if backend != NCCL:  # Its recorder has a numbering of its own.
            for entry in entries:
                channel = group_channel(backend, entry.process_group[0])
                reading.entered[channel] = entry.collective_seq_id
        before = len(reading.unfinished)
        reading.add_entries(entries, live, since_unix_ns)
        if len(reading.unfinished) > before:
            reading.statuses[backend] = dump.pg_status
    if awaited is not None and (call := _as_call(*awaited, live, since_unix_ns)) is not None:
        reading.unfinished.append(call)
    return reading


def _ends(route: Route, live: Mapping[str, Group]) -> list[int] | None:
    """Returns the sender and the receiver, unless their group is gone."""
    ranks = live[route.group].ranks if route.group in live else []
    if not 0 <= route.peer < len(ranks):
        return None
    own, peer = sys.modules["torch"].distributed.get_rank(), ranks[route.peer]
    return [own, peer] if route.operation == SEND else [peer, own]


def _as_call(
    message: Message, began_unix_ns: int, live: Mapping[str, Group], since_unix_ns: int
) -> Call | None:
    route = message.route
    if (ends := _ends(route, live)) is None:
        return None
    return Call(
        message_channel(route.on_device, route.group, *ends),
        message.number,
        route.operation,
        ends,
        groups.title(route.group, live[route.group].description),
        f"{str(message.dtype).removeprefix('torch.')}{list(message.shape)}",
        message.size_bytes,
        age_ns=since_unix_ns - began_unix_ns,
        timeout_ns=groups.host_timeout_ns(route.group),
    )
