"""The record stream, which is both the wire format and the stored format.

Times are nanoseconds since `watch()`, on the recording process's monotonic clock. `base.py` says
how a struct may change.
"""

from typing import Annotated, Final, Literal

import msgspec

from gpuwatch.records.arithmetic import Arithmetic
from gpuwatch.records.base import Part, Record
from gpuwatch.records.collectives import Collectives
from gpuwatch.records.counting import Counting
from gpuwatch.records.goals import Deadline, Goal, Plan
from gpuwatch.records.incidents import Checkpoint, Incident
from gpuwatch.records.loading import Loading
from gpuwatch.records.memory import Holder, MemoryUse, OutOfMemory
from gpuwatch.records.metrics import Metrics, MetricsRecap
from gpuwatch.records.modules import Modules
from gpuwatch.records.numerics import Divergence, NonFinite
from gpuwatch.records.places import Place as Place
from gpuwatch.records.profiles import Capture
from gpuwatch.records.setup import ModelSize, Settings
from gpuwatch.records.traced_steps import TracedStep
from gpuwatch.records.trials import Trial, TrialResumed

# In `Steps.counts`: the rows before turned out not to be steps, as when the script ends its own.
RECOUNT: Final = -1
# In `GpuSample.xids`: the driver cleaned up after another fault, or after a process was killed.
CLEAN_UP_XID: Final = 45

# In `ProbeOff.probe`: the job can be followed by its journal alone.
SOCKET: Final = "the socket"

RunId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{10}\Z")]  # it names a folder
Reading = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]  # so never NaN or infinite
GpuState = Literal["ok", "lost", "denied", "unresponsive"]
RunState = Literal["running", "finished", "failed", "killed"]


class ProcessId(Part, frozen=True):
    """Tells a process from a later one with the same pid, and from one on another machine."""

    pid: int
    start_ticks: int | None
    boot: str
    pid_namespace: str


class Start(Record, tag=1, frozen=True):
    run_id: str
    rank: int
    world_size: int
    host: str
    process: ProcessId
    unix_s: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    monotonic_ns: int
    attempt: int = 0  # how often its launcher has restarted the job
    revision: int = 0  # a process that learns its run or rank late says so again, with a higher one
    aliases: list[str] = []  # ids printed earlier that lead here: its own, and its parent's
    launcher: ProcessId | None = None  # if that may start it again
    restarts_left: int = 0


class Progress(Record, tag=2, frozen=True):
    """The heartbeat. Its totals are cumulative, so they stay exact when detail is thinned or lost.

    The step in progress is included under the phases that look likeliest so far, and a later
    heartbeat may move that time to another phase.
    """

    t_ns: int
    name: str
    steps: int
    samples: int | None
    tokens: int | None
    time_ns: dict[str, int]
    worker_start_ns: int = 0  # the part of `data` spent starting and stopping loader workers
    activity: str = "startup"  # the phase that the training thread is in
    activity_ns: int = 0  # how long the present pause or named span has lasted
    quiet_ns: int = 0  # time since the training thread last passed a probe
    fetching: bool = False
    device_timed: bool = False
    data_sampled: bool = False  # there is no loader, so stack samples told `data` from the rest
    journal_period_ns: int = 0  # the gap between journal frames, once detail is thinned
    # By phase, the time for which the device had no work, in the steps that it has finished.
    exposed_ns: dict[str, int] | None = None
    queued_steps: int = 0  # of `steps`, those that the device was not yet seen to finish
    saves_each_task: bool = False  # a pool's worker, whose totals are whole between its tasks
    only_infers: bool = False  # its steps are batches of a model, and nothing has been trained
    computing: bool = False  # while it is quiet, the training thread has been at work on a CPU
    counting: Counting = Counting()


class Steps(Record, tag=3, frozen=True):
    """Consecutive stretches of time, as columns. A stretch holds `counts[i]` steps: mostly 1, 0 for
    start-up, more where detail was thinned. A phase with no time has no column."""

    start_ns: int
    first_step: int
    counts: list[int]
    samples: list[int]
    tokens: list[int]
    time_ns: dict[str, list[int]]
    worker_start_ns: list[int] = []


class End(Record, tag=4, frozen=True):
    state: RunState
    error: str | None = None
    traceback: str | None = None
    out_of_memory: OutOfMemory | None = None
    exit_code_follows: bool = False  # in a file beside the journal, and it may overrule `state`
    shared_by: list[Holder] = []  # what kept workers' tensors, if descriptors or /dev/shm ran out


