"""Times the waits for a DataLoader, or for any iterable, and counts what each batch holds."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded, opaque, uncompiled
from gpuwatch.records.structs import Loader, clean_text
from gpuwatch.stacks.workers import SampledInit
from gpuwatch.timeline.batch_size import count_samples, count_tokens
from gpuwatch.timeline.feeds import Feed

PROBE: Final = "the loader probe"
_NO_BATCH: Final = object()


class _Pass(Feed):
    """Knows what the loader's settings say of each batch's size."""

    batch_size: int | None = None  # only where a custom collate function may hide it
    items: int | None = None

    def size_of(self, batch: Any) -> tuple[int | None, int | None]:
        drawn = None
        if self.batch_size is not None and self.items is not None:
            drawn = min(self.batch_size, self.items - self.fetches * self.batch_size)
        return _count(batch, drawn if drawn and drawn > 0 else None, self.batch_size) or (
            None,
            None,
        )


@guarded("counting samples")
def _count(batch: Any, drawn: int | None, limit: int | None) -> tuple[int | None, int | None]:
    return count_samples(batch, drawn, limit), count_tokens(batch)


@guarded(PROBE)
def install(torch: Any) -> None:
    module = torch.utils.data.dataloader
    loader_class, iterator_class = module.DataLoader, module._BaseDataLoaderIter
    original_iter, original_next = loader_class.__iter__, iterator_class.__next__

    @opaque
    @functools.wraps(original_iter)
    @uncompiled
    def timed_iter(loader: Any) -> Any:
        feed = _pass_began(loader)
        iterator = None
        try:
            iterator = original_iter(loader)
        finally:
            if feed is not None:
                _pass_ready(feed, loader, iterator)
        return iterator

    @opaque
    @functools.wraps(original_next)
    @uncompiled
    def timed_next(iterator: Any) -> Any:
        return _timed_fetch(iterator, original_next, iterator)

    loader_class.__iter__, iterator_class.__next__ = timed_iter, timed_next


@uncompiled
def _timed_fetch(owner: Any, fetch: Callable[[Any], Any], source: Any) -> Any:
    feed = _fetch_began(owner)
    if feed is None:
        return fetch(source)
    try:
        batch = fetch(source)
    except BaseException as error:
        _fetch_ended(feed, _NO_BATCH, isinstance(error, StopIteration))
        raise
    _fetch_ended(feed, batch, False)
    return batch


class TimedIterator:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        # A DataLoader's iterator knows more about its batches than their shapes tell.
        self._gpuwatch_pass = getattr(iterator, "_gpuwatch_pass", None)

    def __iter__(self) -> "TimedIterator":
        return self

    @uncompiled
    def __next__(self) -> Any:
        return _timed_fetch(self, next, self._iterator)


def _grad_enabled() -> bool:
    is_enabled = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return is_enabled is None or bool(is_enabled())


@guarded(PROBE)
def _pass_began(loader: Any) -> _Pass | None:
    guard.wake()
    feed = _describe(loader)
    if not guard.session.detector.fetch_began(feed, _grad_enabled()):
        return None
    publisher = guard.session.publisher
    if feed.starts_workers and publisher is not None and publisher.inbox is not None:
        inbox = str(publisher.inbox.path)
        loader.worker_init_fn = SampledInit(loader.worker_init_fn, inbox, loader.num_workers)
    return feed


def _describe(loader: Any) -> _Pass:
    data = sys.modules["torch.utils.data"]
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    batch_size = batch_size if isinstance(batch_size, int) else None
    feed = _Pass(
        Loader(
            clean_text(type(loader.dataset).__name__),
            batch_size,
            int(loader.num_workers),
            None if loader.prefetch_factor is None else int(loader.prefetch_factor),
            bool(loader.persistent_workers),
            bool(loader.pin_memory),
        ),
        starts_workers=loader.num_workers > 0 and loader._iterator is None,
    )
    # With a batch size of 1 and a custom collate function, the dataset's items are whole batches.
    if loader.collate_fn is not data.default_collate and (batch_size or 0) > 1:
        feed.batch_size = batch_size
        usual = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
        if type(loader.batch_sampler) is data.BatchSampler:
            sampler = loader.batch_sampler.sampler
            feed.items = len(sampler) if type(sampler) in usual else None
    return feed


@guarded(PROBE)
def _pass_ready(feed: _Pass, loader: Any, iterator: Any) -> None:
    if isinstance(loader.worker_init_fn, SampledInit):
        loader.worker_init_fn = loader.worker_init_fn.original
    guard.session.detector.fetch_ended(feed, None)
    if iterator is not None:
        iterator._gpuwatch_pass = feed


@guarded(PROBE)
def _fetch_began(iterator: Any) -> _Pass | None:
    feed: _Pass | None = getattr(iterator, "_gpuwatch_pass", None)
    if feed is None:
        guard.wake()
        feed = iterator._gpuwatch_pass = _Pass()
    return (
        feed if guard.session.detector.fetch_began(feed, feed.trained or _grad_enabled()) else None
    )


@guarded(PROBE)
def _fetch_ended(feed: _Pass, batch: Any, finished: bool) -> None:
    size = None if batch is _NO_BATCH else feed.size_of(batch)
    guard.session.detector.fetch_ended(feed, size, finished)
