from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.fix import Fix, advised
from gpuwatch_tui.diagnosis.limits import CROWDING_SHARE
from gpuwatch_tui.diagnosis.loading.feed import Feed
from gpuwatch_tui.diagnosis.loading.fixes import fewer_workers
from gpuwatch_tui.diagnosis.rule import Case, rule
from gpuwatch_tui.model.series import mean_over_time
from gpuwatch_tui.model.sites import seconds_in

# Some queueing is the price of any worker or thread, so this rule starts later than the others.
_TOLERANCE = 2
_TOLERANCE_WITH_IDLE_CORES = 4
_FULL = 0.75  # A job fills its cores once it keeps this share of them busy.


@rule("cpu_contention")
def check(case: Case) -> Finding | None:
    window = case.window
    lost_s = window.queued_s
    loading_s = seconds_in(window.sites(["data"], in_worker=True))
    if case.is_confined and loading_s:  # Then the workers' waits for a CPU are training's too.
        lost_s = max(lost_s, min(window.time_s["data"], window.workers_queued_s, loading_s))
    if case.exposure is not None:
        # A wait for a CPU falls at any time, and is hidden whenever the device has work.
        lost_s *= (case.exposure.total_s - case.lost_s("transfer")) / window.seconds
    elif window.last.device_timed and window.gpu_busy is not None:
        lost_s = min(lost_s, (1 - window.gpu_busy) * window.seconds)
    lost_s = min(lost_s, 0.95 * window.seconds)
    if case.cores is None or not case.matters(lost_s / _TOLERANCE):
        return None
    threads = window.process.settings.threads if window.process.settings else 1
    if (found := _cause(case, case.cores, threads, lost_s)) is None:
        return None
    cause, fix = found
    summary = f"Waiting for a CPU {case.part(lost_s)} of the time: {cause}"
    evidence = [
        case.timed(lost_s, "waiting for a CPU"),
        f"The job kept {units.number(window.job_cores)} cores busy, of the "
        f"{units.number(case.cores)} that it may use.",
        f"On the whole machine, {units.number(case.node.host_cores)} cores were busy.",
    ]
    # The training thread also sleeps while its helper threads queue, and that is not seen.
    at_least = threads > 1 and not fix.is_forecast
    finding = Finding(summary, "", lost_s, evidence=evidence, estimated=True, at_least=at_least)
    return advised(case, finding, [], otherwise=fix)


def _cause(case: Case, cores: float, threads: int, lost_s: float) -> tuple[str, Fix] | None:
    node, others, feed = case.node, case.other_cores, Feed.of(case, "data")
    allowed = units.number(cores) + (" core" if cores == 1 else " cores")
    machine = node.hosts[-1].cores if node.hosts else cores
    each = max(1, int(min(cores, machine / case.ranks_on_node)))
    if (mean_over_time(node.hosts, lambda sample: sample.throttled_share) or 0) > 0.1:
        advice = _fewer_threads(case, each) if threads > each else "Raise the CPU limit."
        return f"the job's cgroup allows only {allowed}", Fix(advice, lost_s)
    if cores < machine and machine - (node.host_cores or 0) >= 0.5:
        advice = "Let it use more cores: check taskset, or Slurm's --cpus-per-task."
        return f"the job is pinned to {allowed}", Fix(advice, lost_s)
    if others >= CROWDING_SHARE * machine:
        cause = f"other programs use {others:.1f} of {units.number(machine)} cores"
        return cause, Fix("Stop those programs, or give the job cores of its own.", lost_s)
    if feed is not None and feed.workers >= max(each, threads):
        # Fewer workers have the same loading to do, so they do not help where it fills the cores.
        more_cores = Fix("Give the job more cores, or make loading cheaper.", lost_s)
        fix = fewer_workers(feed, max(1, each - 1)) or more_cores
        return f"{units.count(feed.workers, 'worker')} on {allowed}", fix
    loading_cores = feed.computing_s / case.window.seconds if feed and feed.workers else 0.0
    if threads > (fit := max(1, each - round(loading_cores))):
        return f"{threads} threads on {allowed}", Fix(_fewer_threads(case, fit), lost_s)
    if (case.window.job_cores or each) < _FULL * each:
        # With cores to spare, each wake-up of a worker still costs a short wait.
        if not case.matters(case.window.queued_s / _TOLERANCE_WITH_IDLE_CORES):
            return None
        advice = "Give the training thread a core of its own, with os.sched_setaffinity."
        return "training is interrupted although other cores are idle", Fix(advice, lost_s)
    advice = "Limit the thread pools of other libraries, such as with cv2.setNumThreads(1)."
    return f"the job's threads fill {allowed}", Fix(advice, lost_s)


def _fewer_threads(case: Case, threads: int) -> str:
    environment = case.window.process.environment
    if environment and environment.variables.get("OMP_NUM_THREADS") == str(threads):
        return f"Call torch.set_num_threads({threads}): something overrides OMP_NUM_THREADS."
    return f"Set OMP_NUM_THREADS={threads}, so that each thread has a core."
