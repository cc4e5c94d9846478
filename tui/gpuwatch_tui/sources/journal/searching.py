"""Finds frames and rare records in a journal's bytes, far quicker than by decoding it all."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Final, cast

import msgspec
from msgspec import inspect

from gpuwatch.records.arithmetic import Arithmetic
from gpuwatch.records.frames import MAGIC, MAX_PAYLOAD_BYTES, last_frame
from gpuwatch.records.goals import Deadline, Goal, Plan
from gpuwatch.records.incidents import Checkpoint
from gpuwatch.records.metrics import MetricsRecap
from gpuwatch.records.modules import Modules
from gpuwatch.records.numerics import Divergence, NonFinite
from gpuwatch.records.profiles import Capture
from gpuwatch.records.setup import ModelSize, Settings
from gpuwatch.records.structs import Loader, ProbeOff, Site, WandbRun
from gpuwatch.system import read_at

# No later record repeats these, so a sample must not pass them over.
SAID_ONCE: Final = (
    *(Site, ProbeOff, Loader, WandbRun, Capture, Modules, MetricsRecap, Settings, ModelSize),
    *(Goal, Plan, Deadline, Arithmetic),
    *(NonFinite, Divergence, Checkpoint),
)

_MOST_FINDS: Final = 512  # of each kind, but for these
_MOST_OF_A_KIND: Final[dict[type, int | None]] = {Modules: 1, MetricsRecap: None}
_PIECE_BYTES: Final = 1024
_SEARCHED_AT_ONCE: Final = 1 << 20

# A record is an array that starts with its tag, which is one byte.
_KIND_BY_TAG: Final[dict[int, type]] = {
    cast(int, kind.__struct_config__.tag): kind for kind in SAID_ONCE
}
_SHORT_HEADERS: Final = range(0x91, 0xA0)
# A search for fixed bytes is far quicker than one for a choice, so each class becomes one letter.
_BYTE_CLASSES: Final = b"".join(
    b"H" if byte in _SHORT_HEADERS else b"T" if byte in _KIND_BY_TAG else b" "
    for byte in range(256)
)
_SHORT_HEADER_AND_TAG: Final = re.compile(b"HT")
_LONG_HEADER_AND_TAG: Final = re.compile(
    rb"\xdc\x00.[%b]" % re.escape(bytes(_KIND_BY_TAG)), re.DOTALL
)

# These match how MessagePack writes a value of each type.
_ARRAY_HEADERS: Final = (rb"[\x91-\x9f]", rb"\xdc\x00.")  # of any length up to 255
_SHORT_TEXT: Final = b"|".join(rb"\x%x.{%d}" % (0xA0 + length, length) for length in range(32))
_INTEGER: Final = rb"[\x00-\x7f\xe0-\xff]|[\xcc\xd0].|[\xcd\xd1]..|[\xce\xd2].{4}|[\xcf\xd3].{8}"
_TIME: Final = rb"\xce.{4}|\xcf.{8}"  # a job's first 66 microseconds are in the first frame
_SCALARS: Final[dict[type, bytes]] = {
    inspect.IntType: _INTEGER,
    inspect.BoolType: rb"[\xc2\xc3]",
    inspect.NoneType: rb"\xc0",
}


def frame_after(fd: int, at: int, limit: int) -> int:
    """Returns where the first frame from `at` on starts, or else `limit`."""
    length = _PIECE_BYTES
    while (found := read_at(fd, length, at).find(MAGIC)) < 0:
        if at + length >= limit or length > MAX_PAYLOAD_BYTES:
            return min(limit, at + length)
        length *= 4
    return min(limit, at + found)


def frame_before(fd: int, at: int) -> int:
    """Returns where the last frame before `at` starts, or in a long run of garbage, `at` itself."""
    length = _PIECE_BYTES
    while length <= 2 * MAX_PAYLOAD_BYTES:
        start = max(0, at - length)
        if (found := read_at(fd, at - start + len(MAGIC) - 1, start).rfind(MAGIC)) >= 0:
            return start + found
        if not start:
            break
        length *= 4
    return at


def find_said_once(
    fd: int, start: int, end: int, on_read: Callable[[int], None]
) -> dict[type, list[int]]:
    """Returns each kind's offsets of the records that no later one repeats."""
    matches: dict[type, list[int]] = {kind: [] for kind in SAID_ONCE}
    for at in range(start, end, _SEARCHED_AT_ONCE):
        length = min(_SEARCHED_AT_ONCE, end - at)
        data = read_at(fd, length + _PIECE_BYTES, at)
        for tag_at in _tags_after_headers(data, length):
            kind = _KIND_BY_TAG[data[tag_at]]
            if _fields_pattern(kind).match(data, tag_at + 1):
                matches[kind].append(at + tag_at)
        on_read(length)
    found = {}
    for kind, offsets in matches.items():
        # The lines that take most time are among the first. Of other kinds, the latest matter,
        # and of modules only the last.
        best_first = offsets if kind is Site else reversed(offsets)
        real = (at for at in best_first if _frame_holds(fd, at, kind))
        found[kind] = sorted(itertools.islice(real, _MOST_OF_A_KIND.get(kind, _MOST_FINDS)))
    return found


def _tags_after_headers(data: bytes, length: int) -> list[int]:
    """Finds the tags of all kinds in one search, where their header starts before `length`."""
    short = _SHORT_HEADER_AND_TAG.finditer(data.translate(_BYTE_CLASSES))
    found = itertools.chain(short, _LONG_HEADER_AND_TAG.finditer(data))
    return sorted(match.end() - 1 for match in found if match.start() < length)


def _frame_holds(fd: int, at: int, kind: type) -> bool:
    """Tells a record from bytes that look like one by chance, by decoding the frame around them."""
    start, end = frame_before(fd, at), frame_after(fd, at, at + MAX_PAYLOAD_BYTES)
    frame = last_frame(read_at(fd, end - start, start))
    return frame is not None and any(type(record) is kind for record in frame.records)


@functools.cache
def _fields_pattern(kind: type) -> "re.Pattern[bytes]":
    """Matches a record's first fields, however many fields follow in any release."""
    struct = inspect.type_info(kind)
    assert isinstance(struct, inspect.StructType)
    return re.compile(_fields(struct), re.DOTALL)


def _fields(struct: inspect.StructType) -> bytes:
    """Matches the fields that every release has written, up to one whose length is unknown."""
    pattern = b""
    for field in reversed([field for field in struct.fields if field.required]):
        pattern = (
            b"(?:%b)%b" % (_TIME, pattern) if field.name == "t_ns" else _value(field.type, pattern)
        )
    return pattern


def _value(kind: inspect.Type, rest: bytes) -> bytes:
    """Matches a value of this type, and then `rest` if the value's end can be told."""
    match kind:
        case inspect.StrType():
            return rb"(?:(?:%b)%b|[\xd9-\xdb])" % (_SHORT_TEXT, rest)
        case inspect.StructType():
            return b"(?:%b)%b" % (b"|".join(_ARRAY_HEADERS), _fields(kind))
        case inspect.LiteralType():
            choices = [re.escape(msgspec.msgpack.encode(value)) for value in kind.values]
        case _:
            members = kind.types if isinstance(kind, inspect.UnionType) else [kind]
            choices = [_SCALARS.get(type(member), b"") for member in members]
    return b"(?:%b)%b" % (b"|".join(choices), rest) if all(choices) else b""
