"""The top of every screen: which job this is, what is wrong with it, and what to do."""

import weakref
from typing import cast

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.verdict import Verdict, judge_gpu
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import all_clear, death, phrases
from gpuwatch_tui.outputs.printing import clipped
from gpuwatch_tui.trackers import live
from gpuwatch_tui.trackers.wandb import status
from gpuwatch_tui.view.components.frame_cache import per_verdict
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.render.layout import justified, paragraph, spaced, to_height, width_of
from gpuwatch_tui.view.render.text import FAINT, GOOD, STRONG, TROUBLE, WARNING, Line, clickable

_STALE_S = 2.5
_ROOM_FOR_KEYS = 96
_STARTING = "Pace and findings follow the first step."


def header(scene: Scene, width: int, notes: list[str]) -> Line:
    run = scene.run
    right: Line = [(" PAUSED ", "reverse")] if scene.paused else []
    badges = [badge for name, badge in scene.badges.items() if name != live.NOTE]
    if run is not None and (state := status.own_state(run)):
        badges.insert(0, (f"W&B {state}", state == "failing"))
    if run is not None and (loaded := run.loaded) < 1:
        badges.append((f"history {int(100 * loaded)}% read", True))
    for text, is_trouble in [*badges, *((note, False) for note in notes)]:
        right.append((f"  {clipped(text, width // 2)}", WARNING if is_trouble else FAINT))
    running = [entry for entry in scene.watcher.entries if entry.state == "running"]
    if others := sum(entry.folder != scene.watcher.folder for entry in running):
        right += clickable([(f"  +{others} running", FAINT)], "tab")
    if run is None:
        names = dict.fromkeys(track.sample.name for track in scene.gpus if track.sample.name)
        parts = [[(scene.machine.name, STRONG)], *([(name, FAINT)] for name in names)]
    else:
        parts = [[(clipped(run.name, width // 3), STRONG)], *_run_status(scene, run)]
    return justified(spaced(parts, width - width_of(right)), right, width)


def _run_status(scene: Scene, run: Run) -> list[Line]:
    stuck, state = scene.hang is not None, scene.state or ""
    style = {"running": "" if stuck else GOOD, "finished": ""}.get(state, TROUBLE)
    when = units.elapsed(run.t_ns / 1e9)
    if scene.paused:
        when = f"{units.elapsed(scene.end_ns / 1e9)} of {when}"
    parts = [[(state, style), (f" {when}", "")], [("step ", FAINT), (f"{scene.steps:,}", "")]]
    if stuck and state == "running":
        parts.append([("stuck", TROUBLE)])
    if state == "running" and not scene.paused and run.lead.liveness.silent_s > _STALE_S:
        parts.append([(f"last heard {units.elapsed(run.lead.liveness.silent_s)} ago", WARNING)])
    if not scene.is_whole_run and (doing := phrases.activity(run.lead, scene.end_ns)):
        parts.append([(doing, "italic")])
    if run.world_size > 1:
        parts.append([(f"{run.world_size:,} ranks", "")])
    return [*parts, [(run.id, FAINT)]]


def headline(scene: Scene, width: int, height: int) -> list[Line]:
    """Says what is wrong and what to do, in at least two lines and at most `height`."""
    if scene.run is None or scene.verdict is None:
        lines = _no_job(scene, width)
    else:
        found = _diagnosis(scene, scene.run, scene.verdict, width, height)
        if width < _ROOM_FOR_KEYS and (scene.verdict.findings or scene.error):
            _offer_details(found[:height], width)
        lines = [clickable(line, "enter") for line in found]
    return to_height(lines, max(2, min(height, len(lines))))


def _offer_details(lines: list[Line], width: int) -> None:
    """A narrow footer has room only for the pages, so the key goes on a line that has room."""
    hint: Line = [("  enter", STRONG), (" why", FAINT)]
    for line in reversed(lines):
        if width_of(line) + width_of(hint) <= width:
            line[:] = justified(line, hint, width)
            return


def above_table(scene: Scene, width: int, height: int) -> list[Line]:
    """Returns a short headline and a blank line, if a page of this height has room for them."""
    return [*headline(scene, width, 3), []] if height > 14 else []


def _no_job(scene: Scene, width: int) -> list[Line]:
    lines: list[Line] = [
        [("No job. To watch a training script, add: ", ""), (phrases.ADD_THE_LINE, STRONG)],
        [("Or run it with gpuwatch run -- python train.py, or try gpuwatch demo.", FAINT)],
    ]
    if width_of(lines[0]) > width:
        lines = [lines[0][:1], lines[0][1:]]
    for track in scene.gpus:
        if faults := judge_gpu(track.sample):
            return [[(f"▲ {faults[0].summary}. ", TROUBLE), (faults[0].advice, "")], lines[0]]
    return lines


def _diagnosis(scene: Scene, run: Run, verdict: Verdict, width: int, height: int) -> list[Line]:
    others = list(verdict.findings)
    grounds: list[Line] = []
    if (ending := scene.death) is not None:
        others = death.other_findings(ending, verdict)
        lines = paragraph(ending.headline, width, TROUBLE, "▲ ", most=2)
        lines += paragraph(" ".join(ending.details), width, "", "  ", max(1, height - len(lines)))
    elif others:
        first = others.pop(0)
        summary = phrases.summary(first, run)
        # The advice always gets a line.
        lines = paragraph(summary, width, _style(first), "▲ ", max(1, height - 1))
        lines += paragraph(phrases.advice(first), width, "", "  ", max(1, height - len(lines)))
    else:
        clear = _all_clear(verdict, weakref.ref(run))
        mark, style = ("✓ ", GOOD) if clear.standing is all_clear.Standing.HEALTHY else ("● ", "")
        lines = paragraph(clear.headline, width, style, mark, height)
        # The bar of phases is in sight, so the sentence on where the time goes is left out.
        for sentence in clear.grounds[1:]:
            grounds += paragraph(sentence, width, FAINT, "  ", most=1)
        if scene.state == "running" and not scene.steps:
            lines += paragraph(_STARTING, width, FAINT, "  ")
    rest: list[Line] = [[("▲ ", _style(f)), (phrases.summary(f, run), "")] for f in others]
    notes = [*scene.run_cache.get("caveats", lambda: phrases.caveats(run)), status.own_link(run)]
    tracker_note, is_trouble = scene.badges.get(live.NOTE, ("", False))
    if is_trouble:
        rest = paragraph(tracker_note, width, WARNING, "▲ ") + rest
    else:
        notes.append(tracker_note)
    rest += [[(f"● {note}", FAINT)] for note in notes if note]
    room = height - len(lines)
    if len(rest) > room > 0:
        rest[room - 1] = justified(rest[room - 1], [(f"  +{len(rest) - room}", FAINT)], width)
    return lines + grounds[: max(0, room - len(rest))] + rest


@per_verdict
def _all_clear(verdict: Verdict, run: weakref.ref[Run]) -> all_clear.AllClear:
    """The cache keeps its arguments, and must not keep a run that is no longer shown."""
    return all_clear.of(verdict, cast(Run, run()))


def _style(finding: Finding) -> str:
    return TROUBLE if finding.urgent else WARNING