class Environment(Record, tag=5, frozen=True):
    command: list[str]
    directory: str
    git_commit: str | None
    versions: dict[str, str]
    variables: dict[str, str]


class TorchSettings(Record, tag=6, frozen=True):
    threads: int
    anomaly_detection: bool
    cudnn_benchmark: bool


class Loader(Record, tag=7, frozen=True):
    """The settings of a DataLoader whose batches were trained on."""

    dataset: str
    batch_size: int | None
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool


class ProbeOff(Record, tag=8, frozen=True):
    probe: str
    reason: str


class Scalars(Record, tag=9, frozen=True):
    """The latest value of each metric. Only old recordings have it, in place of `Metrics`."""

    t_ns: int
    step: int
    values: dict[str, float]


class HostSample(Record, tag=10, frozen=True):
    """The machine, or the cgroup where that is the tighter limit. Rates cover the time since the
    sample before."""

    t_ns: int
    cores: Reading
    cores_busy: Reading | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    disk_bytes_per_s: Reading | None = None
    net_bytes_per_s: Reading | None = None
    shm_used_bytes: int | None = None
    shm_total_bytes: int | None = None
    cpu_limited: bool = False
    memory_limited: bool = False
    throttled_share: Reading | None = None  # of the cgroup's scheduling periods
    oom_kills: int | None = None
    net_interface: str | None = None  # the one that carried most


class JobSample(Record, tag=11, frozen=True):
    """One training process with its workers."""

    t_ns: int
    cores_allowed: int
    cores_busy: Reading | None
    memory_bytes: int | None
    workers: int = 0
    workers_memory_bytes: int | None = None  # what they do not share with any other process
    disk_bytes_per_s: Reading | None = None
    queued_ns: int | None = None  # cumulative: the training thread was runnable, with no CPU
    workers_memory_t_ns: int | None = None  # it is costly to read, so it may be older than the rest
    read_bytes_per_s: Reading | None = None  # from storage, and not from the page cache
    physical_cores: int | None = None  # under `cores_allowed`, which may be hyperthreads
    descriptors: int | None = None
    most_descriptors: int | None = None
    threads: int | None = None
    most_threads: int | None = None


class Cgroup(Record, tag=12, frozen=True):
    """Where a viewer can read the count of out-of-memory kills after the job has died."""

    oom_file: str


class GpuProcess(Part, frozen=True):
    pid: int
    memory_bytes: int | None
    utilization_pct: Reading | None = None


class MigSlice(Part, frozen=True):
    uuid: str | None
    name: str | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    sm_active_pct: Reading | None
    processes: list[GpuProcess]
    instance: int | None = None  # slices of one GPU instance share its memory


class GpuSample(Record, tag=13, frozen=True):
    t_ns: int
    index: int
    uuid: str | None
    name: str | None
    state: GpuState
    utilization_pct: Reading | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    memory_shared: bool = False
    power_w: Reading | None = None
    power_limit_w: Reading | None = None
    energy_j: Reading | None = None  # since this sampler started
    energy_estimated: bool = False
    temperature_c: Reading | None = None
    sm_clock_mhz: int | None = None
    sm_clock_max_mhz: int | None = None
    clock_reasons: int | None = None
    ecc_errors: int | None = None
    xids: list[int] = []
    sm_active_pct: Reading | None = None
    tensor_active_pct: Reading | None = None
    dram_active_pct: Reading | None = None
    pcie_link: tuple[int, int] | None = None  # generation, lanes
    pcie_link_max: tuple[int, int] | None = None
    pcie_bytes_per_s: tuple[Reading, Reading] | None = None  # out, in
    nvlink_bytes_per_s: tuple[Reading, Reading] | None = None
    processes: list[GpuProcess] = []
    slices: list[MigSlice] = []
    missing: dict[str, int] = {}  # for each absent reading, a code from sampling/gpu/missing.py
    power_limit_max_w: Reading | None = None  # the most that the limit can be raised to
    new_ecc_errors: int = 0  # those of `ecc_errors` that are known to have come while we watched
    # Set where this is a job's MIG slice. Its name, UUID, memory, activity and processes are then
    # the slice's. Its index, power, heat, clocks and links are those of this card.
    card_uuid: str | None = None


class AllocatorSample(Record, tag=14, frozen=True):
    t_ns: int
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    retries: int | None = None  # how often the cache has been emptied to make room


