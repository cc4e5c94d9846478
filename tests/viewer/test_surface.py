"""The public surface. Names may be added here, and never removed or changed."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest

import gpuwatch
from gpuwatch.records import figures, phases, structs
from gpuwatch.records.modules import Modules, ModuleTime
from gpuwatch.records.profiles import Capture
from gpuwatch.traces.summary import summarise_file
from gpuwatch_tui.commands import table
from gpuwatch_tui.diagnosis.verdict import judge_whole
from gpuwatch_tui.outputs import prometheus
from gpuwatch_tui.sources.live.follower import load
from gpuwatch_tui.trackers import contents
from gpuwatch_tui.trackers.rows import Rows
from support.inside import run_commands_inside
from support.recordings import Recording
from support.simulated import Simulated
from support.traces import TraceBuilder

ROOT = Path(__file__).parents[2]
VIEW_FLAGS = "--gpus --interval --ascii --low-bandwidth"
FLAGS = {
    "": f"--once --plain --json --on-alert --wandb --ssh --remote-path --version {VIEW_FLAGS}",
    "run": "--name",
    "demo": f"--list --json --fixed --batch-size --seconds {VIEW_FLAGS}",
    "runs": "--prune --json",
    "report": "--html --exact --json",
    "compare": "--vs --fail-if-slower --html --exact --markdown --json",
    "export": "--output --format --table",
    "profile": "--steps --rank --memory --json",
    "stacks": "--json",
    "trace": "--json",
    "sync": "--to --project --traces --json",
    "exporter": "--port --address",
    "doctor": "--json",
    "completion": "",
}
VARIABLES = "DIR NAME PROFILE WANDB MLFLOW TENSORBOARD TOTAL_STEPS TCP JOURNAL_MIB GPM"
BETWEEN_OUR_PROCESSES = "LAUNCH_NAME LAUNCH_PID PARENT MISSING_FROM"
KEYS = {
    "report": """schema run wall_s steps samples tokens samples_per_s tokens_per_s step_s sampled
        inferred memory
        total_steps epoch estimated_left_s time_s exposed_s trials restarts ranks gpus host environment profiles
        estimated_epoch_left_s model flops_per_step flops_per_s flops_utilization_pct
        flops_precision flops_uncounted energy_j energy_estimated gpu_hours
        findings notes modules module_notes lines scalars""",
    "report.model": "parameters trainable_parameters",
    "report.lines": "file line function phase seconds",
    "report.modules": "name type forward_s backward_s model",
    "report.run": "id name state error",
    "report.step_s": "mean p50 p95 p99 max",
    "report.restarts": "steps wall_s error",
    "report.trials": "steps wall_s samples_per_s",
    "report.ranks": """rank host stale steps time_s cores_busy memory_peak_bytes
        gpu_allocated_peak_bytes exposed_s""",
    "report.gpus": """index uuid name state utilization_pct memory_used_bytes memory_total_bytes
        power_w nvlink_bytes_per_s temperature_c processes""",
    "report.gpus.processes": "pid memory_bytes",
    "report.host": """name cores cores_busy memory_used_bytes memory_total_bytes disk_bytes_per_s
        net_bytes_per_s""",
    "report.environment": "command directory git_commit versions variables loaders",
    "report.environment.loaders": """dataset batch_size num_workers prefetch_factor
        persistent_workers pin_memory""",
    "report.memory": "peak_bytes by_kind_bytes",
    "report.memory.by_kind_bytes": "parameters gradients optimizer activations other",
    "report.findings": """kind summary advice lost_s speedup estimated phase rank file line call
        module step speedup_ceiling evidence stacks""",
    "runs": "schema runs",
    "runs.runs": "id name state steps started_unix_s wall_s",
    "--once": "schema gpus gpu_error host runs",
    "--once.runs": "id name state error steps samples_per_s inferred scalars findings",
    "stacks": "schema ranks",
    "stacks.ranks": "rank error stacks",
    "stacks.ranks.stacks": "owner frames",
    "stacks.ranks.stacks.frames": "file line function",
    "demo": "schema scenarios",
    "demo.scenarios": "name description",
    "trace": "schema traces",
    "trace.traces": """file rank first_step steps wall_s flops_per_step flops_per_s
        estimated_flops_utilization_pct operators families gpu""",
    "trace.traces.operators": "name family calls self_cpu_s device_s allocated_bytes",
    "trace.traces.families": "name self_cpu_s device_s share_pct",
    "trace.traces.gpu": """name events span_s busy_s idle_s idle_by_host_activity_s
        communication_overlap_pct short_kernels_pct fp32_s kernels copies syncs""",
    "trace.traces.gpu.kernels": "name family calls total_s",
    "trace.traces.gpu.copies": "direction calls total_s total_bytes",
    "trace.traces.gpu.syncs": "operator calls waited_s",
    "compare": """schema verdict throughput_ratio throughput_interval interval_assumed throughput_of
        repeats_needed spread time_per phases families differences runs notes""",
    "compare.spread": "verdict between_runs_pct within_runs_pct phase rank",
    "compare.phases": "name before_s after_s",
    "compare.differences": "kind name values",
    "compare.runs": """id name state side command world_size measured_steps warm_up_steps sampled
        samples_per_s tokens_per_s steps_per_s time_per_step_s scaling_efficiency_pct cores_busy
        host_cores_busy memory_bytes net_bytes_per_s gpu_utilization_pct gpu_memory_used_bytes
        energy_per_sample_j energy_estimated steps final_metrics""",
}
# Of --ssh, sync, doctor and alerts, which are slow to run, and whose own tests read them.
OTHER_KEYS = "ssh hosts wandb mlflow tensorboard last min max url folder rows checks detail finding"
COLUMNS = {
    "steps": """rank attempt step steps profiled start_s start_unix_s duration_s samples tokens data_s
        forward_s backward_s optimizer_s communication_s transfer_s rollout_s eval_s checkpoint_s compile_s gc_s
        profiling_s other_s""",
    "samples": "rank attempt host elapsed_s unix_s step source gpu name value logged_step",
}
READINGS = {
    "host": """cores cores_busy memory_used_bytes memory_total_bytes disk_bytes_per_s
        net_bytes_per_s""",
    "process": "cores_busy memory_bytes workers workers_memory_bytes disk_bytes_per_s",
    "gpu": """utilization_pct memory_used_bytes memory_total_bytes power_w energy_j temperature_c
        sm_clock_mhz sm_active_pct tensor_active_pct dram_active_pct""",
    "allocator": "allocated_bytes reserved_bytes peak_bytes",
}
METRICS = """build_info gpu_info gpu_state gpu_utilization_ratio gpu_sm_active_ratio
    gpu_tensor_active_ratio gpu_dram_active_ratio gpu_memory_used_bytes gpu_memory_total_bytes
    gpu_power_watts gpu_power_limit_watts gpu_temperature_celsius gpu_sm_clock_hertz gpu_throttled
    gpu_ecc_errors_total host_cpu_cores host_cpu_busy_cores host_memory_used_bytes
    host_memory_total_bytes host_disk_bytes_per_second host_network_bytes_per_second runs_age_seconds
    runs_left_out run_state run_start_time_seconds run_ranks run_ranks_seen run_steps_total
    run_samples_total run_tokens_total run_heartbeat_age_seconds run_samples_per_second
    run_tokens_per_second run_step_median_seconds run_step_p99_seconds run_phase_ratio run_finding
    run_finding_speedup_ratio run_gpu_info run_scalar"""
WANDB_KEYS = {
    "": "step step_s samples_per_s state error finding notes findings operators",
    "gpu/0/": """utilization_pct memory_used_bytes power_w temperature_c sm_active_pct
        tensor_active_pct""",
    "allocator/": "allocated_bytes reserved_bytes",
    "host/": "cores_busy memory_used_bytes disk_bytes_per_s net_bytes_per_s",
    "process/": "cores_busy memory_bytes",
    "total/": "steps samples wall_s step_s samples_per_s",
    "profile/": "first_step steps gpu_busy_pct top_operators",
}


def words(pinned):
    return {name: set(text.split()) for name, text in pinned.items()}


def manual(page):
    return (ROOT / "docs" / page).read_text()


def missing_from(page, names):
    return set(names) - set(re.findall(r"[\w-]+", manual(page)))


@pytest.fixture
def folder(box, capfd, monkeypatch):
    """A run with something under every key."""
    run_commands_inside(box, capfd, monkeypatch)
    trace = TraceBuilder(steps=1)
    trace.launch("aten::mm", 0, "gemm", 10, 20)
    trace.launch("aten::copy_", 40, "Memcpy HtoD (Pinned -> Device)", 50, 5, "gpu_memcpy", 8)
    trace.host("cudaDeviceSynchronize", 60, 5, "cuda_runtime")
    summary = summarise_file(trace.save(box.folder / "trace.json"))
    recording = Recording("rich")
    known = dict.fromkeys(("power_w", "energy_j", "temperature_c", "sm_active_pct"), 1.0)
    known |= {"tensor_active_pct": 1.0, "dram_active_pct": 1.0}
    recording.gpus = [recording.gpu(processes=[structs.GpuProcess(1, 1)], **known)]
    recording.job = structs.JobSample(0, 16, 1.0, 1, 2, 1, disk_bytes_per_s=1.0, queued_ns=0)
    recording.add(structs.Environment(["python"], "/code", None, {}, {}))
    recording.loader(workers=0)
    recording.train(5, lambda _: recording.sampled("data", 50), data=50)
    recording.add(structs.AllocatorSample(1, 1, 1, 1), Capture(1, 1, "done", 1, 1, summary=summary))
    recording.add(Modules(1, 1, [ModuleTime(None, "model", "Linear", 1, 1, 1, 1)]))
    return recording.finish().save(box.runs)


def test_functions_commands_flags_and_variables():
    assert gpuwatch.__all__ == ["batches", "log", "phase", "step", "watch"]
    names = ["", *(name for name, command in table.COMMANDS.items() if command.does)]
    usages = {name: table.parser_for(name).format_usage() for name in names}
    flags = {name: set(re.findall(r"--[a-z][a-z-]+", usage)) for name, usage in usages.items()}
    assert flags == words(FLAGS)
    listed = set(re.findall(r"--[a-z][a-z-]+", manual("reference.md")))
    assert listed == {"--help"}.union(*flags.values())
    assert not missing_from("reference.md", names[1:])
    # People paste the completion script into their shell's settings, and it calls this.
    assert table.parser_for("completion").parse_args(["--after", "runs"]).after == ["runs"]

    files = [*ROOT.glob("instrument/**/*.py"), *ROOT.glob("tui/**/*.py")]
    source = "".join(path.read_text() for path in files)
    read, listed = (set(re.findall(r"GPUWATCH_(\w+)", t)) for t in (source, manual("reference.md")))
    assert read - set(BETWEEN_OUR_PROCESSES.split()) == listed == set(VARIABLES.split())


def test_json_keys(box, folder):
    keys = defaultdict(set)

    def collect(path, value):
        for each in value if isinstance(value, list) else [value]:
            for key, inner in each.items() if isinstance(each, dict) else ():
                keys[path].add(key)
                collect(f"{path}.{key}", inner)

    for attempt in (0, 1):
        Simulated(attempt=attempt).save(box.runs)
    box.start_python("import gpuwatch; gpuwatch.watch(); gpuwatch.step(); input()")
    box.wait_for_steps(1, runs=3)
    for line in (
        *("report rich", "report job", "runs", "--once", "stacks", "demo --list"),
        *("trace trace.json", "compare rich", "compare rich --vs job"),
    ):
        collect(line.split()[0], box.json(*line.split()))
    assert {path: keys[path] for path in KEYS} == words(KEYS)

    pages = manual("reference.md") + manual("comparing.md")
    shapes = " ".join(re.findall(r"## JSON\n.*?```(.*?)```", pages, re.DOTALL))
    shapes = re.sub(r"\[(low|text|that)[^]]*\]|\{(text|PHASE):[^}]*\}", "", shapes)
    listed = {"schema", "ssh", *re.findall(r"[{,]\s*([a-z]\w*)(?=[,:}])", shapes)}
    assert listed == set(" ".join([*KEYS.values(), OTHER_KEYS]).split())


def test_export_columns_and_readings(box, folder):
    def rows(name):
        printed = box.gpuwatch("export", "--table", name, "--format", "jsonl").stdout
        return [json.loads(line) for line in printed.splitlines()]

    assert {name: set(rows(name)[0]) for name in COLUMNS} == words(COLUMNS)
    readings = defaultdict(set)
    for row in rows("samples"):
        readings[row["source"]].add(row["name"])
    assert readings == words(READINGS)
    names = " ".join([*COLUMNS.values(), *READINGS.values()]).split()
    assert missing_from("comparing.md", names) <= {f"{phase}_s" for phase in phases.PHASES}


def test_metrics():
    listed = re.findall(r"`((?:gpu|host|runs?|build)_\w+)[`{]", manual("remote.md"))
    assert set(prometheus.HELP) == set(METRICS.split()) == set(listed) - {"run_id"}


def test_wandb_keys(folder):
    run, rows = load(folder), Rows(folder)
    sent = {key for _, row in rows.read() for key in row} - {"_timestamp"}
    sent |= {*rows.totals(), *contents.summary(run, judge_whole(run))}
    sent |= contents.tables(run, judge_whole(run)).keys()
    named = {key for key in sent if not re.search("(phase|family)_pct/", key)}
    pinned = [(group, name) for group, names in words(WANDB_KEYS).items() for name in names]
    assert named == {figures.PREFIX + group + name for group, name in pinned}
    assert not missing_from("wandb.md", [*(name for _, name in pinned), *contents.config(run)])
