import os

import pytest

from gpuwatch.hardware.cgroup import Cgroup
from gpuwatch.hardware.host import HostReader
from support.box import wait_for

GIB = 1 << 30
VERSION_2 = {
    "cgroup": "0::/job/step",
    "mountinfo": "1 0 0:1 / {root}/fs rw - cgroup2 cgroup2 rw",
    "fs/job/step/cpu.max": "max 100000",
    "fs/job/step/memory.max": "max",
    "fs/job/cpu.max": "50000 100000",
    "fs/job/cpu.stat": "usage_usec {us}\nnr_periods {periods}\nnr_throttled {throttled}",
    "fs/job/memory.max": GIB,
    "fs/job/memory.current": GIB // 2,
    "fs/job/memory.stat": f"inactive_file {GIB // 4}",
    "fs/job/memory.events": "oom_kill 3",
}
VERSION_1 = {
    "cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
    "mountinfo": "1 0 0:1 /docker/a {root}/memory rw - cgroup cgroup rw,memory\n"
    "2 0 0:2 /docker/a {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
    "cpu/cpu.cfs_quota_us": 50000,
    "cpu/cpu.cfs_period_us": 100000,
    "cpu/cpuacct.usage": "{us}000",
    "cpu/cpu.stat": "nr_periods {periods}\nnr_throttled {throttled}",
    "memory/memory.limit_in_bytes": GIB,
    "memory/memory.usage_in_bytes": GIB // 2,
    "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB // 4}",
    "memory/memory.oom_control": "under_oom 0\noom_kill 3",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_figures_are_against_the_cgroups_limits(tmp_path, files):
    def write(**counters):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text).format(root=tmp_path, **counters) + "\n")

    write(us=1, periods=0, throttled=0)
    reader = HostReader(Cgroup(tmp_path))
    assert reader.read(0).cores_busy is None
    write(us=400_001, periods=10, throttled=6)
    sample = reader.read(1_000_000_000)
    assert (sample.cores, sample.cores_busy) == (0.5, pytest.approx(0.4))
    assert (sample.memory_used_bytes, sample.memory_total_bytes) == (GIB // 4, GIB)
    assert (sample.throttled_share, sample.oom_kills) == (0.6, 3)


def test_with_no_cgroup_they_are_the_machines(tmp_path):
    sample = HostReader(Cgroup(tmp_path)).read(0)
    assert (sample.cores, sample.cpu_limited, sample.memory_limited) == (
        os.cpu_count(),
        False,
        False,
    )


def test_a_jobs_memory_counts_its_workers_and_what_they_share_only_once(box):
    box.start_python("""
        import multiprocessing, time, gpuwatch
        shared = b"x" * (300 << 20)
        def work():
            own = b"y" * (200 << 20)
            time.sleep(999)
        gpuwatch.watch(); gpuwatch.step()
        for _ in range(2): multiprocessing.get_context("fork").Process(target=work).start()
        input()
    """)
    box.wait_for_steps(1)

    def peak_mib():
        return (box.report()["ranks"][0]["memory_peak_bytes"] or 0) >> 20

    wait_for(lambda: peak_mib() >= 700)
    assert peak_mib() < 900
