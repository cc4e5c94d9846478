"""What is measured on a device, and what gpuwatch must never do to one."""

import json

import pytest

from gpuwatch_tui.sources.live.follower import load
from support.box import TORCH_PRELUDE

ON_A_GPU = (
    TORCH_PRELUDE
    + """\
import json
from support import standin_truth
from support.gpu_cases import captured
from support.gpu_work import Training, kernels, loader
from support.watched import session
"""
)


def run(box, script, notes=0):
    result = box.fork(script, prelude=ON_A_GPU)
    assert result.returncode == 0, result.stderr
    report = box.report()
    assert len(report["notes"]) == notes, report["notes"]
    return report, json.loads(result.stdout or "null")


def test_phases_agree_with_the_scripts_own_events(box, gpu, record_property):
    script = """
        training, marks = Training(ms=30), []
        def mark():
            marks.append(torch.cuda.Event(enable_timing=True)); marks[-1].record()
        for _ in loader(60, lambda: time.sleep(0.01)):
            mark(); loss = training.loss()
            mark(); loss.backward()
            mark(); training.optimizer.step()
        torch.cuda.synchronize()
        def total(first): return sum(a.elapsed_time(b) for a, b in zip(marks[first::3], marks[first + 1::3])) / 1000
        print(json.dumps({"forward": total(0), "backward": total(1)}))
    """
    report, own = run(box, script)
    record_property("by_own_events_s", own)
    record_property("time_s", report["time_s"])
    for phase, seconds in own.items():
        assert report["time_s"][phase] == pytest.approx(seconds, rel=0.1)
    assert report["time_s"]["data"] < 0.15  # of the 0.6 s that the host spent fetching


def test_the_gpu_is_matched_by_uuid_and_its_allocator_read(box, gpu):
    script = """
        training, held = Training(ms=30), torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
        for _ in loader(80): training.step().item()
        print(json.dumps([str(torch.cuda.get_device_properties(0).uuid), torch.cuda.max_memory_allocated()]))
    """
    report, (uuid, peak) = run(box, script)
    assert [each["uuid"] for each in report["gpus"]] == [f"GPU-{uuid}"]
    assert report["ranks"][0]["gpu_allocated_peak_bytes"] == pytest.approx(peak, rel=0.05)


def test_nothing_waits_for_the_device(box, gpu):
    """The device stays busy for a minute, so any wait for it would find the work done."""
    script = """
        training, large = Training(ms=0), torch.ones(4 << 20).pin_memory()
        training.step(); large.cuda(non_blocking=True); gpuwatch.log(loss=training.loss())
        torch.cuda.synchronize()
        kernels(60_000); done = torch.cuda.Event(); done.record()
        for _ in loader(10):
            large.cuda(non_blocking=True)
            with gpuwatch.phase("mine"): gpuwatch.log(loss=training.step())
        session().finish(None)
        print(json.dumps(done.query()), flush=True); os._exit(0)
    """
    report, was_done = run(box, script)
    assert (report["steps"], was_done) == (11, False)


def test_a_cpu_job_gets_no_cuda_context(box, gpu):
    script = """
        for x, y in DataLoader(rows(64)): loss_on(x, y).backward()
        print(json.dumps(torch.cuda.is_initialized()))
    """
    assert run(box, script)[1] is False


def test_a_job_on_the_second_gpu_gets_no_context_on_the_first(box, gpu):
    gpu(gpus=2)
    script = """
        model.to("cuda:1"); optimizer, large = sgd(), torch.ones(4 << 20)
        x, y = (each.to("cuda:1") for each in rows(8).tensors)
        for _ in loader(100, lambda: time.sleep(0.01)):
            large.to("cuda:1"); train_on(x, y, optimizer)
        print(json.dumps([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)]))
    """
    report, contexts = run(box, script)
    assert contexts == [False, True] and report["exposed_s"] > 0.5


def test_replays_are_steps_and_captures_are_not_and_none_is_spoiled(box, gpu):
    script = """
        training = Training(ms=3)
        for _ in range(3): training.step()
        for _ in range(5):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for _ in range(2): gpuwatch.log(uncomputed=training.step()); time.sleep(0.05)
            for _ in loader(4): graph.replay()
        passes = torch.cuda.CUDAGraph()
        with torch.cuda.graph(passes): training.loss().backward()
        for _ in loader(7): passes.replay(); training.optimizer.step()
        torch.cuda.synchronize()
    """
    report, _ = run(box, script, notes=2)  # of the graph, and of steps that share a replay
    assert report["steps"] == 3 + 5 * 4 * 2 + 7
    assert "uncomputed" not in report["scalars"]


def test_replays_that_end_steps_by_hand_are_counted_once(box, gpu):
    script = """
        graph, _ = captured(Training(ms=3))
        for _ in range(10):
            graph.replay(); gpuwatch.step(samples=8)
    """
    report, _ = run(box, script, notes=1)
    assert (report["steps"], report["samples"]) == (10, 80)


def test_each_logged_value_is_read_as_it_was_and_never_from_another_thread(box, gpu):
    script = """
        values = [torch.tensor(float(value), device="cuda") for value in range(5)]
        gpuwatch.log(loss=values[0]); torch.cuda.synchronize()
        kernels(300)
        for value in values[1:4]: gpuwatch.log(loss=value)
        values[3].copy_(values[0])
        other = threading.Thread(target=lambda: gpuwatch.log(far=values[4], plain=5))
        other.start(); other.join()
        for _ in range(2):
            torch.cuda.synchronize(); gpuwatch.log(once=values[4])
        torch.cuda.synchronize()
    """
    run(box, script)
    metrics = load(next(box.runs.iterdir())).metrics()
    logged = {name: list(metric.values) for name, metric in metrics.items()}
    assert logged == {"loss": [0, 1, 2, 3], "once": [4, 4], "plain": [5]}


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        ("device timing", "torch.cuda.get_device_properties = fail"),
        ("the allocator probe", "torch_state.AllocatorSample = fail"),
        ("the transfer probe", "transfers.stack_of = fail"),
        ("the graph probe", "Detector.replay_began = fail"),
    ],
)
def test_only_the_probe_that_fails_goes_off(box, gpu, part, fault):
    script = f"""
        from gpuwatch.probes.torch import torch_state, transfers
        from gpuwatch.timeline.detector import Detector
        def fail(*arguments, **options): raise ZeroDivisionError("injected")
        training = Training(ms=3)
        {fault}
        graph, _ = captured(training)
        assert torch.ones(4 << 20).cuda().is_cuda
        graph.replay(); torch.cuda.synchronize()
    """
    result = box.fork(script, prelude=ON_A_GPU)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert result.stderr.count(" is off") == result.stderr.count(f"{part} is off") == 1
