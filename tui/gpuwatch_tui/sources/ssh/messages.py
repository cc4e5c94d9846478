"""What a viewer and `gpuwatch _stream` say to each other.

The host begins with a greeting. After it, each message is a length of four bytes and then
MessagePack. Add a field at the end, with a default; any other change, here or to `Liveness`,
needs a new `VERSION`.
"""

import re
import struct
from typing import Final, Generic, TypeVar

import msgspec

import gpuwatch
from gpuwatch.records.base import Record
from gpuwatch.records.frames import MAX_PAYLOAD_BYTES
from gpuwatch.records.profiles import Capture
from gpuwatch.records.structs import GpuSample, HostSample, RunState
from gpuwatch_tui.model.brief import Brief
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.updates import Liveness

VERSION: Final = 2
# It must keep this shape in every version. No login script prints a NUL.
GREETING: Final = f"\0gpuwatch stream {VERSION} {gpuwatch.__version__}\n".encode()
ANY_GREETING: Final = re.compile(rb"\0gpuwatch stream (\d{1,9}) ([!-~]{1,64})\n")
PING_PERIOD_S: Final = 2.0
RECEIPT_BYTES: Final = 16 << 10

_LENGTH: Final = struct.Struct("<I")

Position = tuple[int, int]  # an attempt, and its last tick
NOWHERE: Final = (-1, 0)


def position(process: Process) -> Position:
    return (process.start.attempt, process.stream.last_tick) if process.start else NOWHERE


class Ping(Record, tag=1, frozen=True):
    """The viewer is still there. It also says so after each `RECEIPT_BYTES`."""

    received_bytes: int | None = None  # since the greeting


class Find(Record, tag=2, frozen=True):
    wanted: bytes


class Subscribe(Record, tag=3, frozen=True):
    """Answers carry the number, so that those to an earlier subscription are not taken for them."""

    number: int
    folder: bytes
    onward: bool  # to the run that this one turns out to be part of
    after: dict[int, Position]  # how much of each rank the viewer has
    outline: bool = False  # of a long run, little more than the present


class Unsubscribe(Record, tag=4, frozen=True):
    number: int


class Ask(Record, tag=5, frozen=True):
    number: int
    request: bytes


class Judge(Record, tag=6, frozen=True):
    """Asks for a run in one line. The host judges it, so its history need not cross the link."""

    folder: bytes
    is_running: bool


class Readings(Record, tag=16, frozen=True):
    t_ns: int
    name: str
    boot: str
    gpu_error: str | None
    gpus: list[GpuSample]
    host: HostSample | None
    owners: dict[int, tuple[str | None, str]]


class Listed(Record, frozen=True):
    folder: bytes
    id: str
    name: str
    state: RunState
    steps: int
    started_unix_s: float
    wall_s: float
    pids: dict[int, int]
    is_here: bool  # it runs on this host, which does not just share its folder


class RunsChanged(Record, tag=17, frozen=True):
    """What has changed since the last on this connection."""

    changed: list[Listed]
    gone: list[bytes]
    is_partial: bool = False  # It holds only the runs that a view could open on.


class Found(Record, tag=18, frozen=True):
    run: Listed | None
    error: str = ""


class Recorded(Record, tag=19, frozen=True):
    """A frame, as a journal holds it."""

    number: int
    rank: int
    frame: bytes
    last_liveness: Liveness | None  # of the attempt before, if this frame begins another
    unread: list[int]  # which of its records stand for steps that were passed over
    read_pct: int  # of the history


class Polled(Record, tag=20, frozen=True):
    """Every frame up to this moment has been sent."""

    number: int
    t_ns: int
    liveness: dict[int, Liveness]  # those that have changed
    reachable: list[int]
    damaged_frames: int
    is_outline: bool  # there is more detail to be had


class Unreadable(Record, tag=21, frozen=True):
    number: int
    error: str


class Summarised(Record, tag=22, frozen=True):
    """A profile whose summary came after its job had ended, and so is in no frame."""

    number: int
    rank: int
    capture: Capture


class Left(Record, tag=23, frozen=True):
    """That process has turned out to be another rank, or of another run."""

    number: int
    rank: int


class Afresh(Record, tag=24, frozen=True):
    """What the viewer has cannot be carried on from, so the run comes again from its start."""

    number: int


class Judged(Record, tag=25, frozen=True):
    folder: bytes
    brief: Brief


ToHost = Ping | Find | Subscribe | Unsubscribe | Ask | Judge
OfARun = Recorded | Polled | Summarised | Left | Afresh
ToViewer = Readings | RunsChanged | Found | Judged | Unreadable | OfARun
T = TypeVar("T")


class GarbledError(Exception):
    pass


def encode(message: ToHost | ToViewer) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(payload)) + payload


class Parser(Generic[T]):
    """Turns bytes, cut anywhere, into messages."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[T]", most_bytes: int) -> None:
        self._decoder = decoder
        self._most_bytes = most_bytes
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[T]:
        self._pending += data
        messages = []
        while len(self._pending) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(self._pending)
            if length > self._most_bytes:
                raise GarbledError(f"a message claims {length:,} bytes")
            if len(self._pending) < (end := _LENGTH.size + length):
                break
            try:
                messages.append(self._decoder.decode(self._pending[_LENGTH.size : end]))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise GarbledError(str(error)) from error
            del self._pending[:end]
        return messages


def parser_on_host() -> Parser[ToHost]:
    return Parser(msgspec.msgpack.Decoder(ToHost), 1 << 20)


def parser_on_viewer() -> Parser[ToViewer]:
    return Parser(msgspec.msgpack.Decoder(ToViewer), 2 * MAX_PAYLOAD_BYTES)
