"""What a rank that stands still has begun with other ranks, and not finished.

A channel is a series of calls that its ranks must all make in the same order: the collectives of
one group, or the messages from one rank to another.
"""

from typing import Final

from gpuwatch.records.base import Part, Record
from gpuwatch.records.places import Place

SEND: Final = "send"
RECEIVE: Final = "recv"
GLOO: Final = "gloo"
NCCL: Final = "nccl"
DDP: Final = "DDP"


class Call(Part, frozen=True):
    """One rank's part in a collective or a message."""

    channel: str
    number: int  # its place in the channel
    operation: str
    ranks: list[int]  # all that take part; a message's sender comes first
    group: str = ""  # as a reader would call it
    tensors: str = ""  # such as "float32[32, 10]"
    size_bytes: int = 0
    place: Place | None = None
    on_device: bool = False
    age_ns: int = 0  # as the standstill began; the calls of one batch have the same
    timeout_ns: int | None = None
    made_by: str = ""  # the part of torch that has made it for the script, such as DDP

    @property
    def is_message(self) -> bool:
        return self.operation in (SEND, RECEIVE)


class Collectives(Record, tag=40, frozen=True):
    """Comes with each heartbeat of a rank that has peers, while it passes no probe."""

    t_ns: int
    still_ns: int  # since it last began or finished a call
    waits: bool = False  # its training thread is blocked where it may be waiting for other ranks
    entered: dict[str, int] = {}  # the number of its last call, by channel; empty until it is read
    unfinished: list[Call] = []  # the first in each channel; none if torch keeps no record


def group_channel(backend: str, group: str) -> str:
    return f"{backend} {group}"


def message_channel(on_device: bool, group: str, sender: int, receiver: int) -> str:
    return f"{'device' if on_device else 'host'} {group} {sender}>{receiver}"


def is_gloos(channel: str) -> bool:
    return channel.startswith(group_channel(GLOO, ""))


def is_for_messages(channel: str) -> bool:
    return ">" in channel
