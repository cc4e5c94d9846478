"""`log` and `step` never wait for a device or a peer, and show the value that they were given."""

import pytest

from gpuwatch.timeline.scalars import ScalarBoard
from gpuwatch_tui.sources.follower import load

ON_A_DEVICE = """
        from support.devices import imitate_cuda
        device, on_device = imitate_cuda(torch)
        def scalar(value): return on_device(torch.tensor(value))
        take = gpuwatch.probes.guard.session.scalars.take
"""


def recorded(box):
    return load(next(box.runs.iterdir())).lead.scalars.latest.values


def test_on_a_device_the_last_value_is_read_as_it_was_when_logged(box):
    box.train(f"""{ON_A_DEVICE}
        device.launch(10**12)
        for value in (1.0, 2.0): gpuwatch.log(loss=scalar(value))
        running = scalar(3.0); gpuwatch.log(loss=running); running.zero_()
        assert take() == {{}}
        device.completed = lambda event: True
        gpuwatch.log(once=scalar(9.0))
    """)
    assert recorded(box) == {"loss": 3, "once": 9}


def test_a_graph_capture_computes_no_value_and_another_thread_could_spoil_one(box):
    report = box.train(f"""{ON_A_DEVICE}
        device.capturing = True
        gpuwatch.log(uncomputed=scalar(1.0))
        device.capturing = False
        other = threading.Thread(target=lambda: gpuwatch.log(far=scalar(2.0), plain=3))
        other.start(); other.join()
        gpuwatch.log(loss=scalar(4.0))
    """)
    assert "only on the training thread" in box.stderr and report["notes"] == []
    board = load(next(box.runs.iterdir())).lead.scalars
    assert {name for sample in board.between(0, 1 << 62) for name in sample.values} == {
        "plain",
        "loss",
    }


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
    assert recorded(box) == {"whole": 2}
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
        ScalarBoard().put("loss", value)
