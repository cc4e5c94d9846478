"""The rules on a device, given exposed time as the shim records it."""

import pytest
from msgspec.structs import replace

from gpuwatch.records.structs import GpuProcess, Lines, Place, Site, SiteTime
from gpuwatch_tui.diagnosis import sync
from gpuwatch_tui.diagnosis.verdict import judge_whole
from gpuwatch_tui.view.components.phases import line_table
from support.recordings import Recording

SLEEP = {"call": "time.sleep", "role": "logging"}
LAUNCH = {"call": "torch.addmm", "role": "model", "launches": True}
SYNC = {"call": "loss.item", "role": "sync", "launches": True}


class OnADevice(Recording):
    """Ten seconds of steps: 40% forward, 50% backward and 10% optimizer."""

    def __init__(self, utilization_pct=None, processes=1):
        super().__init__()
        processes = [GpuProcess(pid, None) for pid in range(processes)]
        self.gpus = [self.gpu(utilization_pct=utilization_pct, processes=processes)]
        self._exposed_ns = {}

    def line(self, number, exposed_s, host_s=None, samples=50, function="main", **site):
        place, exposed_ns = Place("/code/train.py", number, function), int(exposed_s * 1e9)
        host_ns = exposed_ns if host_s is None else int(host_s * 1e9)
        time = SiteTime(number, "forward", False, samples, host_ns, 0, samples, exposed_ns)
        self.add(Site(number, place, **site), Lines(1, [time]))
        self._exposed_ns["forward"] = self._exposed_ns.get("forward", 0) + exposed_ns
        return self

    def verdict(self):
        self.train(10, data=0, forward=4, backward=5, optimizer=1)
        heartbeats = self.process.progress.items
        heartbeats[-1] = replace(heartbeats[-1], device_timed=True, exposed_ns=self._exposed_ns)
        return judge_whole(self.run)

    def found(self):
        return [
            (found.kind, found.place and found.place.line, found.lost_s and round(found.lost_s, 1))
            for found in self.verdict().findings
        ]


def test_the_gain_is_that_of_the_costliest_line_alone():
    job = OnADevice().line(1, 1.0, **SLEEP).line(2, 2.0, **SLEEP)
    assert job.found() == [("host_code", 2, 2.0)]


def test_the_lines_of_one_helper_are_one_cause():
    job = OnADevice()
    for number, exposed_s in enumerate([0.3, 0.4, 0.3], 1):
        job.line(number, exposed_s, function="metrics", scope="function", call="np.sort", role="")
    assert job.found() == [("host_code", 2, 1.0)]


def test_a_few_samples_support_no_finding():
    assert OnADevice().line(1, 0.8, samples=4, **SLEEP).found() == []


def test_a_call_that_holds_the_whole_loop_is_no_line_to_blame():
    job = OnADevice().line(1, 2.0, scope="loop", call="transformers.Trainer.train", role="")
    assert job.found() == [("host_code", None, 2.0)]


@pytest.mark.parametrize(
    ("gpu", "found"),
    [
        ({"utilization_pct": 75}, [("small_batch", 1, 2.5)]),
        ({"utilization_pct": 95}, []),
        ({"utilization_pct": None}, [("small_batch", 1, None)]),
        ({"utilization_pct": 100, "processes": 2}, [("small_batch", 1, None)]),
    ],
)
def test_launching_is_capped_by_utilisation_and_has_no_gain_without_it(gpu, found):
    assert OnADevice(**gpu).line(1, 4.0, **LAUNCH).found() == found


@pytest.mark.parametrize(("utilization_pct", "lost_s"), [(75, 3.0), (90, 1.7)])
def test_other_host_code_is_capped_only_beyond_the_error_of_utilisation(utilization_pct, lost_s):
    assert OnADevice(utilization_pct).line(1, 3.0, **SLEEP).found() == [("host_code", 1, lost_s)]


def test_a_sync_is_blamed_for_the_launching_that_it_exposes_and_for_nothing_else():
    job = OnADevice(60).line(1, 3.0, **LAUNCH).line(2, 0, host_s=5.0, **SYNC)
    assert job.found() == [("host_code", 2, 3.0)]
    job = OnADevice(60).line(1, 3.0, **SLEEP).line(2, 0, host_s=5.0, **SYNC)
    assert job.found() == [("host_code", 1, 3.0)]


def test_findings_that_share_a_cause_claim_the_idle_time_once():
    job = OnADevice().line(1, 3.0, **SLEEP)
    job.queued_share = 0.5
    assert job.found() == [("host_code", 1, 3.0), ("cpu_contention", None, None)]


@pytest.mark.parametrize(("sleep_s", "ending"), [(3.0, "little"), (2.0, "only 10% of the time")])
def test_a_summary_says_when_its_gain_was_trimmed(sleep_s, ending):
    job = OnADevice().line(1, sleep_s, **SLEEP)
    if sleep_s < 3:
        job.line(2, 1.0, **LAUNCH)
    job.queued_share = 0.5
    whole, trimmed = job.verdict().findings
    assert "gain" not in whole.summary
    assert trimmed.summary.endswith(f"; a fix would save {ending}")


def test_a_check_that_two_rules_use_runs_once(monkeypatch):
    cases, check = [], sync.check
    monkeypatch.setattr(sync, "check", lambda case: cases.append(case) or check(case))
    assert OnADevice(75).line(1, 4.0, **LAUNCH).found() == [("small_batch", 1, 2.5)]
    assert len(cases) == 1


def test_the_view_lists_lines_by_the_idle_time_that_they_cause():
    job = OnADevice().line(1, 1.0, **SLEEP).line(2, 0, host_s=8.0, **SYNC)
    rows = ["".join(text for text, _ in row).split() for row in line_table(job.verdict(), 100, 9)]
    assert [row[:3] for row in rows] == [
        ["idle", "phase", "line"],
        ["~10%", "forward", "train.py:1"],
    ]
