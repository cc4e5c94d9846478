"""Records each setting once, and again when it changes. Secrets are hidden first."""

import dataclasses
import enum
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any, Final

from gpuwatch.records import redaction
from gpuwatch.records.setup import Settings
from gpuwatch.records.structs import clean_text
from gpuwatch.session import environment
from gpuwatch.session.session import Session

_MOST_NAMES: Final = 512  # of each kind
_MOST_RECORDS: Final = 64  # of each kind
_MOST_ITEMS: Final = 32  # of a list
_DEEPEST: Final = 5
_LONGEST_TEXT: Final = 200
_PLAIN: Final = (type(None), bool, int, float, str)


class _Kind:
    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.unsent: dict[str, str] = {}
        self.records = 0


class _Kinds(dict[str, _Kind]):
    pass


def note(session: Session, kind: str, settings: Mapping[Any, Any], at_once: bool = True) -> None:
    """Takes settings, which may be nested. Those that are not sent `at_once` wait for `send`."""
    known = session.state(_Kinds).setdefault(kind, _Kind())
    secrets = None
    for name, text in islice(_flattened(settings, "", _DEEPEST), _MOST_NAMES):
        if known.values.get(name) != text and (
            name in known.values or len(known.values) < _MOST_NAMES
        ):
            secrets = environment.secrets() if secrets is None else secrets
            known.values[name] = text
            shown_name = clean_text(redaction.redact_text(name, secrets), _LONGEST_TEXT)
            known.unsent[shown_name] = clean_text(
                redaction.redact_text(text, secrets), _LONGEST_TEXT
            )
    if at_once:
        send(session)


def send(session: Session) -> None:
    """Sends what is new, once the process is a run."""
    for kind, known in list(session.state(_Kinds).items()):
        if known.unsent and session.publisher is not None and known.records < _MOST_RECORDS:
            values, known.unsent = known.unsent, {}
            known.records += 1
            session.emit(Settings(kind, values))


def _flattened(settings: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, str]]:
    for key, value in list(settings.items()):
        if (name := text_of(key, 0)).startswith("_"):
            continue
        if redaction.names_a_secret(name) and type(value) not in (type(None), bool):
            yield prefix + name, redaction.HIDDEN
        elif depth and (fields := _fields_of(value)):
            yield from _flattened(fields, f"{prefix}{name}.", depth - 1)
        else:
            yield prefix + name, text_of(value, depth)


def _fields_of(value: object) -> dict[Any, Any] | None:
    kind = type(value)
    if issubclass(kind, dict):
        return dict(dict.items(value))  # type: ignore[arg-type]
    if kind.__name__ in ("Namespace", "SimpleNamespace") or dataclasses.is_dataclass(kind):
        return getattr(value, "__dict__", None)
    return None


def text_of(value: Any, depth: int = _DEEPEST) -> str:
    """Words a value without running the script's code or reading a device. Any other object goes by
    its class, since its `repr` may hold an address that differs in each run."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if kind in _PLAIN or (package == "pathlib" and issubclass(kind, PurePath)):
        return str(value)
    if issubclass(kind, enum.Enum):
        return str(value._name_)
    if kind in (list, tuple) and depth:
        items = [text_of(item, depth - 1) for item in value[:_MOST_ITEMS]]
        return f"[{', '.join(items)}{', …' if len(value) > _MOST_ITEMS else ''}]"
    if depth and (fields := _fields_of(value)):
        named = islice(_flattened(fields, "", depth - 1), _MOST_ITEMS)
        return "{" + ", ".join(f"{name}={text}" for name, text in named) + "}"
    if package == "numpy" and getattr(value, "ndim", None) == 0:
        return str(value)
    if package == "torch" and kind.__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    if package == "torch" and kind.__name__ == "Tensor":
        with sys.modules["torch"]._C.DisableTorchFunction():
            if value.is_cpu and value.numel() == 1:
                return f"{value.item():.7g}"
    return f"<{kind.__name__}>"
