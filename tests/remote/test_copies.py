"""However often the link drops, the viewer's copy of a run ends up as the host reads it."""

import contextlib
import os

import pytest

from gpuwatch_tui.diagnosis.verdict import judge_whole
from gpuwatch_tui.outputs import objects
from gpuwatch_tui.remote import messages
from gpuwatch_tui.remote.copies import Forwarder, Mirror
from gpuwatch_tui.sources.follower import load
from support.box import wait_for
from support.ranks import ON_LOOPBACK, ONE_NODE, PRELUDE, TORCHRUN, succeed
from support.recordings import Recording


def mirror_of(folder):
    return Mirror(messages.Subscribe(0, os.fsencode(folder), True, {}), folder, lambda _: None)


def connect(mirror, most=None):
    """One connection, which carries at most so many messages. Returns those that it carried."""
    sent = []
    with contextlib.closing(Forwarder(mirror.subscribe(), sent.append)) as forwarder:
        forwarder.poll()
        forwarder.report(0)
    carried = messages.parser_on_viewer().feed(b"".join(map(messages.encode, sent[:most])))
    for message in carried:
        mirror.take(message)
    return carried


def report(run):
    return objects.report(run, judge_whole(run))


def test_a_history_comes_once_through_a_link_that_keeps_dropping_and_is_shown_only_whole(box):
    recording = Recording().train(20, data=30).finish()
    mirror, carried = mirror_of(recording.save(box.runs)), []
    while not mirror.is_whole:
        assert not mirror.run.ranks
        carried += connect(mirror, most=7)
    frames = [message.frame for message in carried if isinstance(message, messages.Recorded)]
    assert len(frames) - len(set(frames)) <= 1  # the first may come again, until there is a step
    assert report(mirror.run) == report(recording.run)


def test_a_viewer_of_a_parent_goes_on_to_the_run_that_it_spawns(box):
    script = """
        import gpuwatch, multiprocessing, sys
        def fit():
            for _ in range(3): gpuwatch.step()
        if __name__ == "__main__":
            gpuwatch.watch()
            sys.stdin.readline()
            multiprocessing.get_context("spawn").Process(target=fit).start()
    """
    job = box.start_python(script)
    (parent,) = box.wait_for_steps(0)
    mirror = mirror_of(box.runs / parent["id"])
    with contextlib.closing(Forwarder(mirror.subscribe(), mirror.take)) as forwarder:
        forwarder.poll()
        forwarder.report(0)
        assert mirror.run.id == parent["id"]
        print(file=job.stdin, flush=True)
        job.wait()
        wait_for(lambda: forwarder.poll() or forwarder.report(0) or mirror.run.steps() == 3)
    assert mirror.run.id == box.report()["run"]["id"] != parent["id"]


@pytest.mark.system
def test_a_restart_while_the_link_is_down_arrives_with_its_cause(box):
    script = """
        gpuwatch.watch()
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store = dist.PrefixStore(attempt, dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])))
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
        train(5)
        if attempt == "0":
            until("fail" if dist.get_rank() else "never")
            os.kill(os.getpid(), 9)
    """
    launcher = (*TORCHRUN, *ONE_NODE, "--nproc-per-node=2", "--max-restarts=1")
    job = box.start(*launcher, box.write(script, prelude=PRELUDE), **ON_LOOPBACK)
    folder = box.runs / box.wait_for_steps(5)[0]["id"]
    mirror = mirror_of(folder)
    wait_for(lambda: connect(mirror) and mirror.run.samples() == 80)
    (box.folder / "fail").touch()
    succeed(job)
    connect(mirror, most=2)
    while not mirror.is_whole:
        connect(mirror, most=3)
    assert (mirror.run.state, mirror.run.steps(), mirror.run.samples()) == ("finished", 10, 160)
    assert "SIGKILL" in mirror.run.restarts[0].error
    assert report(mirror.run) == report(load(folder))
