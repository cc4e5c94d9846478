"""Reads a Kineto trace file, plain or gzipped, and mends the invalid JSON that torch writes."""

import codecs
import gzip
import json
import re
import zlib
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, Final

import msgspec

MAX_BYTES: Final = 2 << 30
# Real traces shrink 10 to 30 times. This stops a bomb long before it reaches the limit.
MAX_EXPANSION: Final = 200
_ALWAYS_ALLOWED_BYTES: Final = 32 << 20
_CHUNK_BYTES: Final = 4 << 20
_ABSENT: Final = msgspec.Raw(b"null")


class TraceError(Exception):
    """Its text names the cause, and follows the file's name."""


class Arguments(msgspec.Struct, gc=False):
    correlation: Any = None
    copied_bytes: Any = msgspec.field(default=None, name="bytes")
    allocated_bytes: Any = msgspec.field(default=None, name="Bytes")
    device: Any = None
    # Left encoded, since few operators' are needed.
    shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    values: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Decimal = Decimal(0)  # microseconds; since the epoch, a float would lose the nanoseconds
    dur: float = 0.0
    args: Arguments | None = None


class Device(msgspec.Struct, rename="camel"):
    id: int | None = None
    name: str | None = None
    compute_major: int | None = None
    compute_minor: int | None = None


class Distributed(msgspec.Struct):
    rank: int | None = None


class Trace(msgspec.Struct, rename="camel"):
    trace_events: list[Event] | None = None
    device_properties: list[Device] = []
    distributed_info: Distributed | None = None
    gpuwatch_steps: int | None = None


_decoder: Final = msgspec.json.Decoder(Trace | list[Event], strict=False)


def read(path: Path) -> Trace:
    try:
        text = _contents(path)
    except EOFError:
        raise TraceError("it is cut short: the gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"its gzip stream is damaged ({error})") from None
    except OSError as error:
        raise TraceError(f"it cannot be read: {error.strerror}") from None
    try:
        trace = _decode(text)
    except (msgspec.ValidationError, RecursionError) as error:
        raise TraceError(f"it is JSON, but not a profiler trace ({error})") from None
    except msgspec.DecodeError as error:
        if "truncated" in str(error) or not re.search(rb"[\]}]\s*$", text[-256:]):
            raise TraceError("it is cut short: the JSON ends early") from None
        raise TraceError(f"it is damaged: {error}") from None
    if isinstance(trace, list):
        trace = Trace(trace)
    if trace.trace_events is None:
        raise TraceError("it is JSON, but not a profiler trace: it has no traceEvents")
    return trace


def is_other_json(path: Path) -> bool:
    """A small, whole JSON file with no events in it."""
    try:
        if path.stat().st_size > _CHUNK_BYTES:
            return False
        found = msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return False
    if isinstance(found, list):
        return not any(isinstance(item, dict) and "ph" in item for item in found)
    return not isinstance(found, dict) or "traceEvents" not in found


def _contents(path: Path) -> bytearray:
    with path.open("rb") as file:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large()
        if file.peek(2)[:2] != b"\x1f\x8b":
            return _read_text(file)
        with gzip.GzipFile(fileobj=file) as unpacked:
            return _read_text(unpacked, file if file.seekable() else None)


def _read_text(stream: IO[bytes] | gzip.GzipFile, packed: IO[bytes] | None = None) -> bytearray:
    text = bytearray(stream.read(_CHUNK_BYTES))
    is_wide = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if text.startswith(codecs.BOM_UTF8):
        del text[: len(codecs.BOM_UTF8)]
    if not text.strip() and len(text) < _CHUNK_BYTES:
        raise TraceError("it is empty")
    if not is_wide and not re.match(rb"\s*([\[{]|$)", text):
        raise TraceError("it is not a profiler trace: those are JSON, plain or gzipped")
    while chunk := stream.read(_CHUNK_BYTES):
        text += chunk
        if len(text) > MAX_BYTES:
            raise _too_large()
        if packed and len(text) > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed.tell()):
            raise TraceError(f"it unpacks to over {MAX_EXPANSION} times its size, as no trace does")
    return bytearray(text.decode("utf-16", "replace").encode()) if is_wide else text


def _too_large() -> TraceError:
    return TraceError(f"it holds over {MAX_BYTES >> 30} GiB of JSON: profile fewer steps")


def _decode(text: bytearray) -> Trace | list[Event]:
    trace: Trace | list[Event]
    try:
        trace = _decoder.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        trace = _decoder.decode(_mended(text))
    return trace


# torch writes a name as it is, with its quotes, backslashes and line breaks.
_NAME: Final = re.compile(
    rb'("ph": "[Xi]",\s*(?:"\w+": "\w*",\s*){0,2}"name": )"(.{0,65536}?)"(,\s*"pid": )', re.DOTALL
)
_PLAIN_TEXT: Final = re.compile(rb'[^"\\\x00-\x1f]*')
_TEXT_ARGUMENT: Final = re.compile(rb'("(?:Call stack|traceName|Trace name)": )"([^"]*)"')
_BARE_VALUE: Final = re.compile(rb'(": )(?:N/A|-?inf|-?nan|NaN|-?Infinity|)(?=\s*[,}])')


def _mended(text: bytearray) -> bytes:
    def quoted(found: re.Match[bytes]) -> bytes:
        if _PLAIN_TEXT.fullmatch(found[2]):
            return found[0]
        value = json.dumps(found[2].decode(errors="replace")).encode()
        return b"".join([found[1], value, *found.groups()[2:]])

    mended = text.decode(errors="replace").encode()
    mended = _TEXT_ARGUMENT.sub(quoted, _NAME.sub(quoted, mended))
    return _BARE_VALUE.sub(rb"\1null", mended)


def decoded(argument: msgspec.Raw) -> list[Any]:
    """One of an operator's lists of arguments, or none if it was not recorded."""
    try:
        value = msgspec.json.decode(argument)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    return value if isinstance(value, list) else []
