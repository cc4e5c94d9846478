"""Drives the real timeline with a clock that the test moves by hand."""

import weakref
from collections import deque

from gpuwatch.timeline.batch_accounting import Pass
from gpuwatch.timeline.detector import Detector
from gpuwatch.timeline.ledger import COMMUNICATION
from gpuwatch.timeline.record_builder import RecordBuilder
from gpuwatch.timeline.states import Call, Input

MS = 1_000_000


class Array:
    def __init__(self, samples):
        self.shape = (samples,)


class Loop:
    """Each event goes through the fast path's own wrapper, and then where the probes send it."""

    def __init__(self, has_fast_path=True):
        self.now_ns = 0
        self.detector = Detector(deque(), lambda: self.now_ns)
        self.detector.counter.has_optimizer = True
        self.fast_path = self.detector.fast_path
        if not has_fast_path:
            self.fast_path.enter_if_usual = lambda *_, **__: None
        self.builder = RecordBuilder(self.detector)
        self.feed = Pass()
        self.optimizers = {1: object(), 2: object()}
        self.detector.trials.first_update(id(self.optimizers[1]), has_other_weights=False)
        self.records = []
        self.compute = self.wait

    def wait(self, ms):
        self.now_ns += int(ms * MS)

    def fetch(self, ms, feed=None, samples=8):
        feed = feed or self.feed
        # With an odd size, the probe finds it. With an even one, the fast path does.
        feed.watcher, feed.array_class = feed.watcher or weakref.ref(feed), Array

        def original(_):
            self.wait(ms)
            return Array(samples) if samples and samples % 2 == 0 else None

        def ended(*_):
            self.detector.fetch_ended(feed, (samples, None) if samples else None, not samples)

        def plain(_):
            if self.detector.fetch_began(feed):
                ended(original(feed))

        self.fast_path.around_fetch(original, plain, ended)(feed)

    def forward(self, ms):
        if self.detector.phases.model_call.is_awaited and not self.fast_path.takes_forward(1):
            self.detector.calls.model_called(Call(1, True, True, 64, Input.ONE_ARRAY))
        self.compute(ms)

    def infer(self, ms, model=1, training_mode=False, rows=64, given=Input.ONE_ARRAY, grad=False):
        call = Call(model, training_mode, grad, rows, given)
        awaited = self.detector.phases.model_call.is_awaited
        counted = awaited and self.detector.calls.model_called(call)
        self.compute(ms)
        if counted:
            self.detector.phases.inference_ended()

    def act(self, ms, grad=False):
        self.infer(ms, training_mode=True, rows=1, grad=grad)

    def step_environment(self, ms):
        counted = self.detector.calls.environment_began()
        self.wait(ms)
        if counted:
            self.detector.phases.inference_ended()

    def new_optimizer(self, number, has_other_weights=True):
        self.optimizers[number] = object()
        self.detector.optimizer_made(id(self.optimizers[number]))
        self.detector.trials.first_update(id(self.optimizers[number]), has_other_weights)

    def backward(self, ms):
        def ended(*_):
            self.detector.backward_ended(True)

        def plain(*_, **__):
            if self.detector.backward_began():
                ended(self.compute(ms))

        call = self.fast_path.around_backward(lambda *_, **__: self.compute(ms), plain, ended)
        call((), accumulate_grad=True)

    def update(self, ms, optimizer=1):
        def ended(*_):
            self.detector.update_ended(id(self.optimizers[optimizer]), True)

        def plain(_):
            if self.detector.update_began():
                ended(self.compute(ms))

        call = self.fast_path.around_update(
            lambda _: self.compute(ms), plain, ended, lambda: False, lambda _: None
        )
        call(self.optimizers[optimizer])

    def collect(self, ms):
        self.detector.phases.collections.extend([self.now_ns, self.now_ns + int(ms * MS)])
        self.wait(ms)

    def pause(self, name, ms):
        self.detector.span_began(name)
        self.wait(ms)
        self.detector.span_ended()

    def wait_for_peers(self, ms):
        assert self.detector.waiting_began(COMMUNICATION, False)
        self.wait(ms)
        self.detector.span_ended()

    def step(self, data=1, forward=3, backward=5, optimizer=1, by=1):
        self.fetch(data)
        self.forward(forward)
        self.backward(backward)
        self.update(optimizer, by)

    def progress(self):
        steps, progress = self.builder.read("test")
        self.records += steps
        return progress

    def times_ms(self):
        return {phase: spent / MS for phase, spent in self.progress().time_ns.items()}
