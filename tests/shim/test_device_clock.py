import pytest

from gpuwatch.timeline.device_clock import DeviceClock
from support.devices import SimulatedDevice
from support.forks import LOAD_THE_STAND_IN, WATCH_NOW
from support.loops import MS, Loop


class DeviceLoop(Loop):
    """Launching takes the host 10 µs; the work itself runs on the device."""

    def __init__(self, pool_size=2048):
        super().__init__()
        self.failures = []
        self.device = SimulatedDevice(lambda: self.now_ns)
        self.detector.phases.clock = DeviceClock(
            self.detector.ledger, self.device, lambda: self.now_ns, self.failures.append, pool_size
        )
        self.compute = self.launch

    def launch(self, ms):
        self.device.launch(int(ms * MS))
        self.wait(0.01)

    def drained_ms(self):
        self.now_ns += self.device.backlog_ns()
        self.detector.finish()
        times = self.times_ms()
        assert sum(times.values()) == pytest.approx(self.now_ns / MS)
        return times


def test_a_fetch_hidden_by_queued_work_is_no_stall():
    loop = DeviceLoop()
    for _ in range(100):
        loop.step(data=15, forward=10, backward=18, optimizer=2)
    times = loop.drained_ms()
    assert times.pop("data") == 15  # the first, before anything was queued
    assert times == {"forward": 1000, "backward": 1800, "optimizer": 200}


def test_a_fetch_after_a_sync_reads_its_true_length():
    loop = DeviceLoop()
    for _ in range(100):
        loop.step(data=15, forward=10, backward=18, optimizer=2)
        loop.now_ns += loop.device.backlog_ns()
    assert loop.drained_ms() == {"data": 1500, "forward": 1000, "backward": 1800, "optimizer": 200}


def test_a_partly_hidden_fetch_reads_the_time_that_the_device_sat_idle():
    loop = DeviceLoop()
    for _ in range(100):
        loop.step(data=50, forward=10, backward=18, optimizer=2)
    assert loop.drained_ms()["data"] == pytest.approx(50 + 99 * 20, rel=0.01)


def test_steps_take_the_time_of_the_device_and_are_counted_at_once():
    loop = DeviceLoop()
    for _ in range(20):
        loop.step(data=0, forward=10, backward=18, optimizer=2)
    assert loop.progress().steps == 20
    loop.drained_ms()
    rows = [row for r in loop.records for row in zip(r.counts, *r.time_ns.values(), strict=True)]
    assert [sum(row[1:]) for row in rows if row[0]] == [30 * MS] * 20


def test_work_queued_before_the_first_event_does_not_mislead():
    loop = DeviceLoop()
    loop.device.launch(30 * MS)
    for _ in range(50):
        loop.backward(0)
        loop.update(0)
        loop.fetch(15)
        loop.forward(30)
    assert loop.drained_ms().get("data", 0) == 0


def test_events_are_reused():
    loop = DeviceLoop()
    for _ in range(500):
        loop.step(data=15)
    assert loop.device.events_made < 20


def test_with_the_pool_empty_time_is_other_and_no_step_is_lost():
    loop = DeviceLoop(pool_size=30)
    for _ in range(100):
        loop.step(data=0)
    times = loop.drained_ms()
    loop.detector.phases.clock.finish()
    loop.progress()
    assert loop.device.events_made == 30
    assert times["other"] > 800
    assert "data" not in times
    assert sum(sum(record.counts) for record in loop.records) == 100


def test_short_steps_with_no_queue_use_few_events():
    loop = DeviceLoop()
    for _ in range(1000):
        loop.step(data=1, forward=0.005, backward=0.005, optimizer=0.005)
    assert loop.device.records < 1000
    assert loop.drained_ms()["data"] == pytest.approx(1000, rel=0.01)


def test_nothing_touches_the_device_during_a_graph_capture():
    loop = DeviceLoop()
    loop.step()
    loop.device.capturing, recorded = True, loop.device.records
    loop.step()
    assert loop.device.records == recorded
    assert loop.progress().steps == 2


def test_a_device_error_falls_back_on_the_host_clock():
    loop = DeviceLoop()
    loop.step()

    def fail(event):
        raise RuntimeError("CUDA error: an illegal memory access")

    loop.device.completed = fail
    loop.step()
    loop.step()
    assert [str(error) for error in loop.failures] == ["CUDA error: an illegal memory access"]
    assert loop.progress().steps == 3
    assert sum(sum(record.counts) for record in loop.records) == 3


def test_a_fetch_under_a_side_stream_is_timed_where_the_model_runs(box):
    report = box.train("""
        from types import SimpleNamespace
        from support.devices import imitate_cuda
        device, on_device = imitate_cuda(torch)
        default, side = SimpleNamespace(cuda_stream=0), SimpleNamespace(cuda_stream=7)
        torch.cuda.current_stream = lambda index: current
        used = []
        torch.cuda.Event.record = lambda event, stream: (used.append(stream), device.record(event))
        optimizer, batches = sgd(), iter(DataLoader(rows(3)))
        for _ in range(3):
            current = side; x, y = next(batches); current = default
            on_device(loss_on(x, y)).backward(); optimizer.step()
        assert used and side not in used
    """)
    assert report["notes"] == []


def test_through_torch_a_simulated_gpu_is_timed_matched_by_uuid_and_never_waited_for(box, driver):
    driver(GPUS=3)
    box.variables["GPUWATCH"] = "0"
    script = f"""
        {LOAD_THE_STAND_IN}; {WATCH_NOW}
        from support.devices import imitate_cuda
        device, on_device = imitate_cuda(torch)
        class Slow(Dataset):
            def __len__(self): return 30
            def __getitem__(self, index):
                time.sleep(0.02)
                return torch.randn(4), torch.randn(1)
        optimizer = sgd()
        for x, y in DataLoader(Slow()):
            on_device(loss_on(x, y)).backward()
            device.launch(150_000_000)
            optimizer.step()
        time.sleep(device.backlog_ns() / 1e9)
    """
    report = box.train(script)
    assert report["time_s"]["data"] < 0.3  # of the 0.6 s that the host spent fetching
    assert [gpu["index"] for gpu in report["gpus"]] == [1]
    assert report["ranks"][0]["gpu_allocated_peak_bytes"] == 5 << 30
    assert report["notes"] == []
