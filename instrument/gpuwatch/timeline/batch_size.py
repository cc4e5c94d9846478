"""Counts the samples and tokens of a batch, from shapes alone where it can."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Final

_MAX_DEPTH: Final = 4
_MAX_FIELDS: Final = 16
_TEXT: Final = (str, bytes)


def count_samples(batch: Any, drawn: int | None = None, limit: int | None = None) -> int | None:
    """The leading dimension, unless the loader's settings show another layout.

    A custom collate function may put time first, join graphs, or return lists. `drawn` is how many
    items the sampler drew for this batch, and `limit` the batch size, where only that is known.
    """
    if drawn is None and limit is None:
        first = batch[0] if type(batch) in (list, tuple) and batch else batch
        shape = getattr(first, "shape", None)
        if shape:
            return int(shape[0])
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    lengths: list[int] = []
    shapes = list(islice(_shapes(batch, lengths, 0), _MAX_FIELDS))
    if not shapes:
        return drawn if drawn is not None else (lengths[-1] if lengths else None)
    leading = shapes[0][0]
    if limit == 1:  # one sample in a list, or else the dataset's items are whole batches
        return 1 if 1 in lengths[:2] and len(shapes[0]) > 2 else leading
    if drawn is not None:
        # A collate function that drops bad items, or takes several crops of each.
        resized = leading > 1 and len(shapes) > 1 and all(s[0] == leading for s in shapes)
        return leading if resized and drawn not in (*lengths, *shapes[0][1:2]) else drawn
    if limit is not None and leading != limit:
        if limit in lengths:
            return limit
        return next((size for size in shapes[0][:2] if size <= limit), None)
    return leading


def _shapes(value: Any, lengths: list[int], depth: int) -> Iterator[tuple[int, ...]]:
    """The shape of each array in the batch. Notes the length of each list on the way."""
    if isinstance(value, Mapping):
        fields: Any = value.values()
    elif isinstance(value, (list, tuple)):
        lengths.append(len(value))
        if value and isinstance(value[0], list) and value[0] and isinstance(value[0][0], int):
            return  # rows of token ids
        fields = value
    elif isinstance(shape := getattr(value, "shape", None), tuple):
        if shape:
            yield tuple(shape)
        return
    elif isinstance(value, _TEXT):
        return
    elif hasattr(value, "__dict__"):
        fields = vars(value).values()
    else:
        fields = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    if depth < _MAX_DEPTH:
        for field in islice(fields, _MAX_FIELDS):
            yield from _shapes(field, lengths, depth + 1)


def count_tokens(batch: Any) -> int | None:
    """The size of `input_ids`, less the padding that `attention_mask` marks."""
    if type(batch) in (list, tuple):
        batch = batch[0] if batch else None
    ids: Any
    mask: Any
    if isinstance(batch, Mapping):
        ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    else:
        ids, mask = getattr(batch, "input_ids", None), getattr(batch, "attention_mask", None)
    if ids is None:
        return None
    if isinstance(ids, list):
        if isinstance(mask, list) and mask and isinstance(mask[0], list):
            return sum(len(row) - row.count(0) for row in mask)
        return sum(map(len, ids)) if ids and hasattr(ids[0], "__len__") else len(ids)
    if not hasattr(ids, "shape"):
        return None
    if getattr(mask, "shape", None) == ids.shape:
        if getattr(mask, "is_cpu", False):
            return int(mask.count_nonzero())
        if hasattr(mask, "__array_interface__"):
            return int((mask != 0).sum())
        return None  # reading a mask on a device would wait for that device
    size = 1
    for length in ids.shape:
        size *= int(length)
    return size
