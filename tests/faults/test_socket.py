"""Viewers, garbage, floods and other users at a job's sockets, and a driver that fails under it."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path

import msgspec
import pytest
import zmq

from gpuwatch.publishing import server
from gpuwatch.records import paths
from gpuwatch.records.journal import JournalReader
from gpuwatch.records.requests import MAX_REQUEST_BYTES, Follow, SendStacks, encode_request
from gpuwatch.records.structs import GpuSample, Place, Progress
from gpuwatch.sampling.stacks.workers import WorkerReport
from gpuwatch_tui.sources.live.job_socket import JobSocket
from support.box import wait_for
from support.jobs import Job

NOBODY = 65534


def records(box, kind):
    frames = [f for path in box.runs.glob("*/*.journal") for f in JournalReader(path).new_frames()]
    return [record for frame in frames for record in frame.records if isinstance(record, kind)]


def started(box):
    job = Job(box, steps=2)
    wait_for(lambda: records(box, Progress))
    return job, wait_for(lambda: paths.find_sockets(box.runs))[0][2]


def ends_unharmed(box, job):
    job.take(3)
    job.finish()
    said = job.process.stderr.read()
    assert job.process.returncode == 0 and " is off" not in said, said
    assert records(box, Progress)[-1].steps == 5


def test_twenty_viewers_join_and_leave_until_there_have_been_more_than_the_limit(box):
    job, address = started(box)
    for _ in range(server.MAX_VIEWERS // 20 + 1):
        viewers = [JobSocket(address) for _ in range(20)]
        for viewer in viewers:
            viewer.ask(Follow(0))
        for viewer in viewers:
            assert viewer.receive(20)[0].first == 1
            viewer.close()
    ends_unharmed(box, job)


def test_garbage_from_a_worker(box):
    job, address = started(box)
    huge = [((Place("a", 1, "f"), None, ""), *[2**64 - 1] * 3)] * 2
    overflowing = msgspec.msgpack.encode(WorkerReport(1, 0, huge, 0, [], None))
    nested = b"\x98\x01\x00\x90\x00\x90\xc0\xc2" + b"\x91" * 60_000
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        for datagram in (b"", b"\xc1", overflowing, nested, bytes(100_000), *[b"x"] * 600):
            sender.sendto(datagram, str(paths.inbox_path(address)))
    ends_unharmed(box, job)


@pytest.fixture
def served(tmp_path_factory):
    """A server, a client of it, and a list with an item for each time that stacks were read."""
    address, reads = tmp_path_factory.mktemp("s") / "s", []
    job = server.Server(address, list, lambda: reads.append(1) or [], print)
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger = 0
        client.connect(f"ipc://{address}")
        yield job, client, reads
    job.close()


def test_a_flood_gets_one_reading_and_a_fixed_number_of_answers_in_a_tick(served):
    job, client, reads = served
    for _ in range(500):
        client.send(encode_request(SendStacks()))
    for tick in (1, 2):
        taken = 0
        while job.accepts_requests and job.socket.poll(20_000):
            job.answer_request()
            taken += 1
        assert (taken, len(reads)) == (server.MAX_REQUESTS_PER_TICK, tick)
        job.publish(tick, b"")


def test_an_oversized_message_ends_its_connection_unread(served):
    job, client, _ = served
    with client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        client.send(bytes(MAX_REQUEST_BYTES + 1))
        assert monitor.poll(20_000)
        client.disable_monitor()
    assert not job.socket.poll(0)


@pytest.mark.system
def test_a_gpu_that_is_lost_and_then_hangs_in_mid_run(box, driver):
    driver()
    job = Job(box, steps=2)
    for state, setting in (
        ("ok", {}),
        ("lost", {"FAIL": "*@0=GPU_IS_LOST"}),
        ("unresponsive", {"DELAY_MS": "hang"}),
    ):
        driver(PROCS=f"0:{job.process.pid}", **setting)
        wait_for(lambda state=state: state in [s.state for s in records(box, GpuSample)], state)
    ends_unharmed(box, job)
    assert "gpu_fault" in [finding["kind"] for finding in box.report()["findings"]]


@contextlib.contextmanager
def as_another_user():
    if os.geteuid():
        pytest.skip("only root can become another user")
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def test_another_user_can_neither_read_a_run_nor_reach_its_sockets(box):
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        box.runs = Path(shared)
        box.runs.chmod(0o777)
        box.variables["GPUWATCH_DIR"] = shared
        job, address = started(box)
        (journal,) = box.runs.glob("*/*.journal")
        with as_another_user():
            assert os.listdir(shared) == [journal.parent.name]
            with pytest.raises(PermissionError):
                journal.read_bytes()
            for kind, path in (
                (socket.SOCK_STREAM, address),
                (socket.SOCK_DGRAM, paths.inbox_path(address)),
            ):
                with socket.socket(socket.AF_UNIX, kind) as other, pytest.raises(PermissionError):
                    other.connect(str(path))
        ends_unharmed(box, job)


@pytest.mark.parametrize("planted", ["folder", "link"])
def test_a_socket_folder_that_another_user_planted_is_not_used(box, planted):
    folder, private = box.folder / "sockets", box.folder / "private"
    private.mkdir(0o700)
    if planted == "link":
        folder.symlink_to(private)
    elif os.geteuid():
        pytest.skip("only root can give a folder to another user")
    else:
        os.chown(private.rename(folder), NOBODY, NOBODY)
    result = box.python(f"""
        import gpuwatch, pathlib
        from gpuwatch.records import paths
        paths._SOCKET_FOLDER = {str(folder)!r}
        gpuwatch.watch(); gpuwatch.step(); print(list(pathlib.Path("sockets").iterdir()))
    """)
    assert result.stdout == "[]\n" and "is not a folder of yours" in result.stderr
    assert records(box, Progress)[-1].steps == 1


def test_another_thread_may_close_a_descriptor_while_zeromq_starts(box):
    """Then the numbers that ZeroMQ is given are not in the order in which they were taken."""
    result = box.python("""
        import os, zmq
        from gpuwatch.descriptors import Descriptor
        from gpuwatch.publishing.sockets import Sockets
        others, opening, opened = [Descriptor.open(os.devnull, os.O_RDONLY)], Descriptor.open, []
        def open_and_close_another(*arguments):
            opened.append(opening(*arguments))
            if len(opened) == 5: others[0].close()
            return opened[-1]
        Descriptor.open = open_and_close_another
        sockets = Sockets([zmq.ROUTER], lambda made: made[0].bind("ipc://socket"))
        viewer = zmq.Context().socket(zmq.DEALER); viewer.connect("ipc://socket"); viewer.send(b"hello")
        while not sockets.wait(sockets.sockets, [], 1): pass
        print(sockets.receive(sockets.sockets[0])[1]); sockets.close()
    """)
    assert (result.returncode, result.stdout) == (0, "b'hello'\n"), result.stderr
