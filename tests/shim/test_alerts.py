"""The job's own hang alert, where a framework says what it is doing."""

from gpuwatch.probes.wandb_hangs import HangWatch
from gpuwatch.records.goals import GRAPH
from support.recordings import Recording


def alert_after(recording, seconds):
    recording.wait(1000 * seconds)
    recording.beat()
    watch = HangWatch()
    for frame in recording.frames:
        for record in frame.records:
            watch.add(record)
    return watch.new_alert()


def test_a_notebook_that_is_left_idle_is_never_stuck():
    recording = Recording().train(2)
    recording.detector.rest()
    assert alert_after(recording, 7200) is None


def test_a_step_that_is_one_graph_gets_no_more_patience_than_another():
    recording = Recording().train(2)
    recording.detector.span_began(GRAPH)
    assert "stuck for 6 s" in alert_after(recording, 6)[1]