# What a sampled stack was doing, by torch's own functions in it: running a module, fetching from a
# DataLoader, taking over a batch that a worker has ready, routine work around the optimizer,
# waiting for the device, or anomaly detection's bookkeeping. Only old recordings have "logging".
Role = Literal[
    "", "model", "fetch", "handover", "upkeep", "logging", "sync", "anomaly", "environment"
]

# What a fix would change: the line alone, or the helper function that it is in. A line whose call
# holds the whole loop, such as `trainer.train()`, is no place for one.
Scope = Literal["line", "function", "loop"]


class LibraryCall(Part, frozen=True):
    name: str
    place: Place  # the line that it had reached


class Site(Record, tag=15, frozen=True):
    """The innermost line of the user's code in a sampled stack, and the call under it."""

    id: int
    place: Place
    call: str | None
    role: Role
    scope: Scope = "line"
    launches: bool = False  # it is torch's work, which on a device is the launching of kernels
    without_torch: bool = False  # its innermost call is known to make no use of torch
    draws_indices: bool = False  # a loader's sampler is at work
    inside: tuple[LibraryCall, ...] = ()  # the telling calls under `call`, outermost first
    written: str | None = None  # the call as the line spells it; `call` is the library's own name


class SiteTime(Part, frozen=True):
    site: int
    phase: str
    in_worker: bool
    samples: int
    time_ns: int
    off_cpu_ns: int
    # Known once the device has got that far, so these may come in a later record than the rest.
    exposed_samples: int = 0
    exposed_ns: int = 0
    # How many steps had ended at its first and its last sample.
    first_step: int | None = None
    last_step: int | None = None


class Lines(Record, tag=16, frozen=True):
    """Stack samples since the last such record."""

    t_ns: int
    times: list[SiteTime]
    workers_queued_ns: int = 0  # workers were runnable, with no CPU


def merge_lines(earlier: Lines, later: Lines) -> Lines:
    """Adds two up, and keeps the largest 64 entries."""
    merged: dict[tuple[int, str, bool], SiteTime] = {}
    for time in (*earlier.times, *later.times):
        key = (time.site, time.phase, time.in_worker)
        seen = merged.get(key) or SiteTime(*key, 0, 0, 0)
        merged[key] = SiteTime(
            *key,
            seen.samples + time.samples,
            seen.time_ns + time.time_ns,
            seen.off_cpu_ns + time.off_cpu_ns,
            seen.exposed_samples + time.exposed_samples,
            seen.exposed_ns + time.exposed_ns,
            time.first_step if seen.first_step is None else seen.first_step,
            seen.last_step if time.last_step is None else time.last_step,
        )
    largest = sorted(merged.values(), key=lambda time: -time.time_ns - time.exposed_ns)[:64]
    return Lines(later.t_ns, largest, earlier.workers_queued_ns + later.workers_queued_ns)


class Stack(Part, frozen=True):
    owner: str
    places: list[Place]  # outermost first
    in_worker: bool = False
    fetching_ns: int | None = None  # how long a worker has spent on its present batch


class Stacks(Record, tag=17, frozen=True):
    """Taken while the job makes no progress, or on request. The training thread comes first."""

    t_ns: int
    stacks: list[Stack]
    collectives: dict[str, int] = {}  # only old recordings have it: as `Collectives.entered`


class UnusedGpus(Record, tag=18, frozen=True):
    """GPUs of this machine with no process and no load, seen while the job has none of its own."""

    t_ns: int
    indices: list[int]


class WandbRun(Record, tag=20, frozen=True):
    """The script's own run in Weights & Biases."""

    state: Literal["online", "offline", "failing", "finished"]
    run_id: str | None = None
    name: str | None = None
    url: str | None = None


AnyRecord = (
    Start
    | Progress
    | Steps
    | End
    | Environment
    | TorchSettings
    | Loader
    | ProbeOff
    | Scalars
    | Metrics
    | MetricsRecap
    | HostSample
    | JobSample
    | Cgroup
    | GpuSample
    | AllocatorSample
    | Site
    | Lines
    | Stacks
    | Collectives
    | UnusedGpus
    | Capture
    | TracedStep
    | WandbRun
    | Goal
    | Plan
    | Deadline
    | Arithmetic
    | Settings
    | ModelSize
    | Loading
    | Trial
    | TrialResumed
    | Modules
    | MemoryUse
    | NonFinite
    | Divergence
    | Incident
    | Checkpoint
)


def clean_text(text: object, limit: int = 4096) -> str:
    """MessagePack refuses the lone surrogates that file names can hold."""
    return str(text)[:limit].encode(errors="replace").decode()
