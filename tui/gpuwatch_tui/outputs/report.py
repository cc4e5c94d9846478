"""A run explained, as one document for the terminal and the web page."""

import re
import shlex
import time
from collections.abc import Iterator
from typing import Final

from gpuwatch.records import tracebacks
from gpuwatch_tui import units
from gpuwatch_tui.comparison.setups import KINDS, describe
from gpuwatch_tui.diagnosis.finding import host_of, short_name
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.series import mean
from gpuwatch_tui.model.window import mean_time_s
from gpuwatch_tui.outputs import (
    all_clear,
    costly_lines,
    death,
    incidents,
    memory,
    metrics,
    modules,
    objects,
    outlook,
    phrases,
    report_charts,
    snapshot,
    traces,
    trials,
)
from gpuwatch_tui.outputs.counts import marked
from gpuwatch_tui.outputs.documents import blocks, text
from gpuwatch_tui.outputs.documents.blocks import Bar, Block, Facts, Heading, KeyFigure, Remark
from gpuwatch_tui.outputs.printing import WIDTH, clipped, wrapped

_MOST_FRAMES: Final = 8
_MOST_TRACEBACK_FRAMES: Final = 6
_MOST_TRACEBACK_LINES: Final = 48
_INSTALLED: Final = re.compile(r'File "[^"]*-packages/')
_MOST_RANKS: Final = 32
_LONGEST_TEXT: Final = 480
_MOST_LINES: Final = 12
_TONES: Final[dict[all_clear.Standing, blocks.Tone]] = {
    all_clear.Standing.UNJUDGED: "plain",
    all_clear.Standing.DOUBTFUL: "unclear",
    all_clear.Standing.HEALTHY: "good",
}


def document(run: Run, verdict: Verdict) -> Iterator[Block]:
    for section in (_ending, _findings, _speed, trials.section, _phases, _lines, _ranks):
        yield from section(run, verdict)
    yield from modules.section(run)
    for section in (metrics.section, incidents.section, memory.section):
        yield from section(run, verdict)
    for section in (_profile, _hardware, _set_up):
        yield from section(run, verdict)


def subtitle(run: Run) -> list[str]:
    state = "running for" if run.state == "running" else f"{run.state} after"
    started = time.strftime("started %Y-%m-%d %H:%M %Z", time.localtime(run.started_unix_s))
    lasted = f"{state} {units.duration(run.t_ns / 1e9)}"
    return [run.id, lasted, units.count(len(run.ranks), "rank"), started]


def lines(run: Run, verdict: Verdict) -> Iterator[str]:
    *facts, started = subtitle(run)
    yield from wrapped("   ".join([clipped(run.name, 30), *facts]))
    yield from (started, "")
    yield from text.lines(document(run, verdict))


def _ending(run: Run, verdict: Verdict) -> Iterator[Block]:
    if (ending := death.of(run, verdict)) is None:
        return
    evidence = ending.finding.evidence if ending.finding else []
    yield blocks.Answer("bad", ending.headline, ending.details, evidence)
    if traceback := run.culprit.last_words:
        brief = tracebacks.shortened(traceback, _MOST_TRACEBACK_FRAMES).splitlines()
        brief = [
            clipped(_INSTALLED.sub('File "', line), 300) for line in brief if line.strip(" ^~")
        ]
        yield blocks.Verbatim(
            "Where it ended",
            tracebacks.text_of(tracebacks.entries(traceback)),
            brief[:_MOST_TRACEBACK_LINES],
        )


def _findings(run: Run, verdict: Verdict) -> Iterator[Block]:
    if not verdict.findings and run.error is None:
        clear = all_clear.of(verdict, run)
        yield blocks.Answer(_TONES[clear.standing], clear.headline, clear.grounds)
    for found in death.other_findings(death.of(run, verdict), verdict):
        tone: blocks.Tone = "bad" if found.urgent else "warning"
        summary, advice = phrases.summary(found, run), phrases.advice(found)
        yield blocks.Answer(tone, summary, [advice], found.evidence)
        for stack in found.stacks:
            owner, *frames = phrases.stack_lines(stack)
            _, *innermost = phrases.stack_lines(stack, _MOST_FRAMES, WIDTH - text.VERBATIM_INDENT)
            yield blocks.Verbatim(owner, "\n".join(frames), innermost)
    if notes := phrases.caveats(run):
        yield Facts([("Note:", note) for note in notes])


def _speed(run: Run, verdict: Verdict) -> Iterator[Block]:
    inferred = run.inferred()
    samples = marked(units.count(run.samples(), "sample"), "samples", inferred)
    counts = [units.count(run.steps(), "step"), samples]
    if run.tokens() is not None:
        counts.append(marked(units.count(run.tokens(), "token"), "tokens", inferred))
    figures = {"Done": [KeyFigure(*count.split(" ")) for count in counts]}
    if (times := run.step_times()) is not None:
        figures["Speed"] = [KeyFigure(*rate.split(" ")) for rate in phrases.rates(run.pace())]
        rough = {"p50": "~", "p95": "~", "p99": "~", "max": "at least "}
        marks = rough if run.has_rough_step_times else {}
        figures["Step"] = [
            KeyFigure(marks.get(name, "") + units.duration(seconds), name=name)
            for name, seconds in times._asdict().items()
        ]
    yield blocks.KeyFigures(figures | outlook.key_figures(run))
    yield from outlook.remarks(run)
    if run.steps() and run.samples() is None:
        yield Remark("To count samples, use gpuwatch.batches() or gpuwatch.step(samples=n).")
    elif inferred:
        yield Remark("Counts marked ~ are inferred from what the model is called with.")
    if times is not None:
        yield report_charts.step_times(run, times.p50)


