"""For real hardware: `pytest -m gpu`."""

import json
import os
import subprocess
import sys

import pytest

from support.box import TORCH_PRELUDE

pytestmark = pytest.mark.gpu

HEAVY = """\
weights = torch.randn(8192, 8192, device="cuda")
model.cuda()
optimizer = sgd()
def heavy_step(x, y):
    for _ in range(8): weights @ weights
    train_on(x.cuda(non_blocking=True), y.cuda(non_blocking=True), optimizer)
class Slow(Dataset):
    def __len__(self): return 60
    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.randn(4), torch.randn(1)
"""


@pytest.fixture(scope="module", autouse=True)
def cuda():
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    has_driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    if not has_driver or subprocess.run([sys.executable, "-c", check]).returncode:
        pytest.skip("needs a CUDA device")


def run(box, script, prelude=TORCH_PRELUDE + HEAVY):
    result = box.python(script, prelude=prelude)
    assert result.returncode == 0, result.stderr
    report = box.report()
    assert report["notes"] == []
    return report, result.stdout


def test_a_hidden_fetch_reads_about_zero(box):
    script = """
        for x, y in DataLoader(Slow(), pin_memory=True): heavy_step(x, y)
        torch.cuda.synchronize()
    """
    assert run(box, script)[0]["time_s"]["data"] < 0.15


def test_an_exposed_fetch_reads_its_length(box):
    script = """
        for x, y in DataLoader(Slow()):
            heavy_step(x, y)
            torch.cuda.synchronize()
    """
    assert run(box, script)[0]["time_s"]["data"] >= 0.58


def test_the_gpu_is_matched_by_uuid_and_its_allocator_read(box):
    script = """
        for x, y in DataLoader(Slow()):
            heavy_step(x, y)
            time.sleep(0.1)
        print(f'["{torch.cuda.get_device_properties(0).uuid}", {torch.cuda.max_memory_allocated()}]')
    """
    report, output = run(box, script)
    uuid, peak = json.loads(output)
    assert [gpu["uuid"] for gpu in report["gpus"]] == [f"GPU-{uuid}"]
    assert report["ranks"][0]["gpu_allocated_peak_bytes"] == pytest.approx(peak, rel=0.05)


def test_nothing_synchronises(box):
    script = """
        batches = list(DataLoader(Slow(), pin_memory=True))
        torch.cuda.set_sync_debug_mode("error")
        for x, y in gpuwatch.batches(batches):
            heavy_step(x, y)
            gpuwatch.log(loss=weights[0, 0])
    """
    assert run(box, script)[0]["steps"] == 60


def test_a_cpu_job_gets_no_cuda_context(box):
    script = """
        for x, y in DataLoader(rows(64)): loss_on(x, y).backward()
        print(torch.cuda.is_initialized())
    """
    assert run(box, script, TORCH_PRELUDE)[1] == "False\n"


def test_a_graph_capture_survives(box):
    script = """
        x, y = torch.randn(8, 4, device="cuda"), torch.randn(8, 1, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3): train_on(x, y, optimizer)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph): train_on(x, y, optimizer)
        for _ in range(10):
            graph.replay()
            gpuwatch.step(samples=8)
    """
    assert run(box, script)[0]["steps"] == 10


def test_a_capture_holds_the_kernels_of_exactly_its_steps(box):
    script = """
        from gpuwatch.probes import guard
        from gpuwatch.records.requests import TakeProfile
        for number, (x, y) in enumerate(DataLoader(rows(96), 8)):
            if number == 3: guard.session.captures.request(TakeProfile(1, 5))
            heavy_step(x, y)
        guard.session.captures.wait(100)
    """
    [profile] = run(box, script)[0]["profiles"]
    assert profile["families"][0]["name"] == "matrix multiply"
    assert profile["flops_per_step"] == pytest.approx(8 * 2 * 8192**3, rel=0.01)
    assert profile["gpu"]["kernels"][0]["calls"] == 40
    assert 0 < profile["gpu"]["fp32_s"] <= profile["gpu"]["busy_s"] <= profile["gpu"]["span_s"]
