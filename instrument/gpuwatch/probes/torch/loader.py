"""Times the waits for a DataLoader, or for any iterable, and counts what each batch holds."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from threading import get_ident
from time import perf_counter_ns, thread_time_ns
from typing import Any, Final

from gpuwatch.probes import guard, proxies
from gpuwatch.probes.guard import Arguments, Options, guarded, opaque, timed
from gpuwatch.probes.plans import planner
from gpuwatch.probes.torch import drawn_indices, shared_batches
from gpuwatch.probes.torch.loader_traits import measure_batch, traits_of
from gpuwatch.records.structs import Loader, clean_text
from gpuwatch.sampling.loaders import PassCosts
from gpuwatch.sampling.stacks.workers import SampledInit
from gpuwatch.session.session import Session
from gpuwatch.timeline.batch_accounting import Pass
from gpuwatch.timeline.batch_size import count_samples, count_tokens, leading_array, stacked_pairs

PROBE: Final = "the loader probe"
COUNTING: Final = "counting samples"
_BATCHES_SEARCHED: Final = 100  # for token ids, before a pass is taken to have none


class _Pass(Pass):
    """Knows what the loader's settings say of each batch's size."""

    def __init__(
        self,
        loader: Loader | None = None,
        loader_id: int | None = None,
        starts_workers: bool = False,
    ) -> None:
        super().__init__(loader, loader_id, starts_workers)
        self.batch_size: int | None = None  # only where a custom collate function may hide it
        self.items: int | None = None
        self.may_hold_tokens = True
        self.watcher: weakref.ref[Any] | None = None
        self.costs: PassCosts | None = None  # only a DataLoader's are kept
        self._began: tuple[int, int] | None = None  # by the clock, and in this thread's CPU time

    def wait_began(self) -> None:
        if self.costs is not None:
            self._began = perf_counter_ns(), thread_time_ns()

    def wait_ended(self, is_edge: bool) -> None:
        """Adds the wait to the pass's costs. The fast path's fetches have no beginning here."""
        costs, began, self._began = self.costs, self._began, None
        if costs is None or began is None:
            return
        if is_edge:
            costs.edges_ns += perf_counter_ns() - began[0]
            return
        costs.timed_batches += 1
        costs.timed_wait_ns += perf_counter_ns() - began[0]
        costs.timed_cpu_ns += thread_time_ns() - began[1]


class _Passes(dict[int, _Pass]):
    """Each goes by the id of its iterator, which is left with no attribute of ours."""

    def remember(self, iterator: Any, source: _Pass) -> _Pass:
        # The callback is written in C: an exception from a signal would be lost in one of Python's.
        source.watcher = weakref.ref(iterator, partial(self.pop, id(iterator)))
        if (earlier := self.get(id(iterator))) is not None and earlier.costs is not None:
            earlier.costs.is_replaced = True
        if source.costs is not None:
            source.costs.iterator = weakref.ref(iterator)
        source.iterator_id = id(iterator)
        self[id(iterator)] = source
        return source


_timed_methods: set[Callable[..., Any]] = set()


@guarded(PROBE)
def install(session: Session, torch: Any) -> None:
    module = torch.utils.data.dataloader
    time_passes(session, module.DataLoader)
    _time_fetches(session, module._BaseDataLoaderIter)
    drawn_indices.install(module)


def install_sources(session: Session) -> None:
    """Readies `gpuwatch.batches()`, which needs no torch."""
    _time_fetches(session, _TimedIterator)
    _timed_methods.add(_TimedSource.__iter__)


def _time_fetches(session: Session, iterator: Any) -> None:
    original = iterator.__next__
    plain = timed(session, PROBE, original, _fetch_began, _fetch_ended)
    ended = partial(guarded(PROBE)(_fetch_ended), session)
    call = session.fast_path.around_fetch(original, plain, ended)
    iterator.__next__ = opaque(guard.in_place_of(original)(call))
    _timed_methods.add(iterator.__next__)


def time_passes(session: Session, loader: Any) -> None:
    loader.__iter__ = opaque(timed(session, PROBE, loader.__iter__, _pass_began, _pass_ready))
    _timed_methods.add(loader.__iter__)


def _pass_began(
    session: Session, arguments: Arguments, options: Options
) -> tuple[_Pass, Any, bool]:
    guard.wake(session)
    loader, detector, publisher = arguments[0], session.detector, session.publisher
    source = _describe(loader)
    counted = detector.fetch_began(source, _grad_enabled())
    outer = None if counted else detector.fetching.get(get_ident())
    if outer is not None and outer.loader is None:  # It is a pipeline around this loader.
        outer.loader, outer.starts_workers = source.loader, source.starts_workers
    if publisher is not None and (settings := source.loader) is not None:
        drawn_indices.make_room_for(settings)
        traits = publisher.loaders.traits.get(settings) or traits_of(loader)
        served = outer if outer is not None and outer.loader == settings else source
        source.costs = publisher.loaders.begin_pass(served, settings, traits, loader)
        if source.starts_workers and publisher.inbox is not None:
            loader.worker_init_fn = SampledInit(
                loader.worker_init_fn,
                str(publisher.inbox.path),
                settings.num_workers,
                source.costs.number,
            )
    planner.pass_began(session, source, loader)
    source.wait_began()
    return source, loader, counted


def _describe(loader: Any) -> _Pass:
    data = sys.modules["torch.utils.data"]
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    batch_size = batch_size if isinstance(batch_size, int) else None
    source = _Pass(
        Loader(
            clean_text(type(loader.dataset).__name__),
            batch_size,
            int(loader.num_workers),
            None if loader.prefetch_factor is None else int(loader.prefetch_factor),
            bool(loader.persistent_workers),
            bool(loader.pin_memory),
        ),
        loader_id=id(loader),
        starts_workers=loader.num_workers > 0 and loader._iterator is None,
    )
    if loader.collate_fn is not data.default_collate and batch_size:
        source.batch_size = batch_size
        usual = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
        if type(loader.batch_sampler) is data.BatchSampler:
            sampler = loader.batch_sampler.sampler
            source.items = len(sampler) if type(sampler) in usual else None
    return source


def _pass_ready(
    session: Session, token: tuple[_Pass, Any, bool], iterator: Any, raised: BaseException | None
) -> None:
    source, loader, counted = token
    source.wait_ended(is_edge=True)
    if isinstance(loader.worker_init_fn, SampledInit):
        loader.worker_init_fn = loader.worker_init_fn.original
    if counted:
        session.detector.fetch_ended(source, None)
    if iterator is not None:
        session.state(_Passes).remember(iterator, source)


def _fetch_began(session: Session, arguments: Arguments, options: Options) -> _Pass | None:
    source = session.state(_Passes).get(id(arguments[0]))
    if source is None:
        guard.wake(session)
        source = session.state(_Passes).remember(arguments[0], _Pass())
    with_grad = source.purpose.is_training or _grad_enabled()
    if not session.detector.fetch_began(source, with_grad):
        return None
    source.wait_began()
    return source


def _fetch_ended(session: Session, source: _Pass, batch: Any, raised: BaseException | None) -> None:
    source.wait_ended(is_edge=raised is not None or not source.fetches)
    if raised is not None:
        session.detector.fetch_ended(source, None, finished=isinstance(raised, StopIteration))
        return
    drawn = None
    if source.items is not None and source.batch_size is not None:
        drawn = (
            max(0, min(source.batch_size, source.items - source.fetches * source.batch_size))
            or None
        )
    try:
        if source.costs is not None and source.costs.traits.batch is None:
            measure_batch(batch, source.costs.traits)
        tokens = count_tokens(batch) if source.may_hold_tokens else None
        pairs = None
        if source.batch_size is not None and (source.has_stacked_pairs or not source.fetches):
            pairs = stacked_pairs(batch, drawn or source.batch_size, source.has_stacked_pairs)
            if not source.fetches:
                source.has_stacked_pairs = pairs is not None
        size = pairs or count_samples(batch, drawn, source.batch_size), tokens
        if source.fetches < shared_batches.BATCHES_COMPARED:
            shared_batches.note_batch(session, source, batch)
        if source.fetches == _BATCHES_SEARCHED and tokens is None:
            source.may_hold_tokens = session.detector.batches.saw_tokens
        if source.fetches <= 1 and tokens is None and source.batch_size is None:
            # The fast path reads the shape with no guard, so it must run none of the script's code.
            kind = type(leading_array(batch))
            source.array_class = kind if kind.__module__ in ("torch", "numpy") else None
    except Exception as error:  # noqa: BLE001 - a batch's own methods can raise anything
        guard.turn_off(session, COUNTING, error)
        size = None, None
    session.detector.fetch_ended(source, size)


def _grad_enabled() -> bool:
    is_enabled = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return is_enabled is None or bool(is_enabled())


def timed_source(source: Iterable[Any]) -> Any:
    """Returns what stands for `source` in every way, and times what is drawn from it."""
    if isinstance(source, Iterator):
        return timed_iterator(source)
    if getattr(type(source), "__iter__", None) in _timed_methods:
        return source
    return proxies.make(_TimedSource, source)


def timed_iterator(iterator: Iterator[Any]) -> Any:
    if getattr(type(iterator), "__next__", None) in _timed_methods:
        return iterator
    return proxies.make(_TimedIterator, iterator)


class _TimedSource(proxies.Proxy):
    def __iter__(self) -> Any:
        return timed_iterator(iter(proxies.source_of(self)))


class _TimedIterator(proxies.Proxy):
    def __iter__(self) -> Any:
        source = proxies.source_of(self)
        iterator = iter(source)  # which may start it anew, or give another
        return self if iterator is source else timed_iterator(iterator)

    @guard.uncounted
    def __next__(self) -> Any:
        return next(proxies.source_of(self))
