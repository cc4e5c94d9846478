"""The closed set of things that a viewer may ask of a job."""

from typing import Final

import msgspec

MAX_REQUEST_BYTES: Final = 1024


class Follow(msgspec.Struct, tag="follow", frozen=True):
    """Send every frame after tick `after` that is still in memory, then each new one."""

    after: int


class SendStacks(msgspec.Struct, tag="stacks", frozen=True):
    """Answer with one frame that holds a `Stacks` record."""


Request = Follow | SendStacks

_decoder: Final = msgspec.msgpack.Decoder(Request)


def encode_request(request: Request) -> bytes:
    return msgspec.msgpack.encode(request)


def decode_request(data: bytes) -> Request | None:
    try:
        request: Request = _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return request
