"""Ranks on other nodes are watched through their ports, and by nobody without the key."""

import contextlib
import json
import os
import signal
import time

import msgspec
import psutil
import pytest
import zmq

from gpuwatch.cluster import peers, state_files
from gpuwatch.records.requests import Follow, SendJournal, SendStacks, encode_request
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.live.follower import Follower
from support.box import GPUWATCH, wait_for
from support.ranks import ON_LOOPBACK, PRELUDE, TORCHRUN, Nodes, free_port, succeed, totals

# With no namespaces, rank 1 is told that it is on another node, which loopback leads to.
TWO_NODES = """
    from gpuwatch.cluster import nodes
    def rank(number):
        if number:
            os.environ["GPUWATCH_DIR"] = os.environ.get("FAR_DIR", os.path.abspath("far"))
            nodes._this_node = lambda: "far"
            nodes._address_towards = lambda *hosts: "127.0.0.1"
        gpuwatch.watch()
        dist.init_process_group("gloo", rank=number, world_size=2)
        train(5)
        with open(f"pid-{number}", "w") as file: file.write(str(os.getpid()))
        until("go")
        train(45)
        until("end")
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
"""


def start_two_nodes(box, **variables):
    variables |= ON_LOOPBACK | {"MASTER_PORT": free_port()}
    job = box.start_python(TWO_NODES, prelude=PRELUDE, **variables)
    # In a shared folder, each rank is a run of its own until they have met.
    wait_for(lambda: [entry.steps for entry in Catalog(box.runs).entries()] == [5], "5 steps")
    return job, Catalog(box.runs).find(None)


def far_rank(box):
    pid = wait_for(lambda: (box.folder / "pid-1").exists() and (box.folder / "pid-1").read_text())
    return psutil.Process(int(pid))


def directory_of(box, folder):
    return state_files.read(peers.note_name(box.runs, folder.name), peers.Directory)


def follow_until(follower, condition):
    wait_for(lambda: follower.poll() or condition(follower.run))


def finish(box, job):
    for name in ("go", "end"):
        (box.folder / name).touch()
    return succeed(job)


def test_a_far_rank_is_followed_answers_and_is_copied_whole(box):
    job, folder = start_two_nodes(box)
    with contextlib.closing(Follower(folder)) as follower:
        follow_until(follower, lambda run: run.samples() == 80 and run.process(1).job.items)
        answers = box.json("stacks")["ranks"]
        assert [(each["rank"], each["error"]) for each in answers] == [(0, None), (1, None)]
        finish(box, job)
        follow_until(follower, lambda run: run.state == "finished")
    report = box.report()
    assert totals(report) == (50, 800, [0, 1]) and report["notes"] == []
    original = box.folder / "far" / folder.name / "rank-1.journal"
    assert (folder / "rank-1.copy").read_bytes() == original.read_bytes()


def test_a_peer_without_the_key_gets_nothing_and_no_run_folder_holds_it(box):
    job, folder = start_two_nodes(box)
    directory = wait_for(lambda: directory_of(box, folder))
    (peer,) = directory.peers
    ours = (directory.public_key.encode(), directory.secret_key.encode())
    with zmq.Context() as context, contextlib.ExitStack() as stack:

        def connect(keys):
            client = stack.enter_context(context.socket(zmq.DEALER))
            client.linger = 0
            if keys:
                client.curve_serverkey = peer.public_key.encode()
                client.curve_publickey, client.curve_secretkey = keys
            ends = stack.enter_context(client.get_monitor_socket(zmq.EVENT_DISCONNECTED))
            client.connect(peers.endpoint(peer.address, peer.port))
            for request in (Follow(0), SendJournal(0), SendStacks()):
                with contextlib.suppress(zmq.Again):
                    client.send(encode_request(request), zmq.NOBLOCK)
            return client, ends

        strangers = [connect(None), connect(zmq.curve_keypair())]
        assert all(ends.poll(60_000) for _, ends in strangers)
        assert connect(ours)[0].poll(60_000)
        assert not any(client.poll(0) for client, _ in strangers)
    finish(box, job)
    files = [path for path in box.folder.rglob("*") if path.is_file()]
    assert not any(ours[1] in path.read_bytes() for path in files)


@pytest.mark.system
def test_a_far_rank_that_stops_is_stale_and_one_that_dies_is_named(box):
    _, folder = start_two_nodes(box)
    with contextlib.closing(Follower(folder)) as follower:
        follow_until(follower, lambda run: run.samples() == 80)
        far_rank(box).suspend()
        follow_until(follower, lambda run: [process.rank for process in run.stale] == [1])
        assert follower.run.state == "running"
        far_rank(box).kill()
        follow_until(follower, lambda run: run.state == "killed" and run.process(1).is_over)
        assert follower.run.error.startswith("Rank 1: it has ended, and only its own node")


@pytest.mark.system
def test_a_copy_that_stops_early_is_said_to_and_fails_no_run(box):
    job, _ = start_two_nodes(box)
    wait_for(lambda: box.report()["samples"] == 80)
    finish(box, job)
    report = box.report()
    assert (report["run"]["state"], report["run"]["error"]) == ("finished", None)
    assert [rank["stale"] for rank in report["ranks"]] == [False, True]
    wait_for(lambda: Catalog(box.runs).entries()[0].state == "finished", timeout_s=30)
    assert "seen only up to step 5, so totals may be too low" in report["notes"][0]


