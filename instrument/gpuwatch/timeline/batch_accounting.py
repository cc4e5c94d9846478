"""Works out which fetched batches were trained on.

Fetching a batch does not make it a training batch: it may be for validation, a peek before training
or a prefetch that the job never reaches. So batches queue up, and each backward pass takes one.
Steps that no loader feeds are counted from the calls of their models.
"""

import contextlib
import weakref
from collections import deque
from typing import Any, Final

from gpuwatch.records.structs import Loader
from gpuwatch.timeline.call_counts import CallCounts
from gpuwatch.timeline.states import Purpose

_MAX_QUEUED_BATCHES: Final = 4096
_MAX_PASSES: Final = 8
_MAX_PASSES_IN_USE: Final = 256  # as when a script zips that many loaders
# Steps in a row with no new batch, after which the batches must be coming from somewhere unseen.
# A live pass gets longer, because a script may take many steps on each of its batches.
_UNFED_AFTER_THE_PASS: Final = 3
_UNFED_DURING_THE_PASS: Final = 16
# Batches left over from a pass's first step. More than this were skipped, as a resumed job does.
_MOST_FETCHED_AHEAD: Final = 4
# A global is read several times as quickly as a member of an enum.
_TRAINING, _EVALUATION = Purpose.TRAINING, Purpose.EVALUATION

Size = tuple[int | None, int | None]  # the samples and tokens of a batch


class Pass:
    """One pass over a source of batches."""

    def __init__(
        self,
        loader: Loader | None = None,
        loader_id: int | None = None,
        starts_workers: bool = False,
    ) -> None:
        self.loader_id = loader_id  # the same for each pass over one loader
        self.loader = loader
        self.starts_workers = starts_workers
        self.batches: deque[Size] = deque(maxlen=_MAX_QUEUED_BATCHES)
        self.watcher: weakref.ref[Any] | None = None  # of its iterator
        self.iterator_id: int | None = None
        self.array_class: type | None = None  # set if a batch's size is that of its first array
        self.fetches = 0
        self.in_background = False
        self.purpose = Purpose.UNKNOWN
        self.finished = False
        self.fetched_this_step = 0
        self.taken_this_step = 0
        self.fetched_last_step = False
        self.always_gave_more = True  # than was taken, in each step so far
        self.ahead: int | None = None  # batches left over; None until its first step ends
        self.first: list[Size] = []  # the batches taken first, in case those were skipped
        self.takes_newest = False  # nothing is fetched ahead, so older batches were skipped
        self.was_taken_after_its_end = False
        self.has_stacked_pairs = False
        self.fingerprint: list[int] = []  # checksums of its first batches, if there are other ranks

    @property
    def is_open(self) -> bool:
        """Whether more may be fetched from it."""
        return not self.finished and (self.watcher is None or self.watcher() is not None)

    @property
    def is_in_use(self) -> bool:
        """Whether it may have a batch for the step in progress."""
        if self.purpose.is_evaluation:
            return False
        return bool(self.fetched_this_step and self.batches) or (
            self.fetched_last_step and self.is_open
        )

    def discard(self, count: int = 1) -> None:
        for _ in range(min(count, len(self.batches))):
            self._pop()
            self.fetched_this_step -= 1

    def take(self) -> Size:
        size = self._pop()
        self.taken_this_step += 1
        self.was_taken_after_its_end |= self.finished
        if len(self.first) < (_MAX_QUEUED_BATCHES if self.ahead is None else self.ahead):
            self.first.append(size)
        return size

    def _pop(self) -> Size:
        if self.takes_newest and self.fetched_this_step > self.taken_this_step:
            return self.batches.pop()
        return self.batches.popleft()


