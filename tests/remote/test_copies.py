"""However often the link drops, the viewer's copy of a run ends up as the host reads it."""

import contextlib
import os
import time

import pytest

from gpuwatch.records import frames, structs
from gpuwatch_tui.diagnosis.verdict import judge_whole
from gpuwatch_tui.outputs import objects
from gpuwatch_tui.sources.journal.sampling import Depth
from gpuwatch_tui.sources.live.follower import load
from gpuwatch_tui.sources.live.watcher import Watcher
from gpuwatch_tui.sources.ssh import messages
from gpuwatch_tui.sources.ssh.fleet import Fleet
from gpuwatch_tui.sources.ssh.forwarder import Forwarder
from gpuwatch_tui.sources.ssh.mirror import Mirror
from support import hosts
from support.box import GPUWATCH, wait_for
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


def test_a_journals_repeated_headings_do_not_use_up_each_short_connection(box):
    recording = Recording().train(3).finish()
    recording.frames[1:1] = 5 * [frames.Frame(0, 0, recording.frames[0].records[:1])]
    mirror = mirror_of(recording.save(box.runs))
    for _ in recording.frames:
        connect(mirror, most=3)
    assert mirror.is_whole and report(mirror.run) == report(recording.run)


SHALLOW = Depth(16 << 10, 16 << 10, 4 << 10, searches_lead=True)


@pytest.fixture(scope="module")
def long_run():
    """Of over 1 MiB, which is when the view starts with an outline."""
    recording = Recording()
    padding = {f"{number:064}": 1.0 for number in range(32)}
    for _ in range(500):
        recording.train(1, data=100, forward=150).add(structs.Scalars(recording.now_ns, 1, padding))
    return recording.finish()


@pytest.mark.parametrize(("missed", "is_resumed"), [(3, True), (700, False)])
def test_a_long_run_is_sampled_as_on_the_host_and_an_outage_leaves_no_hole(
    box, monkeypatch, long_run, missed, is_resumed
):
    monkeypatch.setattr("gpuwatch_tui.sources.ssh.forwarder.DETAIL", SHALLOW)
    folder = long_run.save(box.runs)
    journal, mirror = folder / "rank-0.journal", mirror_of(folder)
    whole = journal.read_bytes()
    journal.write_bytes(b"".join(map(frames.encode, long_run.frames[:-missed])))
    assert len(connect(mirror)) < len(long_run.frames) / 10
    journal.write_bytes(whole)
    assert (messages.Afresh(0) not in connect(mirror)) == is_resumed
    found, exact = report(mirror.run), report(long_run.run)
    assert found["sampled"] and mirror.run.lead.steps.whole.steps == exact["steps"]
    for key in ("run", "steps", "samples", "time_s", "samples_per_s"):
        assert found[key] == exact[key]
    assert is_resumed or found == report(load(folder, SHALLOW))


def test_the_view_has_a_long_runs_present_first_and_its_history_behind(box, monkeypatch, long_run):
    hosts.use_standin(box)
    long_run.save(box.folder / "a/runs")
    monkeypatch.setenv("PATH", box.variables["PATH"])
    seen = []
    with contextlib.closing(Fleet(["a"], "gpuwatch")) as fleet:
        fleet.connect()
        watcher = Watcher(fleet)

        def look():
            if run := watcher.run:
                seen.append((run, run.steps(), run.is_sampled, run.loaded == 1))

        watcher.on_change = look
        watcher.start()
        wait_for(lambda: seen and seen[-1][-1], "the history")
        watcher.stop()
    run, steps = watcher.run, long_run.run.steps()
    assert (seen[0], seen[-1]) == ((run, steps, True, False), (run, steps, False, True))
    assert report(run) == report(long_run.run)


def test_a_history_on_a_slow_link_does_not_hold_up_the_present_of_another(box, long_run):
    folders = Recording(run_id="ab12").train(1).save(box.runs), long_run.save(box.runs)
    host = box.start(*GPUWATCH, "_stream")
    assert host.stdout.buffer.readline() == messages.GREETING
    parser = messages.parser_on_viewer()
    said = (m for data in iter(host.stdout.buffer.read1, b"") for m in parser.feed(data))
    for number, awaited in enumerate((messages.Polled, messages.Recorded)):
        wanted = messages.Subscribe(number, os.fsencode(folders[number]), True, {})
        os.write(host.stdin.fileno(), messages.encode(wanted))
        next(m for m in said if isinstance(m, awaited) and m.number == number)
    time.sleep(0.6)  # the link takes nothing, for longer than the host's period
    assert next(m for m in said if isinstance(m, messages.Polled)).number == 0
    host.kill()
    host.stdout.buffer.read()  # the box would take the rest for text


def test_a_history_goes_no_faster_than_it_is_received_and_requests_pass_it(box, long_run):
    host = box.start(*GPUWATCH, "_stream")
    folder = os.fsencode(long_run.save(box.runs))
    assert host.stdout.buffer.readline() == messages.GREETING
    parser, received = messages.parser_on_viewer(), []
    pieces = (received.append(len(data)) or data for data in iter(host.stdout.buffer.read1, b""))
    said = (message for data in pieces for message in parser.feed(data))

    def send(message):
        os.write(host.stdin.fileno(), messages.encode(message))

    send(messages.Ping(0))
    send(messages.Subscribe(0, folder, True, {}))
    next(m for m in said if isinstance(m, messages.Recorded))
    for _ in range(2):
        send(messages.Find(b"test"))
        assert next(m for m in said if isinstance(m, messages.Found | messages.Polled)).run
    assert sum(received) < 8 * messages.RECEIPT_BYTES
    while not isinstance(next(said), messages.Polled):
        send(messages.Ping(sum(received)))
    assert sum(received) > 1 << 20
    host.kill()
    host.stdout.buffer.read()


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
