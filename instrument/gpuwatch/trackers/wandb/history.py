"""Reads the script's metrics from the message that W&B makes of a row. By then W&B has read each
tensor, and has turned it into a number."""

import json
from collections.abc import Iterator
from typing import Any, Final

from gpuwatch.records.figures import PREFIX
from gpuwatch.session.session import Session
from gpuwatch.timeline.scalars import Source
from gpuwatch.trackers import scalars

_SOURCE: Final = Source("W&B")
_DEEPEST: Final = 4


def record(session: Session, row: Any) -> None:
    items = (item for item in row.item if not item.key.startswith(PREFIX))
    values = {item.key: _value(item) for item in items}
    step = row.step.num if row.HasField("step") else None
    scalars.record(session, _SOURCE, _flattened(values), step)


def _value(item: Any) -> Any:
    """A value comes as JSON, or with a type of its own, or as both."""
    text = item.value_json
    if not text and (kind := item.WhichOneof("value")) is not None:
        if kind != "json":
            return None if kind == "none" else getattr(item, kind)
        text = item.json
    is_of_use = text and text[0] not in '["' and '"_type"' not in text[:20]
    return json.loads(text) if is_of_use else None


def _flattened(values: dict[str, Any], path: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if key.startswith("_"):
            continue
        if not isinstance(value, dict):
            yield path + key, value
        elif depth < _DEEPEST and "_type" not in value:  # That marks media.
            yield from _flattened(value, f"{path}{key}.", depth + 1)
