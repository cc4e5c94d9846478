"""What a capture of GPU work adds to the diagnosis. The traces are invented."""

import pytest

from gpuwatch.records.profiles import Capture
from gpuwatch.traces.summary import summarise_file
from gpuwatch_tui.diagnosis.verdict import judge_whole
from support.recordings import Recording
from support.traces import TraceBuilder


@pytest.fixture
def judge(tmp_path):
    def judge(trace):
        """Beside steps of 10 ms, with no wait for data."""
        recording = Recording().train(5, data=0, forward=4, backward=5, optimizer=1)
        summary = summarise_file(trace.save(tmp_path / "t.json"))
        recording.add(Capture(recording.now_ns, 1, "done", 1, 100, summary=summary))
        return judge_whole(recording.finish().run).findings

    return judge


def multiplying(kind, kernel="gemm", **card):
    trace = TraceBuilder(steps=1, **card)
    trace.launch("aten::mm", 0, kernel, 10, 9000, **{"Input type": [kind, kind]})
    return trace


def test_fp32_on_tensor_cores(judge):
    [finding] = judge(multiplying("float"))
    assert (finding.kind, finding.estimated) == ("precision", True)
    assert finding.speedup == pytest.approx(2.5, rel=0.02) and "bfloat16" in finding.advice
    assert judge(multiplying("float", "sm90_xmma_gemm_tf32"))[0].speedup == pytest.approx(
        1 / 0.7, rel=0.02
    )
    assert "GradScaler" in judge(multiplying("float", capability=(7, 0)))[0].advice


def test_no_advice_to_use_what_is_in_use_or_absent(judge):
    assert judge(multiplying("c10::BFloat16")) == []
    assert judge(multiplying("float", capability=(6, 1))) == []


@pytest.mark.parametrize(("kernels", "kinds"), [(500, ["small_batch"]), (1900, [])])
def test_launch_bound_is_judged_against_steps_with_no_profiler(judge, kernels, kinds):
    trace = TraceBuilder(steps=1)
    for at in range(0, 25 * kernels, 25):
        trace.launch("aten::mm", at, "gemm", at + 5, 5, **{"Input type": ["float"]})
    found = [finding for finding in judge(trace) if kinds or finding.kind != "precision"]
    assert [finding.kind for finding in found] == kinds
    assert not kinds or found[0].speedup == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(("idle_us", "speedups"), [(3000, [1 / 0.7]), (100, [])])
def test_a_sync_in_each_step_matters_if_the_gpu_then_idles(judge, idle_us, speedups):
    trace = TraceBuilder(steps=1)
    trace.launch("aten::relu", 0, "relu", 10, 3500)
    trace.host("aten::item", 20, 3495)
    trace.host("cudaStreamSynchronize", 22, 3490, "cuda_runtime")
    trace.launch("aten::relu", 3500 + idle_us, "relu", 3510 + idle_us, 3500)
    findings = judge(trace)
    assert [finding.speedup for finding in findings] == pytest.approx(speedups, rel=0.02)
    assert all("aten::item" in f.summary and f.kind == "host_code" for f in findings)
