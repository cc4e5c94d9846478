"""Summaries of profiler traces, as JSON and as text."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

from gpuwatch.records.profiles import FAMILIES, GpuWork
from gpuwatch_tui import units
from gpuwatch_tui.model.profiles import Profile
from gpuwatch_tui.outputs.printing import WIDTH, clipped, table, wrapped

_ROWS: Final = 12
_BAR_WIDTH: Final = 36
_MOST_COLUMNS: Final = 4
_AUTOGRAD: Final = "autograd::engine::evaluate_function: "
_TELLING_ARGUMENT: Final = re.compile(
    r"\w*(?:Functor_\w+|[a-z]Functor|_functor|_kernel_cuda|_kernel_impl|[a-z]Ops?\b)\w*"
)
_GPU_SHARES: Final[dict[str, Callable[[GpuWork], float | None]]] = {
    "GPU busy": lambda gpu: _part(gpu.busy_ns, gpu.span_ns),
    "kernels under 10 µs": lambda gpu: _part(gpu.short_kernels, gpu.launched_kernels),
    "communication overlap": lambda gpu: _part(gpu.overlapped_ns, gpu.communication_ns),
}


def as_object(profile: Profile) -> dict[str, Any]:
    summary, shares = profile.summary, profile.shares()
    on_gpu, utilisation = summary.gpu is not None, profile.flops_utilisation
    return {
        "file": profile.file,
        "rank": profile.rank,
        "first_step": profile.first_step,
        "steps": summary.steps,
        "wall_s": summary.wall_ns / 1e9,
        "flops_per_step": profile.flops_per_step,
        "flops_per_s": profile.flop_per_s,
        "estimated_flops_utilization_pct": None if utilisation is None else 100 * utilisation,
        "operators": [
            {
                "name": operator.name,
                "family": operator.family,
                "calls": operator.calls,
                "self_cpu_s": operator.self_cpu_ns / 1e9,
                "device_s": operator.device_ns / 1e9 if on_gpu else None,
                "allocated_bytes": operator.allocated_bytes if summary.has_allocations else None,
            }
            for operator in summary.operators
        ],
        "families": [
            {
                "name": family.name,
                "self_cpu_s": family.self_cpu_ns / 1e9,
                "device_s": family.device_ns / 1e9 if on_gpu else None,
                "share_pct": 100 * shares[family.name],
            }
            for family in summary.families
        ],
        "gpu": None if summary.gpu is None else _gpu_object(summary.gpu, summary.device),
    }


def _gpu_object(gpu: GpuWork, name: str | None) -> dict[str, Any]:
    return {
        "name": name,
        "events": gpu.events,
        "span_s": gpu.span_ns / 1e9,
        "busy_s": gpu.busy_ns / 1e9,
        "idle_s": (gpu.span_ns - gpu.busy_ns) / 1e9,
        "idle_by_host_activity_s": {doing: ns / 1e9 for doing, ns in gpu.idle_ns.items()},
        "communication_overlap_pct": _part(100 * gpu.overlapped_ns, gpu.communication_ns),
        "short_kernels_pct": _part(100 * gpu.short_kernels, gpu.launched_kernels),
        "fp32_s": gpu.fp32_ns / 1e9,
        "kernels": [
            {"name": k.name, "family": k.family, "calls": k.calls, "total_s": k.total_ns / 1e9}
            for k in gpu.kernels
        ],
        "copies": [
            {"direction": t.direction, "calls": t.calls, "total_s": t.total_ns / 1e9}
            | {"total_bytes": t.total_bytes}
            for t in gpu.transfers
        ],
        "syncs": [
            {"operator": sync.operator, "calls": sync.calls, "waited_s": sync.waited_ns / 1e9}
            for sync in gpu.syncs
        ],
    }


def _part(amount: float, whole: float) -> float | None:
    return amount / whole if whole else None


@functools.lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """A kernel without its namespaces, types and parameters, but with what it computes."""
    if name.startswith(_AUTOGRAD):
        return f"autograd {name.removeprefix(_AUTOGRAD)}"
    if name.startswith("enumerate(DataLoader)"):
        return "DataLoader"
    plain = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    if not (found := re.match(r"(?:\w+::)*(\w+)([<(].*[>)]|<.*)$", plain)):
        return name
    arguments = [each for each in _TELLING_ARGUMENT.findall(found[2]) if "gpu_kernel" not in each]
    if re.fullmatch(r"Kernel\d?|\w*device_kernel", found[1]):  # CUTLASS names all alike
        arguments = re.findall(r"(?:\w+::)*(\w+)", found[2])[:1]
    specific = [each for each in arguments if not re.fullmatch(r"[AB]?(Un|Bin)aryFunctor", each)]
    telling = (specific or arguments)[:1]
    return f"{telling[0]} in {found[1]}" if telling else found[1]


def title(profile: Profile) -> list[str]:
    summary, steps = profile.summary, profile.summary.steps
    parts = [f"rank {profile.rank}"] if profile.rank is not None else []
    if profile.first_step is not None and steps:
        last = f"–{profile.first_step + steps - 1:,}" if steps > 1 else ""
        parts.append(f"step{'s' * (steps > 1)} {profile.first_step:,}{last}")
    elif steps:
        parts.append(units.count(steps, "step"))
    where = "no GPU work" if summary.gpu is None else summary.device or "on a GPU"
    return [*parts, units.duration(summary.wall_ns / 1e9), where]


def facts(profile: Profile) -> Iterator[tuple[str, str]]:
    """What the tables do not show, each under a label."""
    if (gpu := profile.summary.gpu) is not None:
        yield from _gpu_facts(gpu)
    if profile.flop_per_s is not None:
        text = f"{units.metric(profile.flop_per_s)}FLOP/s"
        if profile.flops_per_step is not None:
            text = f"{units.metric(profile.flops_per_step)}FLOP a step, {text}"
        if profile.flops_utilisation is not None:
            text += f", ~{units.percent(profile.flops_utilisation)} of the card's 16-bit peak"
        yield "Work", text


def _gpu_facts(gpu: GpuWork) -> Iterator[tuple[str, str]]:
    text = f"busy {units.percent(_part(gpu.busy_ns, gpu.span_ns))} of {_time(gpu.span_ns)}"
    if gpu.launched_kernels:
        short = units.percent(gpu.short_kernels / gpu.launched_kernels)
        text += f"; {short} of {units.count(gpu.launched_kernels, 'kernel')} take under 10 µs"
    yield "GPU", text
    if gpu.idle_ns:
        idle_ns = sum(gpu.idle_ns.values())
        doing = [
            f"{what} {units.percent(ns / idle_ns)}"
            for what, ns in gpu.idle_ns.items()
            if ns >= 0.02 * idle_ns
        ]
        yield "Idle", f"{_time(idle_ns)}, with the host in: {', '.join(doing)}"
    if gpu.communication_ns:
        overlap = units.percent(gpu.overlapped_ns / gpu.communication_ns)
        yield "Peers", f"{_time(gpu.communication_ns)} of collectives, {overlap} beside other work"
    if gpu.fp32_ns:
        share = units.percent(min(1.0, gpu.fp32_ns / gpu.busy_ns))
        yield "fp32", f"convolutions and matrix multiplies in fp32 take {share} of the busy time"
    copies = [
        f"{t.direction} {t.calls:,}×, {units.size(t.total_bytes)} in {_time(t.total_ns)}"
        + (f" ({t.pageable_calls:,} not pinned)" if t.pageable_calls else "")
        for t in gpu.transfers
    ]
    if copies:
        yield "Copies", "; ".join(copies)
    syncs = [f"{short_name(s.operator)} {s.calls:,}×, {_time(s.waited_ns)}" for s in gpu.syncs[:4]]
    if syncs:
        yield "Syncs", "; ".join(syncs)


def _time(ns: float) -> str:
    return units.duration(ns / 1e9)


def lines(profiles: Sequence[Profile]) -> Iterator[str]:
    if len(profiles) == 1:
        yield from _alone(profiles[0])
        return
    for number, profile in enumerate(profiles, 1):
        yield from wrapped("   ".join([_file(profile), *title(profile)]), f"{number:<3}")
    for first in range(0, len(profiles), _MOST_COLUMNS):
        yield ""
        yield from _side_by_side(profiles[first : first + _MOST_COLUMNS], first + 1)


def _file(profile: Profile) -> str:
    return os.path.basename(profile.file) if profile.file else "the trace was not kept"


def _alone(profile: Profile) -> Iterator[str]:
    summary, gpu = profile.summary, profile.summary.gpu
    yield from wrapped(_file(profile))
    yield from wrapped("   ".join(title(profile)))
    for label, text in facts(profile):
        yield from wrapped(text, f"{label:8}")
    yield ""
    rows = [("Family", "GPU time" if gpu else "self CPU", "share", "")]
    for family, share in zip(summary.families, profile.shares().values(), strict=True):
        if share:
            spent = _time(family.device_ns if gpu else family.self_cpu_ns)
            rows.append((family.name, spent, units.percent(share), "█" * round(_BAR_WIDTH * share)))
    yield from table(rows, "<>><")
    if summary.operators:
        shown = [True, True, True, gpu is not None, summary.has_allocations]
        cells = [("Operator", "calls", "self CPU", "GPU", "allocated")]
        cells += [
            (
                short_name(each.name),
                f"{each.calls:,}",
                _time(each.self_cpu_ns),
                _time(each.device_ns),
                units.size(each.allocated_bytes),
            )
            for each in summary.operators[:_ROWS]
        ]
        yield ""
        yield from _named_table([[c for c, s in zip(r, shown, strict=True) if s] for r in cells])
    if gpu is not None and gpu.kernels:
        top = [[short_name(k.name), f"{k.calls:,}", _time(k.total_ns)] for k in gpu.kernels[:_ROWS]]
        yield ""
        yield from _named_table([["Kernel", "calls", "GPU"], *top])


def _named_table(rows: list[list[str]]) -> list[str]:
    """The first column gives way to the figures."""
    room = WIDTH - sum(2 + max(map(len, column)) for column in list(zip(*rows, strict=True))[1:])
    fitted = [[clipped(units.printable(name), room), *figures] for name, *figures in rows]
    return table(fitted, "<" + ">" * (len(rows[0]) - 1))


def _side_by_side(profiles: Sequence[Profile], first: int) -> list[str]:
    def row(label: str, cells: Iterable[str]) -> list[str]:
        return [label, *cells]

    gpus = [profile.summary.gpu for profile in profiles]
    rows = [
        row("", (f"{number:>9}" for number in range(first, first + len(profiles)))),
        row("step", (units.duration(p.step_s) for p in profiles)),
    ]
    for label, part in _GPU_SHARES.items():
        parts = [None if gpu is None else part(gpu) for gpu in gpus]
        if any(each is not None for each in parts):
            rows.append(row(label, map(units.percent, parts)))
    for label, values in (
        ("FLOP a step", [profile.flops_per_step for profile in profiles]),
        ("FLOP/s", [profile.flop_per_s for profile in profiles]),
    ):
        if any(values):
            rows.append(row(label, (units.metric(value).strip() for value in values)))
    rows += [row("", [""] * len(profiles))]
    rows.append(row("Share of the time on the", ("GPU" if gpu else "host" for gpu in gpus)))
    shares = [profile.shares() for profile in profiles]
    for family in FAMILIES:
        if any(each.get(family) for each in shares):
            rows.append(row(family, (units.percent(each.get(family, 0)) for each in shares)))
    by_name = [_operator_shares(profile) for profile in profiles]
    names = sorted({*(n for each in by_name for n in each)})
    names.sort(key=lambda name: -max(each.get(name, 0) for each in by_name))
    rows += [row("", [""] * len(profiles))]
    for name in names[:_ROWS]:
        rows.append(row(short_name(name), (units.percent(each.get(name)) for each in by_name)))
    return _named_table(rows)


def _operator_shares(profile: Profile) -> dict[str, float]:
    summary = profile.summary
    total = sum(f.device_ns if summary.gpu else f.self_cpu_ns for f in summary.families) or 1
    return {
        each.name: (each.device_ns if summary.gpu else each.self_cpu_ns) / total
        for each in summary.operators
    }
