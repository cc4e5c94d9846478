"""`gpuwatch trace` beside HolisticTraceAnalysis, as whole processes, on a trace and on ten of it.

The peer loads the trace and gives its breakdowns of time and of kernels, which is less than our
summary holds. With no trace given, there is nothing to measure: Kineto's repository has the ResNet
trace of the docs, in tb_plugin/samples/resnet50_num_workers_0.
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
print(analysis.get_temporal_breakdown(visualize=False))
print(analysis.get_gpu_kernel_breakdown(visualize=False))
"""
# The peer knows only today's names.
CATEGORIES = {"Kernel": "kernel", "Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}
CATEGORIES |= {"Runtime": "cuda_runtime", "Operator": "cpu_op"}
IDS = ("correlation", "external id", "External id")


def write_repeated(source: Path, target: Path, times: int) -> None:
    """Each repeat comes later, with ids and step numbers of its own."""
    data = source.read_bytes()
    trace = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)
    events = trace["traceEvents"]
    length = max(e["ts"] + e.get("dur", 0) for e in events) - min(e["ts"] for e in events)

    def shifted(event: dict, repeat: int) -> dict:
        arguments = dict(event.get("args", {}))
        arguments |= {key: arguments[key] + repeat * 10**7 for key in IDS if key in arguments}
        moved = event | {"ts": event["ts"] + repeat * length, "args": arguments}
        if "cat" in event:
            moved["cat"] = CATEGORIES.get(event["cat"], event["cat"])
        if event["name"].startswith("ProfilerStep#"):
            moved["name"] = f"ProfilerStep#{int(event['name'][13:]) + 1000 * repeat}"
        return moved

    trace["traceEvents"] = [shifted(event, n) for n in range(times) for event in events]
    target.parent.mkdir()
    with gzip.open(target, "wt", compresslevel=6) as file:
        json.dump({"distributedInfo": {"rank": 0}} | trace, file)


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak resident MiB of its largest process."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            sys.exit(output.read().decode(errors="replace"))
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write_repeated(options.trace, Path(options.write[0]), int(options.write[1]))
        return 0
    met = True
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/traces/trace.json.gz"
            # In a process of its own, since a child's peak memory starts at its parent's.
            measure([sys.executable, __file__, str(options.trace), "--write", path, str(times)])
            commands = [
                [sys.executable, "-m", "gpuwatch_tui", "trace", path],
                [sys.executable, "-c", PEER, os.path.dirname(path)],
            ]
            rounds = [list(map(measure, commands)) for _ in range(options.repeats)]
        (our_s, our_mib), (their_s, their_mib) = (
            map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
        )
        print(
            f"{times:2}× the trace: gpuwatch {our_s:.2f} s and {our_mib:.0f} MiB, the peer "
            f"{their_s:.2f} s and {their_mib:.0f} MiB: {their_s / our_s:.1f}× as fast, in "
            f"{our_mib / their_mib:.2f} of the memory"
        )
        met &= their_s >= 3 * our_s and our_mib <= their_mib / 2
    print("the targets are 3× as fast, and half the memory")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
