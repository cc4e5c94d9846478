"""Keras 3's `fit`, seen from the calls that it makes to its callbacks.

The fetch, the passes and the update are one compiled graph, so their time is the span `graph`. On
the torch backend the general probes see more, and only the metrics are taken here.
"""

from typing import Any, Final

from gpuwatch.probes import explicit, guard
from gpuwatch.probes.frameworks import hooks, name_of
from gpuwatch.records.goals import GRAPH
from gpuwatch.records.structs import Loader
from gpuwatch.session.session import Session
from gpuwatch.timeline.scalars import RETURNED, Source
from gpuwatch.trackers import scalars

PROBE: Final = name_of(__name__)
_LOSS_PERIOD_NS: Final = 250_000_000
_LOGGED: Final = Source("Keras")
_RUNNING: Final = Source("Keras", RETURNED)


class _Fitting:
    fit: "_Fit | None" = None


def install(session: Session, keras: Any) -> None:
    _watch_metrics(session, keras.callbacks)
    if keras.backend.backend() == "torch":
        return
    for method in ("evaluate", "predict"):
        hooks.as_pause(session, PROBE, keras.Model, method, "eval")
    for method in ("save", "save_weights"):
        hooks.as_pause(session, PROBE, keras.Model, method, "checkpoint")
    counts_samples = keras.backend.backend() == "tensorflow"

    def train_began(session: Session, callbacks: Any, *_: Any, **__: Any) -> None:
        guard.wake(session)
        state = session.state(_Fitting)
        if state.fit is not None:
            state.fit.leave_graph()  # It may have been interrupted.
        state.fit = _Fit(session, callbacks, counts_samples)

    hooks.before(session, PROBE, keras.callbacks.CallbackList, "on_train_begin", train_began)
    for event in ("epoch_begin", "train_batch_begin", "train_batch_end", "test_begin", "epoch_end"):
        _forward(session, keras.callbacks.CallbackList, f"on_{event}")


def _watch_metrics(session: Session, callbacks: Any) -> None:
    """Takes an epoch's logs as `History` gets them. By then Keras has read them, and the other
    callbacks have added their own."""

    def handed_on(session: Session, source: Any, epoch: int, logs: Any = None) -> Any:
        return logs

    def stored(session: Session, history: Any, epoch: int, logs: Any = None) -> None:
        scalars.end_relay(session)
        scalars.record(session, _LOGGED, (logs or {}).items(), epoch)

    every = callbacks.CallbackList
    every.on_epoch_end = scalars.relaying(session, PROBE, every.on_epoch_end, handed_on)
    hooks.before(session, PROBE, callbacks.History, "on_epoch_end", stored)


def _forward(session: Session, callbacks: Any, event: str) -> None:
    def handle(session: Session, source: Any, *arguments: Any, **options: Any) -> None:
        fit = session.state(_Fitting).fit
        if fit is not None and id(source) == fit.callbacks_id:
            getattr(fit, event)(source.model, *arguments, **options)

    hooks.before(session, PROBE, callbacks, event, handle)


class _Fit:
    """Holds no reference to the model, which would keep its memory after the script lets go."""

    def __init__(self, session: Session, callbacks: Any, counts_samples: bool) -> None:
        self.callbacks_id = id(callbacks)
        self._session, self._detector = session, session.detector
        self._counts_samples = counts_samples
        self._epochs, self._batches = callbacks.params.get("epochs"), callbacks.params.get("steps")
        optimizer = callbacks.model.optimizer
        self._accumulated = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        self._in_graph = False
        self._epoch = self._batch = self._unstepped = 0
        self._batch_size: int | None = None
        self._counted = self._unreported = 0  # samples: of this epoch, and in no step yet
        self._next_loss_ns = 0

    def on_epoch_begin(self, model: Any, epoch: int, logs: Any = None) -> None:
        self._epoch, self._batch, self._counted = epoch, 0, 0

    def on_train_batch_begin(self, model: Any, batch: int, logs: Any = None) -> None:
        self.leave_graph()
        # The first call traces the graph, which is part of starting up.
        self._in_graph = not self._detector.phases.is_starting and self._detector.span_began(GRAPH)

    def on_train_batch_end(self, model: Any, batch: int, logs: Any = None) -> None:
        self.leave_graph()
        done = min(batch + 1, self._batches or batch + 1)
        batches, self._batch = done - self._batch, done  # several, with steps_per_execution
        counters = self._sample_counters(model)
        is_on_host = all("GPU" not in part.device and "TPU" not in part.device for part in counters)
        # Reading from a device waits for it. Keras does so itself as an epoch ends.
        if counters and (is_on_host or self._batch_size is None or done == self._batches):
            self._count(counters, batches)
        elif self._batch_size is not None:
            self._counted += batches * self._batch_size
            self._unreported += batches * self._batch_size
        steps, self._unstepped = divmod(self._unstepped + batches, self._accumulated)
        if steps:
            samples = max(0, self._unreported)
            self._unreported -= samples
            self._detector.step_by_hand(samples if self._batch_size else None, None, steps)
            self._set_goal()
        if counters and is_on_host and self._detector.now_ns() >= self._next_loss_ns:
            self._next_loss_ns = self._detector.now_ns() + _LOSS_PERIOD_NS
            self._show_loss(logs)

    def on_test_begin(self, model: Any, logs: Any = None) -> None:
        self.leave_graph()

    def on_epoch_end(self, model: Any, epoch: int, logs: Any = None) -> None:
        self.leave_graph()  # with data of unknown length, the call that finds its end has no end
        self._batches = self._batches or self._batch or None

    def leave_graph(self) -> None:
        if self._in_graph:
            self._in_graph = False
            self._detector.span_ended()

    def _sample_counters(self, model: Any) -> list[Any]:
        """Keras weights its mean loss by each batch's size. These are this process's own copies of
        that count, since reading a distributed variable whole would be a collective."""
        tracker = getattr(model, "_loss_tracker", None)
        if not self._counts_samples or tracker is None:
            return []
        variable = tracker.count.value
        return list(getattr(variable, "_values", None) or [variable])

    def _count(self, counters: list[Any], batches: int) -> None:
        total = sum(int(part.numpy()) for part in counters)
        if self._batch_size is None:
            if total <= batches:  # a `train_step` of the script's own, which gives no weights
                self._counts_samples = False
                return
            self._batch_size = total // batches
            self._session.emit(Loader("Keras", self._batch_size, 0, None, False, False))
        self._unreported += total - self._counted
        self._counted = total

    def _set_goal(self) -> None:
        total = self._batches and self._epochs and self._batches * self._epochs // self._accumulated
        done = (self._epoch * (self._batches or 0) + self._batch) // self._accumulated
        hooks.set_goal(self._session, total, done, self._epoch + 1, self._epochs)

    def _show_loss(self, logs: Any) -> None:
        """Records the epoch's mean so far. Keras logs `loss` itself only as the epoch ends."""
        if hasattr(loss := (logs or {}).get("loss"), "__float__"):
            explicit.log(self._session, {"batch/loss": loss}, _RUNNING)
