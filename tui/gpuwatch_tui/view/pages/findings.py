"""Every finding in full: its evidence, its stacks, and the source around the line to blame."""

import os
import threading
import time
import tokenize
from itertools import islice
from typing import ClassVar

from gpuwatch.records import tracebacks
from gpuwatch.records.structs import Place
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import all_clear, death, phrases
from gpuwatch_tui.view.components import panels, phases
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import Page, with_more
from gpuwatch_tui.view.render.layout import paragraph
from gpuwatch_tui.view.render.text import FAINT, STRONG, TROUBLE, WARNING, Line, key_hint

_LINES_AROUND = 4
_READ_TIMEOUT_S = 2.0
_LARGEST_SOURCE_BYTES = 4 << 20


class FindingsPage(Page):
    title = "Findings"
    key = "enter"
    key_help: ClassVar = {key: "the findings in full, with evidence and source; esc goes back"}

    def forget_run(self) -> None:
        self._sources: dict[Place, list[Line]] = {}
        self._readers: list[threading.Thread] = []  # `load` has yet to start these.

    def hint(self, scene: Scene, shown: Page) -> Line | None:
        has_any = scene.verdict is not None and (scene.verdict.findings or scene.error)
        return key_hint(self.key, "why") if has_any and shown.is_tab else None

    def load(self) -> bool:
        readers, self._readers = self._readers, []
        deadline = time.monotonic() + _READ_TIMEOUT_S
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join(deadline - time.monotonic())
        return bool(readers)

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        run, verdict = scene.run, scene.verdict
        if run is None or verdict is None:
            return panels.no_job("Findings come", scene, width, height)
        lines: list[Line] = []
        if verdict.judged:
            judged = units.duration(verdict.windows[0].seconds)
            span = "all" if scene.is_whole_run else "the last"
            lines.append([(f"Judged on {span} {judged} of training", FAINT)])
        if (ending := scene.death) is not None:
            lines += [[], *self._death(ending, run, width)]
        for finding in death.other_findings(ending, verdict):
            lines += [[], *self._finding(finding, run, width)]
        if not verdict.findings and not scene.error:
            clear = all_clear.of(verdict, run)
            lines += [[], *paragraph(clear.headline, width)]
            for sentence in clear.grounds:
                lines += paragraph(sentence, width, first="  ")
        for note in phrases.caveats(run):
            lines += [[], *paragraph(note, width, first="● ")]
        lines, below = self.scrolled(lines, height)
        if below:
            return with_more(lines, height)
        return panels.with_phases(lines, scene, width, height)

    def _death(self, ending: death.Death, run: Run, width: int) -> list[Line]:
        cause = ending.finding
        words = run.culprit.last_words or (run.error if cause else None) or ""
        lines = paragraph(ending.headline, width, TROUBLE, "▲ ")
        for detail in ending.details:
            lines += paragraph(detail, width, first="  ")
        place = cause.place if cause else tracebacks.own_place(words)
        lines += self._grounds(cause.evidence if cause else [], place, run, width)
        for entry in tracebacks.entries(f"\n{words}" if words else ""):
            style = STRONG if entry.place and not entry.place.library else ""
            for line in entry.lines:
                indent = " " * min(width // 2, 2 + len(line) - len(line.lstrip()))
                lines += paragraph(line.lstrip(), width, style, first=indent) or [[]]
        return lines

    def _grounds(
        self, evidence: list[str], place: Place | None, run: Run, width: int
    ) -> list[Line]:
        lines = [line for fact in evidence for line in paragraph(fact, width, first="  · ")]
        if place is not None:
            lines += [[], [(f"  {_from_the_jobs_folder(place.file, run)}", FAINT)]]
            lines += self._source(place, run.started_unix_s)
        return lines

    def _finding(self, finding: Finding, run: Run, width: int) -> list[Line]:
        style = TROUBLE if finding.urgent else WARNING
        lines = paragraph(phrases.summary(finding, run), width, style, "▲ ")
        lines += paragraph(phrases.advice(finding), width, first="  ")
        lines += self._grounds(finding.evidence, finding.place, run, width)
        for stack in finding.stacks:
            lines += [[], *phases.stack_of(stack, width)]
        return lines

    def _source(self, place: Place, started_unix_s: float) -> list[Line]:
        """Returns the lines around a place, or a note until `load` has got them. Each is read on a
        thread of its own, since a read from a dead mount never returns."""
        sources = self._sources

        def read() -> None:
            sources[place] = _read(place, started_unix_s)

        if place not in sources:
            sources[place] = [[("  Its disk has not answered yet.", FAINT)]]
            self._readers.append(threading.Thread(target=read, daemon=True))
        return sources[place]


def _from_the_jobs_folder(file: str, run: Run) -> str:
    environment = run.lead.environment
    if environment is None or not environment.directory:
        return file
    return file.removeprefix(f"{environment.directory}/")


def _read(place: Place, started_unix_s: float) -> list[Line]:
    lines: list[Line] = []
    first = max(1, place.line - _LINES_AROUND)
    try:
        status = os.stat(place.file)
        if not os.path.isfile(place.file) or status.st_size > _LARGEST_SOURCE_BYTES:
            raise OSError
        with tokenize.open(place.file) as file:
            source = list(islice(file, first - 1, place.line + _LINES_AROUND))
    except (OSError, SyntaxError, ValueError):
        return [[("  The file cannot be read from here.", FAINT)]]
    if status.st_mtime > started_unix_s:
        note = "  It has changed since the job started, so its lines may have moved."
        lines.append([(note, WARNING)])
    for number, text in enumerate(source, first):
        mark, style = ("›", STRONG) if number == place.line else (" ", "")
        margin = (f"  {mark}{number:>5} │ ", style or FAINT)
        lines.append([margin, (text.rstrip().expandtabs(4), style)])
    return lines
