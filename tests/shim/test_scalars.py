"""Each metric is recorded once, at its own steps, with no wait for a device or a peer."""

import json
import math

import pytest

from gpuwatch.timeline.device_values import DeviceValues
from gpuwatch.timeline.scalars import MAX_NAMES, MetricPoints, Source
from gpuwatch_tui.model.metrics import MetricHistory
from gpuwatch_tui.sources.live.follower import load
from support.loops import Loop


def recorded(box):
    return load(next(box.runs.iterdir())).metrics()


def test_a_distributed_tensor_costs_no_collective_and_no_part_passes_for_the_whole(box):
    box.train("""
        from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        mesh = init_device_mesh("cpu", (2,))
        part, whole = (DTensor.from_local(torch.tensor(2), mesh, [kind]) for kind in (Partial(), Replicate()))
        with torch.profiler.profile() as seen:
            gpuwatch.log(part=part, whole=whole); gpuwatch.step(samples=part)
        assert [event.name for event in seen.events() if "c10d" in event.name] == []
    """)
    assert {name: metric.last for name, metric in recorded(box).items()} == {"whole": 2}
    assert "log(part=...) is ignored" in box.stderr and "step(samples=...) is ignored" in box.stderr


class ElsewhereOnAGpu:
    """As CuPy's arrays and TensorFlow's tensors say it."""

    def __dlpack_device__(self):
        return 2, 0

    def __float__(self):
        pytest.fail("it waited for the device")


class PendingVector:
    size = 3

    def is_ready(self):
        return False


@pytest.mark.parametrize("value", [ElsewhereOnAGpu(), PendingVector()])
def test_another_librarys_array_is_refused_at_once(value):
    with pytest.raises(TypeError):
        DeviceValues().read("loss", value, pytest.fail)


def test_a_point_has_the_step_that_computed_it_wherever_in_the_loop_it_is_logged(box):
    report = box.train("""
        optimizer = sgd()
        for step, (x, y) in enumerate(DataLoader(rows(600), batch_size=2), 1):
            optimizer.param_groups[0]["lr"] = 0.01 if step < 200 else 1 / step
            optimizer.zero_grad(); loss = loss_on(x, y); gpuwatch.log(in_forward=step)
            loss.backward(); gpuwatch.log(before_update=step)
            optimizer.step()
            gpuwatch.log(after=step, loss=torch.tensor(float("nan") if step == 150 else step))
        with torch.no_grad():
            for x, y in DataLoader(rows(8), batch_size=2): loss_on(x, y)
        gpuwatch.log(validation=300)
    """)
    metrics = recorded(box)
    for name in ("in_forward", "before_update", "after", "validation"):
        assert metrics[name].steps == metrics[name].values, name
    assert len(metrics["after"].values) == 300 and metrics["loss"].first_non_finite_step == 150
    assert report["scalars"]["loss"] == {"last": 300, "min": 1, "max": 300}
    assert report["scalars"]["lr"] == {"last": 1 / 300, "min": 1 / 300, "max": 0.01}
    rates = zip(metrics["lr"].steps, metrics["lr"].values, strict=True)
    assert all(rate == (0.01 if step < 200 else 1 / step) for step, rate in rates)
    exported = box.gpuwatch("export", "--table", "samples", "--format", "jsonl").stdout
    losses = [row for row in map(json.loads, exported.splitlines()) if row["name"] == "loss"]
    assert [row["step"] for row in losses] == list(range(1, 301))
    assert [row["step"] for row in losses if row["value"] != row["step"]] == [150]


def test_two_optimizers_give_one_rate_and_leave_the_step_as_it_is(box):
    report = box.train("""
        other = nn.Linear(4, 1)
        first, second = sgd(), torch.optim.SGD(other.parameters(), lr=0.5)
        for step, (x, y) in enumerate(DataLoader(rows(40), batch_size=2), 1):
            train_on(x, y, first)
            other(x).sum().backward(); second.step()
            gpuwatch.log(step=step)
    """)
    assert report["scalars"]["lr"] == {"last": 0.01, "min": 0.01, "max": 0.01}
    assert recorded(box)["step"].steps == recorded(box)["step"].values


class Job:
    """The job's end and the viewer's, with no journal between."""

    def __init__(self):
        self.points, self.seen, self.sent, self.ticks = (
            MetricPoints(Loop().detector),
            MetricHistory(),
            0,
            0,
        )

    def tick(self, is_last=False):
        self.ticks += 1
        for record in self.points.take(self.ticks * 500_000_000, 0, is_last):
            self.seen.add(record)
            self.sent += sum(len(points.values) for points in record.series)


def test_what_is_observed_is_thinned_to_its_extremes_and_gives_way_to_what_is_logged():
    job, odd = Job(), {1234: 9.0, 2345: -9.0, 3456: math.inf, 3457: math.nan}
    for step in range(1, 5001):
        job.points.observe("loss", odd.get(step, math.sin(step)), step)
        if step % 1000 == 0:
            job.tick()
    loss = job.seen["loss"]
    kept = dict(zip(loss.steps, loss.values, strict=True))
    assert job.sent < 200 and (kept[1234], kept[2345], kept[3456]) == (9, -9, math.inf)
    assert (loss.last, loss.first_non_finite_step) == (math.sin(5000), 3456)
    job.points.put("loss", 0.5, Source("a logger"))
    job.points.observe("loss", 7.0, 5001)
    job.tick()
    assert list(job.seen["loss"].values) == [0.5] and job.seen["loss"].max == 0.5


def test_a_metric_that_goes_to_two_loggers_is_taken_from_one():
    job = Job()
    for value in range(5):
        job.points.put("loss", float(value), Source("first"))
        job.points.put("loss", value + 0.5, Source("second"))
    for value in (5.0, 6.0):  # The first has stopped.
        job.points.put("loss", value, Source("second"))
    job.tick()
    assert list(job.seen["loss"].values) == list(range(7))


def test_a_flood_of_points_or_names_is_bounded_and_keeps_its_extremes():
    job, source = Job(), Source("a logger")
    for number in range(100_000):  # No publisher takes them.
        job.points.put("flood", 1e9 if number == 70_000 else float(number), source)
    for number in range(MAX_NAMES - 1):
        job.points.put(str(number), 1.0, source)
    with pytest.raises(ValueError, match="2,048 names"):
        job.points.put("one more", 1.0, source)
    job.tick()
    flood = job.seen["flood"]
    assert job.sent < 3000 and (flood.last, flood.min, flood.max) == (99_999, 0, 1e9)


def test_past_their_allowance_most_metrics_are_sent_less_often_and_none_is_lost(monkeypatch):
    monkeypatch.setattr("gpuwatch.timeline.scalars._FIRST_ALLOWANCE_BYTES", 50_000)
    job, source = Job(), Source("a logger")
    for tick in range(40):
        for name in range(200):
            for value in (tick, -tick, tick / 2):
                job.points.put(str(name), float(value), source)
        job.tick(is_last=tick == 39)
        assert job.seen["0"].last == tick / 2
    assert job.sent * 16 < 50_000 + 21 * 8192
    assert {(each.last, each.min, each.max) for each in job.seen.values()} == {(19.5, -39, 39)}
