import pytest

from gpuwatch.traces import peaks


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_a_job_on_a_gpu_has_its_precision_its_utilisation_and_its_energy(
    box, gpu, precision, monkeypatch
):
    monkeypatch.setitem(peaks._PEAKS, "Stand-in GPU", 400)
    report = box.train(f"""
        torch.set_float32_matmul_precision("high")
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, device="cuda")
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
        x = torch.ones(8, 128, 256, device="cuda", requires_grad=True)
        from support.watched import session
        from gpuwatch.records.structs import GpuSample
        readings = []
        session().publisher.listeners.append(lambda sent: readings.extend(r for r in sent if type(r) is GpuSample))
        while len(readings) < 2 or session().counter.steps < 10:
            with torch.autocast("cuda", torch.bfloat16, enabled={precision == "bfloat16"}):
                loss = layer(x).sum()
            loss.backward(); optimizer.step(); loss.item()
    """)
    assert report["flops_per_step"] == pytest.approx(8 * 128 * (6 * 12 * 256**2 + 12 * 256 * 128))
    assert (report["flops_precision"], report["flops_uncounted"]) == (precision, [])
    peak = peaks.peak_flop_per_s(report["gpus"][0]["name"])
    assert report["flops_utilization_pct"] == pytest.approx(
        peak and 100 * report["flops_per_s"] / peak
    )
    assert report["gpu_hours"] == pytest.approx(report["wall_s"] / 3600)
    assert report["energy_j"] > 0
