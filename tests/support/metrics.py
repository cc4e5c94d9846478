"""Compares what gpuwatch recorded with what a logger itself stored."""

import json
import math

import pytest


def exported(box):
    """Each logged metric's points, as the logger's step and the value. NaN is None."""
    rows = box.gpuwatch("export", "--table", "samples", "--format", "jsonl").stdout.splitlines()
    found = {}
    for row in map(json.loads, rows):
        if row["source"] == "log":
            found.setdefault(row["name"], []).append((row["logged_step"], row["value"]))
    return found


def assert_equals_stored(box, stored):
    """`stored` has each metric's steps and values. The export and the report must have no other."""
    found, scalars = exported(box), box.report()["scalars"]
    assert found.keys() == stored.keys(), found.keys() ^ stored.keys()
    for name, points in stored.items():
        values = [value if math.isfinite(value) else None for _, value in points]
        assert [value for _, value in found[name]] == list(map(_about, values)), name
        assert [s for s, _ in found[name]] == [s for s, _ in points], name
        finite = [value for value in values if value is not None]
        expected = {"last": values[-1], "min": min(finite), "max": max(finite)}
        assert scalars[name] == {key: _about(value) for key, value in expected.items()}, name


def _about(value):
    return value and pytest.approx(value, rel=1e-6)


def in_tensorboard(folder):
    """Each scalar's steps and values in one folder, as TensorBoard's own reader gives them."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    tags = [tag for tag in events.Tags()["tensors"] if _is_scalar(events, tag)]
    return {
        tag: [(each.step, make_ndarray(each.tensor_proto).item()) for each in events.Tensors(tag)]
        for tag in tags
    }


def _is_scalar(events, tag):
    return events.SummaryMetadata(tag).plugin_data.plugin_name == "scalars"


def in_mlflow(client, run_id):
    def points(key):
        history = sorted(
            client.get_metric_history(run_id, key), key=lambda m: (m.timestamp, m.step)
        )
        return [(metric.step, metric.value) for metric in history]

    return {key: points(key) for key in client.get_run(run_id).data.metrics}


def parted(stored):
    """Returns the script's own metrics, and ours."""
    ours = {name: points for name, points in stored.items() if name.startswith("gpuwatch/")}
    return {name: points for name, points in stored.items() if name not in ours}, ours