class BatchAccounting:
    def __init__(self) -> None:
        self.loaders: list[Loader] = []
        self.saw_samples = False
        self.saw_tokens = False
        self.samples_incomplete = False
        self.tokens_incomplete = False
        self.inputs = CallCounts()
        self.fingerprint: list[int] = []  # that of the first pass to be trained on
        self.fetched_shape: tuple[int, ...] = ()  # of a batch that has a checksum
        self.model_spread: str | None = None
        self._passes: deque[Pass] = deque()
        self._latest: Pass | None = None
        self._samples = 0
        self._tokens = 0
        self._fed_this_step = False
        self._unfed_steps = 0

    @property
    def knows_samples(self) -> bool:
        is_seen = self.saw_samples or self.inputs.has_counted
        return is_seen and not self.samples_incomplete and not self.inputs.leaves_a_gap

    @property
    def knows_tokens(self) -> bool:
        if self.tokens_incomplete or self.inputs.leaves_a_gap:
            return False
        if not self.inputs.has_counted:
            return self.saw_tokens
        return self.inputs.knows_tokens and (self.saw_tokens or not self.saw_samples)

    @property
    def has_batch_waiting(self) -> bool:
        """Whether the next backward pass has a fetched batch to take."""
        for source in list(self._passes) if self._passes else ():
            if source.batches and not source.purpose.is_evaluation and self._is_plausible(source):
                return True
        return False

    @property
    def in_mid_pass(self) -> bool:
        """Whether the pass that was last trained on has more to give."""
        return self._latest is not None and not (self._latest.finished and not self._latest.batches)

    @property
    def has_gone_quiet(self) -> bool:
        return self._unfed_steps >= _UNFED_AFTER_THE_PASS

    def last_taken(self) -> tuple[Pass | None, int]:
        """Returns the pass and number of the batch that this step took last, if that is sure."""
        if (source := self._latest) is None or not self._fed_this_step:
            return None, 0
        if not source.takes_newest:
            return source, source.fetches - len(source.batches) - 1
        is_sure = source.taken_this_step >= source.fetched_this_step
        return source if is_sure else None, source.fetches - 1

    def latest_size(self) -> int | None:
        """Returns the batch size of the loader that was last begun."""
        loaders = [source.loader for source in list(self._passes) if source.loader is not None]
        return loaders[-1].batch_size if loaders else None

    def add(self, source: Pass, size: Size) -> None:
        """Queues a batch. It is safe on any thread."""
        source.batches.append(size)
        source.fetches += 1
        source.fetched_this_step += 1
        if source not in self._passes:
            if len(self._passes) >= _MAX_PASSES:
                self._drop_a_pass()
            self._passes.append(source)

    def _drop_a_pass(self) -> None:
        """Drops the oldest that is out of use. If one in use has to go, the counts are unknown."""
        passes = list(self._passes)
        dropped = next((source for source in passes if not source.is_in_use), None)
        if dropped is None and len(passes) >= _MAX_PASSES_IN_USE:
            dropped, self.samples_incomplete, self.tokens_incomplete = passes[0], True, True
        if dropped is not None:
            with contextlib.suppress(ValueError):  # Another thread may have dropped it first.
                self._passes.remove(dropped)

    def fetched_and_taken(self, source: Pass, count: int, samples: int, tokens: int) -> None:
        """Does the same as `add` and `take` for each of `count` batches of the sole pass."""
        source.fetched_this_step += count
        source.taken_this_step += count
        self._fed_this_step = True
        self._samples += samples
        self._tokens += tokens

    def take(self) -> bool:
        """Takes the batches of one backward pass. Says whether the training thread fetched them."""
        only = self._latest
        if only is not None and len(self._passes) == 1 and only.batches and only is self._passes[0]:
            self._take(only, 1)
            return not only.in_background
        sources = [
            source
            for source in list(self._passes)
            if source.batches and not source.purpose.is_evaluation
        ]
        if len(sources) > 1:
            sources = self._choose(sources)
        elif sources and not self._is_plausible(sources[0]):
            sources = []
        for source in sources:
            self._take(source, 1)
        return bool(sources) and not sources[0].in_background

    @staticmethod
    def _is_plausible(source: Pass) -> bool:
        return source.purpose.is_training or source.in_background or source.fetched_this_step > 0

    def _choose(self, sources: list[Pass]) -> list[Pass]:
        own = [source for source in sources if not source.in_background]
        for at, source in enumerate(own):  # what is left of a pass that the script has begun again
            is_replaced = source.loader_id and any(
                later.loader_id == source.loader_id for later in own[at + 1 :]
            )
            if is_replaced and not (source.finished and source.fetched_this_step):
                self._settle_skip(source)
                source.batches.clear()
        own = [source for source in own if source.batches]
        prefetched = [source for source in sources if source.in_background]
        if chosen := (
            [source for source in own if source.purpose.is_training and source.fetched_this_step]
            or [source for source in own if source.fetched_this_step][-1:]
            or [source for source in own if source.purpose.is_training][-1:]
            or [source for source in prefetched if source.purpose.is_training][:1]
        ):
            return chosen
        # A prefetch thread hides what its batches are for. Take only the newest pass.
        for source in prefetched[:-1]:
            source.purpose = Purpose.EVALUATION
        return prefetched[-1:]

    def _take(self, source: Pass, count: int) -> None:
        if not source.purpose.is_training:
            source.purpose = Purpose.TRAINING
            if source.loader is not None and source.loader not in self.loaders[-_MAX_PASSES:]:
                self.loaders = [*self.loaders[1 - _MAX_PASSES :], source.loader]
            self.fingerprint = self.fingerprint or source.fingerprint
        self._latest = source
        self._fed_this_step = True
        self.inputs.is_wanted = source.finished
        for _ in range(count):
            samples, tokens = source.take()
            if samples is None:
                self.samples_incomplete = True
            else:
                self._samples += samples
                self.saw_samples = True
                self.inputs.loader_gave(samples)
            if tokens is not None:
                self._tokens += tokens
                self.saw_tokens = True

    def end_step(self) -> tuple[int, int]:
        """Returns the samples and tokens that the step trained on."""
        if not self._fed_this_step:
            self.take()
        for source in list(self._passes):
            more = source.fetched_this_step - source.taken_this_step
            if (
                source.fetched_last_step
                and not source.purpose.is_evaluation
                and not source.in_background
            ):
                # In every step, the script joins batches or draws from a second loader. In some
                # steps only, it skips batches. In the first step alone, it is fetching ahead.
                if more > 0 and source.always_gave_more:
                    self._take(source, len(source.batches))
                elif more > 0:
                    source.discard(more)
            if source.taken_this_step and source.ahead is None:
                self._first_step_ended(source)
            if source.taken_this_step and more <= 0:
                source.always_gave_more = False
            source.fetched_last_step = source.fetched_this_step > 0
            source.fetched_this_step = source.taken_this_step = 0
            if source.finished and not source.batches:
                with contextlib.suppress(ValueError):  # A prefetch thread may have dropped it.
                    self._passes.remove(source)
        if self._fed_this_step:
            self._unfed_steps = 0
        elif self._latest is not None:
            self._unfed_steps += 1
        if self.inputs.end_step(self._fed_this_step):
            self._count_calls()
        # What `_settle_skip` takes off may be more than one step holds. The rest waits.
        samples, tokens = self.drain()
        if samples < 0:
            self._samples, samples = samples, 0
        if tokens < 0:
            self._tokens, tokens = tokens, 0
        return samples, tokens

    def _count_calls(self) -> None:
        """Adds what the models were called with, once no loader can have fed them."""
        inputs, source = self.inputs, self._latest
        if source is not None:
            patience = _UNFED_AFTER_THE_PASS if source.finished else _UNFED_DURING_THE_PASS
            # A loader that fetches ahead ends while the script may still reuse its last batch.
            is_spent = source.finished and not source.was_taken_after_its_end
            if not is_spent and self._unfed_steps < patience:
                return
        samples, tokens = inputs.release(follows_loader=source is not None)
        self._samples += samples
        self._tokens += tokens

    def count_last_calls(self) -> None:
        """Adds the micro-batches that no update followed, at the job's end."""
        if self.inputs.job_ended():
            self._count_calls()

    def _first_step_ended(self, source: Pass) -> None:
        source.ahead = len(source.batches)
        if source.in_background or (source.finished and source.ahead):  # then all are fetched ahead
            source.ahead = 0
        elif source.ahead > _MOST_FETCHED_AHEAD:
            self._pass_over_first(source, source.ahead)
        elif not source.ahead:
            source.takes_newest = True
        del source.first[source.ahead :]

    def _pass_over_first(self, source: Pass, count: int) -> None:
        """Counts the `count` oldest batches in the queue in place of the pass's first `count`."""
        queued = [source.batches.popleft() for _ in range(count)]
        skipped = [*source.first, *queued][:count]
        for sign, sizes in ((1, queued), (-1, skipped)):
            self._samples += sign * sum(samples or 0 for samples, _ in sizes)
            self._tokens += sign * sum(tokens or 0 for _, tokens in sizes)
        source.batches.extendleft(reversed(skipped))
        source.ahead, source.takes_newest = 0, True

    def _settle_skip(self, source: Pass) -> None:
        """A few batches that seemed fetched ahead were skipped, if the pass ended without them."""
        if source.finished and not source.was_taken_after_its_end and source.ahead:
            self._pass_over_first(source, min(source.ahead, len(source.batches)))

    def settle_skips(self) -> None:
        for source in list(self._passes):
            self._settle_skip(source)

    def forget(self) -> None:
        """Starts afresh. The batches taken so far were only inferred on, before training."""
        for source in list(self._passes):
            if source.purpose.is_training:
                source.purpose = Purpose.UNKNOWN
        self.loaders, self._latest, self._unfed_steps = [], None, 0
        self.saw_samples = self.saw_tokens = False
        self.fingerprint = []
        self.inputs.forget()
        self.samples_incomplete = self.tokens_incomplete = False

    def give_back(self, samples: int, tokens: int) -> None:
        """Counts them again. They belong to the step in progress after all."""
        self._samples += samples
        self._tokens += tokens

    def sole_pass(self) -> Pass | None:
        """Returns the pass that fed the last step, if no other is in use and nothing is queued."""
        source = self._latest
        if source is None or source.batches or source.in_background or not source.fetched_last_step:
            return None
        if self._samples or self._tokens:
            return None
        others = [
            other
            for other in list(self._passes)
            if other is not source and not other.purpose.is_evaluation
        ]
        in_use = any(
            other.fetched_last_step
            or other.in_background
            or (other.purpose.is_training and other.batches)
            for other in others
        )
        is_in_doubt = in_use or source.finished or source.always_gave_more or not self.saw_samples
        return None if is_in_doubt else source

    def drain(self) -> tuple[int, int]:
        counts = self._samples, self._tokens
        self._samples = self._tokens = 0
        self._fed_this_step = False
        return counts
