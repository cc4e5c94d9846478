"""Reads torch's Flight Recorder, a ring of the latest collectives that its backends have begun.

It sits below Python, so it also has those of DDP, FSDP, DTensor and compiled graphs. A dump holds
the GIL throughout, and one of NCCL's asks the driver about each call that is unfinished.
"""

import operator
import os
import pickle
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from itertools import compress, starmap, takewhile
from typing import Any, Final

import msgspec

from gpuwatch.probes.torch.collectives import tensors
from gpuwatch.probes.torch.collectives.groups import Group, title
from gpuwatch.records.collectives import DDP, GLOO, NCCL, SEND, Call, group_channel, message_channel
from gpuwatch.records.places import Place
from gpuwatch.sampling.stacks.origins import is_library
from gpuwatch.sampling.stacks.sites import place_at

_DUMPS: Final = {GLOO: "_dump_fr_trace", NCCL: "_dump_nccl_trace"}
# With one of these, naming the frames runs addr2line, which can take minutes.
_NATIVE_STACKS: Final = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")
_MESSAGE: Final = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_END_OF_BATCH: Final = "coalesced"
# As a script calls them.
_OPERATIONS: Final = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
}
_MAKERS: Final = {
    "/torch/nn/parallel/distributed.py": DDP,
    "/torch/distributed/fsdp/": "FSDP",
    "/torch/distributed/tensor/": "DTensor",
    "/torch/_functorch/_aot_autograd/": "a compiled graph",
}


class Entry(msgspec.Struct, gc=False):
    pg_id: int  # It tells a group from an earlier one of the same name, in this process alone.
    process_group: tuple[str, str]  # its name and description
    collective_seq_id: int
    p2p_seq_id: int
    profiling_name: str
    time_created_ns: int
    input_sizes: list[list[int]]
    input_dtypes: list[str]
    state: str
    retired: bool
    timeout_ms: int | None = None
    is_p2p: bool = False
    frames: Any = ()  # innermost first

    @property
    def backend(self) -> str:
        return self.profiling_name.partition(":")[0]

    @property
    def operation(self) -> str:
        name = self.profiling_name.partition(":")[2]
        return _OPERATIONS.get(name, name)

    @property
    def is_finished(self) -> bool:
        return self.retired or self.state == "completed"  # gloo's state never changes


class Dump(msgspec.Struct):
    pg_status: dict[str, dict[str, int]] = {}  # It is empty if the recorder is off.
    entries: list[Entry] = []

    @property
    def has_unfinished(self) -> bool:
        """It holds only for NCCL, since gloo's calls can finish out of order."""
        return any(
            status["last_enqueued_collective"] != status["last_completed_collective"]
            for status in self.pg_status.values()
        )


def status(backend: str) -> Dump:
    """Returns the counts alone. That takes microseconds, and asks no driver."""
    dump = _dump_function(backend)
    return Dump() if dump is None else _decoded(dump(False, False, False))


def whole(backend: str, captures: Collection[object]) -> Dump | None:
    """Returns nothing while `captures` has a CUDA graph, whose capture a query would break."""
    dump = _dump_function(backend)
    has_lines = _can_name_frames()
    # These iterators run no bytecode, so no capture can begin between the test and the dump.
    is_safe = map(operator.not_, [captures if backend == NCCL else ()])
    pickled = next(starmap(dump, compress([(True, has_lines, False)], is_safe)), None)
    return None if pickled is None else _decoded(pickled)


def _can_name_frames() -> bool:
    """To name them, torch looks up `torch._inductor`, which would import the compiler here."""
    has_native_stacks = any(os.environ.get(name, "0") not in ("", "0") for name in _NATIVE_STACKS)
    return "_inductor" in vars(sys.modules["torch"]) and not has_native_stacks


def _dump_function(backend: str) -> Any:
    return getattr(sys.modules["torch"]._C._distributed_c10d, _DUMPS.get(backend, ""), None)


def _decoded(pickled: bytes) -> Dump:
    return msgspec.convert(pickle.loads(pickled), Dump)


def of_live_groups(entries: list[Entry], groups: Collection[str]) -> list[Entry]:
    latest = {entry.process_group[0]: entry.pg_id for entry in entries}
    live = {pg_id for name, pg_id in latest.items() if name in groups}
    return [entry for entry in entries if entry.pg_id in live]


def unfinished_calls(
    entries: list[Entry], groups: Mapping[str, Group], since_unix_ns: int
) -> dict[str, list[Call]]:
    """Returns them by channel, oldest first. A message has no number yet."""
    by_channel: dict[str, list[Call]] = {}
    for entry in _with_batches_joined(entries):
        name, description = entry.process_group
        ranks, on_device = groups[name].ranks, entry.backend == NCCL
        operation, number = entry.operation, entry.collective_seq_id
        channel = group_channel(entry.backend, name)
        if message := _MESSAGE.fullmatch(operation):
            operation, number = message[1], 0
            own, peer = ranks[int(message[2])], ranks[int(message[3])]
            ranks = [own, peer] if operation == SEND else [peer, own]
            channel = message_channel(on_device, name, *ranks)
        if entry.is_finished:
            # One that has failed, or was captured in a graph, stays unfinished for good.
            by_channel.pop(channel, None)
            continue
        shown, size_bytes = tensors.describe(entry.input_dtypes, entry.input_sizes)
        call = Call(
            channel,
            number,
            operation,
            ranks,
            title(name, description),
            "" if operation == "barrier" else shown,
            size_bytes,
            _own_place(entry),
            on_device,
            since_unix_ns - entry.time_created_ns,
            entry.timeout_ms and entry.timeout_ms * 1_000_000,
            _maker(entry),
        )
        by_channel.setdefault(channel, []).append(call)
    return by_channel


def _with_batches_joined(entries: list[Entry]) -> Iterator[Entry]:
    """The messages of a batch never finish on record. One more entry follows, for them all."""

    def batch_of(entry: Entry) -> tuple[int, int]:
        return entry.pg_id, entry.p2p_seq_id

    ends: dict[tuple[int, int], Entry] = {}
    latest: dict[int, Entry] = {}
    for entry in entries:
        before, latest[entry.pg_id] = latest.get(entry.pg_id), entry
        follows_a_message = before is not None and before.is_p2p and not before.is_finished
        if entry.operation == _END_OF_BATCH and follows_a_message:
            ends[batch_of(entry)] = entry
    for entry in entries:
        end = ends.get(batch_of(entry))
        if entry is end:
            continue
        if end is not None and entry.is_p2p:
            yield msgspec.structs.replace(
                entry, state=end.state, retired=end.retired, time_created_ns=end.time_created_ns
            )
        else:
            yield entry


def _maker(entry: Entry) -> str:
    """Looks only under the script's innermost line, since DDP also calls the script's model."""
    for file in takewhile(is_library, (frame["filename"] for frame in entry.frames)):
        if makers := [maker for path, maker in _MAKERS.items() if path in file]:
            return makers[0]
    return ""


def _own_place(entry: Entry) -> Place | None:
    places = (place_at(each["filename"], each["line"], each["name"]) for each in entry.frames)
    return next((place for place in places if not place.library), None)