@pytest.mark.system
@pytest.mark.parametrize(
    "variables",
    [{"GPUWATCH_JOURNAL_MIB": "0.002"}, {"FAR_DIR": "/proc/none"}],
    ids=["thinned", "none"],
)
def test_every_step_of_a_far_rank_comes_whatever_its_journal_keeps(box, variables):
    job, folder = start_two_nodes(box, **variables)
    with contextlib.closing(Follower(folder)) as follower:
        follow_until(follower, lambda run: run.samples() == 80)
        (box.folder / "go").touch()
        follow_until(follower, lambda run: run.samples() == 800)
        assert len(follower.run.process(1).steps.stretches.items) >= 45
    finish(box, job)


@pytest.mark.system
def test_the_port_can_be_turned_off(box):
    job, folder = start_two_nodes(box, GPUWATCH_TCP="0")
    wait_for(lambda: (box.folder / "far" / folder.name / "rank-1.journal").exists())
    (box.folder / "go").touch()
    box.wait_for_steps(50)
    listening = [c for c in far_rank(box).net_connections() if c.status == "LISTEN"]
    assert len(listening) == 1 and directory_of(box, folder) is None  # gloo's own
    assert box.report()["notes"] == ["Only 1 of 2 ranks are seen here"]
    finish(box, job)


@pytest.mark.system
def test_a_shared_folder_needs_no_copy_and_no_key(box):
    job, folder = start_two_nodes(box, FAR_DIR=str(box.runs), GPUWATCH_TCP="0")
    (box.folder / "mounted").symlink_to(box.runs)  # by this path there is no socket either
    with contextlib.closing(Follower(box.folder / "mounted" / folder.name)) as follower:
        follow_until(follower, lambda run: run.samples() == 80)
        assert follower.reachable == []
        finish(box, job)
        follow_until(follower, lambda run: run.state == "finished")
        assert follower.run.samples() == 800


def test_an_address_from_the_store_is_only_ever_an_address():
    key = zmq.curve_keypair()[0].decode()
    for address in ("example.org", "127.0.0.1;x", "../x", ""):
        with pytest.raises(msgspec.ValidationError):
            msgspec.json.decode(json.dumps([1, address, 4000, key]), type=peers.Peer)


@pytest.fixture
def nodes():
    with contextlib.closing(Nodes()) as made:
        yield made


@pytest.mark.system
@pytest.mark.timeout(240)
@pytest.mark.parametrize(("rendezvous", "cut_s"), [("static", 20), ("c10d", 0)])
def test_two_nodes_of_two_ranks_are_watched_live_through_a_cut_link(box, nodes, rendezvous, cut_s):
    script = """
        gpuwatch.watch()
        dist.init_process_group("gloo")
        stop = torch.zeros(1)
        def each(step):
            time.sleep(0.02)
            dist.all_reduce(stop.fill_(os.path.exists("end")))
            if stop: sys.exit()
        train(100_000, each)
    """
    path = box.write(script, prelude=PRELUDE)
    folders = [box.folder / f"node-{node}" for node in (0, 1)]
    jobs = []
    for node in (0, 1):
        options = [f"--node-rank={node}", "--master-addr=10.77.0.1"]
        if rendezvous == "c10d":
            options = ["--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400", "--rdzv-id=7"]
            options += [f"--local-addr=10.77.0.{node + 1}", f"--rdzv-conf=is_host={1 - node}"]
        command = [*nodes.on(node), *TORCHRUN, "--nnodes=2", "--nproc-per-node=2", *options, path]
        jobs.append(box.start(*command, GPUWATCH_DIR=str(folders[node]), GLOO_SOCKET_IFNAME="job"))
    on_node_0 = {"GPUWATCH_DIR": str(folders[0])}

    def report():
        result = box.run(*nodes.on(0), *GPUWATCH, "report", "--json", **on_node_0)
        return json.loads(result.stdout or '{"ranks": []}')

    def stale():
        return [rank["stale"] for rank in report()["ranks"] if rank["steps"]]

    try:
        wait_for(lambda: stale() == [False] * 4, "four ranks")
        run_id = report()["run"]["id"]
        viewer = box.start(*nodes.on(0), *GPUWATCH, "--plain", run_id, **on_node_0)
        viewer.stdout.readline()
        if cut_s:
            nodes.ip(1, "link set side down")
            mended = time.monotonic() + cut_s
            wait_for(lambda: stale() == [False, False, True, True], "a stale node")
            assert "stale, last heard" in report()["notes"][0]
            time.sleep(max(0, mended - time.monotonic()))
            nodes.ip(1, "link set side up")
            # The viewer that sat through the cut must find its way back by itself.
            copies = list((folders[0] / run_id).glob("*.copy"))
            sizes = {copy: copy.stat().st_size for copy in copies}
            wait_for(lambda: all(copy.stat().st_size > size for copy, size in sizes.items()))
    except BaseException:
        for job in jobs:  # its workers are in sessions of their own
            os.kill(job.pid, signal.SIGTERM)
        raise
    (box.folder / "end").touch()
    succeed(*jobs, viewer)
    final = report()
    assert totals(final) == (final["steps"], 32 * final["steps"], [0, 1, 2, 3])
    assert (final["run"]["state"], final["notes"]) == ("finished", [])
    for rank in (2, 3):
        original = folders[1] / run_id / f"rank-{rank}.journal"
        assert (folders[0] / run_id / f"rank-{rank}.copy").read_bytes() == original.read_bytes()
    assert [len(list(folder.iterdir())) for folder in folders] == [1, 1]
