"""The keys, and what each figure means. Each page brings its own part."""

from typing import Final

from gpuwatch_tui.outputs.printing import wrapped
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import Movement, Page, Terms, with_more
from gpuwatch_tui.view.render.text import STRONG, Line

_SHARED_KEYS: Final = {
    "space": "pause the screen; recording goes on",
    "← → h l": "go back and on in time; home is the start, and end is now",
    "+ - a": "zoom in, zoom out, show the whole run",
    "↑ ↓ k j": "choose a GPU or a row, or scroll; g is first, and G last",
    "s r /": "sort a table, reverse the processes, filter by words",
}


class HelpPage(Page):
    title = "Help"
    key = "?"
    is_always_offered = True

    def open(self, key: str, shown: Page) -> bool:
        return super().open(self.key if key == "f1" else key, shown)

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        sections = {"Keys": self._keys()}
        for page in self.pages:
            sections |= page.help_sections
        lines: list[Line] = []
        for title, terms in sections.items():
            lines += [[], [(title, STRONG)]]
            for term, meaning in terms.items():
                for number, text in enumerate(wrapped(meaning, width=max(20, width - 17))):
                    lines.append([(f"  {'' if number else term:15}", "cyan"), (text, "")])
        lines, below = self.scrolled(lines, height)
        return with_more(lines, height) if below else lines

    def _keys(self) -> Terms:
        tabs = [page for page in self.pages if page.is_tab]
        zoomed = " and ".join(page.title for page in tabs if page.movement is Movement.ZOOM)
        return {
            f"{tabs[0].key} to {tabs[-1].key}": ", ".join(page.title for page in tabs),
            **dict(each for p in self.pages if not p.is_tab for each in p.key_help.items()),
            **_SHARED_KEYS,
            **dict(sorted(each for page in tabs for each in page.key_help.items())),
            "i": "draw less often: every 1, 2, 5, 10 or 30 s, in turn",
            "mouse": "click a key, a finding, a GPU, a row or a heading. The wheel scrolls, and on "
            f"the {zoomed} zooms. Hold shift to select text",
            "q": "quit; the job does not notice",
        }
