"""A simulated accelerator: work is queued at once and runs later, while the host goes ahead."""

import time
import types


class SimulatedDevice:
    def __init__(self, now_ns):
        self._now_ns = now_ns
        self._busy_until_ns = 0
        self.events_made = 0
        self.records = 0
        self.capturing = False

    def launch(self, duration_ns):
        self._busy_until_ns = max(self._busy_until_ns, self._now_ns()) + duration_ns

    def backlog_ns(self):
        return max(0, self._busy_until_ns - self._now_ns())

    def usable(self):
        return not self.capturing

    def new_event(self):
        self.events_made += 1
        return types.SimpleNamespace(reached_ns=None)

    def record(self, event):
        assert not self.capturing
        self.records += 1
        event.reached_ns = max(self._busy_until_ns, self._now_ns())

    def completed(self, event):
        assert not self.capturing
        return event.reached_ns <= self._now_ns()

    def elapsed_ns(self, earlier, later):
        if not (self.completed(earlier) and self.completed(later)):
            raise RuntimeError("both events must be completed")
        return later.reached_ns - earlier.reached_ns


def imitate_cuda(torch, uuid="0100fa4e-0000-4000-8000-000000000001"):
    """Puts a simulated device behind `torch.cuda`. Returns it, and a function that makes a loss look
    as if it were on that device."""
    import torch._dynamo  # before torch 2.6 it checks the class of events, as it is imported

    device = SimulatedDevice(time.perf_counter_ns)

    class Event:
        def __init__(self, enable_timing=False):
            self.reached_ns = None

        def record(self, stream):
            assert stream in ("stream 1", "stream cuda:1")
            device.record(self)

        def query(self):
            return device.completed(self)

        def elapsed_time(self, later):
            return device.elapsed_ns(self, later) / 1e6

    class OnDevice(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        is_cuda = True
        device = torch.device("cuda", 1)

        def detach(self):
            return self

    def forbidden(*arguments):
        raise SystemExit("gpuwatch synchronised, or asked for the current device")

    sizes = {"all": {"current": 3 << 30, "peak": 5 << 30}}
    torch.cuda.Event = Event
    torch.cuda.is_initialized = lambda: True
    torch.cuda.is_current_stream_capturing = lambda: device.capturing
    torch.cuda.current_stream = lambda index: f"stream {index}"
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=uuid)
    torch.cuda.memory_stats_as_nested_dict = lambda index: dict.fromkeys(
        ("allocated_bytes", "reserved_bytes"), sizes
    )
    torch.cuda.synchronize = torch.cuda.current_device = forbidden
    return device, lambda loss: loss.as_subclass(OnDevice)