def _phases(run: Run, verdict: Verdict) -> Iterator[Block]:
    time_s = mean_time_s(verdict.windows)
    startup = units.duration(time_s.pop("startup"))
    after_s = sum(time_s.values())
    sampled = any(window.last.data_sampled for window in verdict.windows)
    bars = [Bar("startup", {}, [startup, ""])]
    for phase, spent_s in sorted(time_s.items(), key=lambda item: -item[1]):
        if spent_s:
            mark = "~" if sampled and phase == "data" else ""
            figures = [mark + units.duration(spent_s), mark + units.percent(spent_s / after_s)]
            bars.append(Bar(phase, {phase: spent_s / after_s}, figures))
    yield Heading("Where the time goes")
    caption = f"Share of the {units.duration(after_s)} after start-up"
    yield blocks.BarChart(caption, bars, units.percent, header=("Phase", "time", "share"))
    exposed_s = mean([objects.exposed_s(window) for window in verdict.windows])
    if exposed_s is not None and after_s:
        exposed = f"~{units.duration(exposed_s)}, or {units.percent(exposed_s / after_s)}"
        yield Remark(f"Exposed: the GPU waited for the host {exposed}.")


def _lines(run: Run, verdict: Verdict) -> Iterator[Block]:
    window = verdict.windows[0]
    found = costly_lines.of(window, _MOST_LINES)
    if not found:
        return
    yield Heading("Lines" if run.world_size == 1 else f"Lines of rank {window.process.rank}")
    header = ("time" if window.last.exposed_ns is None else "idle", "phase", "line", "calling")
    rows = [
        (each.percent, each.phase, each.line, short_name(each.total.call or "")) for each in found
    ]
    yield blocks.TableBlock(header, rows, "><<<", elastic=[2, 3])


def _ranks(run: Run, verdict: Verdict) -> Iterator[Block]:
    if len(verdict.windows) < 2 or not any(window.seconds for window in verdict.windows):
        return
    # The rank that waits least for its peers is the one that they wait for.
    windows = sorted(verdict.windows, key=lambda w: w.share("communication"))[:_MOST_RANKS]
    caption = "Each rank"
    if len(windows) < len(verdict.windows):
        caption = f"The {len(windows)} ranks that wait least for their peers"
    bars = []
    for window in sorted(windows, key=lambda window: window.process.rank):
        shares = {phase: window.share(phase) for phase in window.time_s if phase != "startup"}
        bars.append(Bar(f"rank {window.process.rank}", shares, [host_of(window.process) or ""]))
    yield blocks.BarChart(caption, bars, units.percent)


def _profile(run: Run, verdict: Verdict) -> Iterator[Block]:
    for profile in run.profiles()[-1:]:
        yield Heading("Profile")
        title = traces.title(profile if run.world_size > 1 else profile._replace(rank=None))
        yield Remark(", ".join(title))
        yield from traces.overview(profile)
        yield from map(blocks.PageOnly, traces.costliest_calls(profile))


def _hardware(run: Run, verdict: Verdict) -> Iterator[Block]:
    yield Heading("Hardware")
    yield from report_charts.hardware(run)
    gpus = objects.recorded_gpus(verdict.windows)
    yield snapshot.gpu_table(gpus) if gpus else Remark("No GPU was recorded for this run.")
    facts = []
    if (host := objects.recorded_host(verdict.windows)) is not None:
        facts.append(("Host", ", ".join(map(" ".join, phrases.host_figures(host)))))
    if (traffic := mean([objects.gpu(gpu)["nvlink_bytes_per_s"] for gpu in gpus])) is not None:
        facts.append(("NVLink", f"{units.byte_rate(traffic)} for each GPU, out and in together"))
    job = objects.job_figures(verdict.windows[0])
    cores = units.DASH if job["cores_busy"] is None else f"{job['cores_busy']:.2f}"
    used = f"CPU {cores} cores, RAM {units.size(job['memory_peak_bytes'])}"
    if job["gpu_allocated_peak_bytes"] is not None:
        used += f", GPU tensors {units.size(job['gpu_allocated_peak_bytes'])}"
    who = f"Rank {verdict.windows[0].process.rank}" if run.world_size > 1 else "Job"
    yield Facts([*facts, (who, used)])
    yield Remark("Loads are means; memory and temperature are peaks.")


def _set_up(run: Run, verdict: Verdict) -> Iterator[Block]:
    yield Heading("Set-up")
    if (environment := run.lead.environment) is not None:
        command = shlex.join(environment.command)
        yield blocks.Verbatim("Command", command, [clipped(command, _LONGEST_TEXT)])
    grouped: dict[str, list[str]] = {kind: [] for kind in KINDS}
    for (kind, name), value in describe(run).items():
        if kind != "command":
            grouped[kind].append(f"{name} {value}")
    yield Facts([(kind, " · ".join(settings)) for kind, settings in grouped.items() if settings])
