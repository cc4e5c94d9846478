"""What every page has, and what the pages with a table to sort and filter share."""

import enum
from collections.abc import Sequence
from typing import ClassVar, Final, TypeVar

from gpuwatch_tui.sources.live.watcher import Watcher
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.render.layout import spaced
from gpuwatch_tui.view.render.table import Column
from gpuwatch_tui.view.render.text import FAINT, STRONG, Line, clickable, key_hint

R = TypeVar("R")
Terms = dict[str, str]  # what each key or word means

ROOMY: Final = 100  # cells across


class Movement(enum.Enum):
    """What the wheel does on a page."""

    SCROLL = enum.auto()
    CHOOSE = enum.auto()
    ZOOM = enum.auto()


class Page:
    """Draws what lies between the header and the footer. A page needs a title, a key and `draw`."""

    title: str
    key: str  # A digit makes it a tab in the footer. Any other key also closes it again.
    movement = Movement.SCROLL
    clicks: tuple[str, ...] = ()  # A click on "kind:which" opens the page that has that kind here.
    overridden_keys: tuple[str, ...] = ()  # `press` gets these in place of their usual meaning.
    key_help: ClassVar[Terms] = {}  # what its own keys do
    help_sections: ClassVar[dict[str, Terms]] = {}  # what its figures mean, under headings
    is_always_offered = False  # Its key stands beside `q` in the footer.
    shows_usage = False  # Processes' CPU and memory are read only while such a page is shown.
    is_done = False  # A page sets this to have the view go back to the first page.

    def __init__(self, watcher: Watcher, pages: Sequence["Page"]) -> None:
        self.watcher, self.pages = watcher, pages
        self.position = 0  # This is how far it is scrolled, or which row is chosen.
        self.forget_run()

    @property
    def is_tab(self) -> bool:
        return self.key.isdigit()

    @property
    def wants_every_key(self) -> bool:
        """Whether keys go to `type`, as they do while the user types or answers a question."""
        return False

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        """Returns the page's lines. The model's lock is held, so files are left to `load`."""
        raise NotImplementedError

    def load(self) -> bool:
        """Reads the files that `draw` lacked, without the lock. Returns whether to draw again."""
        return False

    def is_listed(self, scene: Scene, shown: "Page", width: int) -> bool:
        """Whether it has something to show, so that the footer lists its tab."""
        return True

    def hint(self, scene: Scene, shown: "Page") -> Line | None:
        """Returns a key for the footer to offer while another page is shown."""
        return None

    def open(self, key: str, shown: "Page") -> bool:
        """Returns whether a key, pressed on any page, opens this one."""
        if key == self.key and self.movement is Movement.SCROLL:
            self.position = 0
        return key == self.key

    def press(self, key: str) -> None:
        """Takes a key that has no meaning on every page."""

    def type(self, key: str, character: str | None) -> None:
        """Takes a key while `wants_every_key`."""

    def click(self, kind: str, which: str) -> None:
        self.position = int(which)

    def move(self, by: int) -> None:
        self.position = max(0, self.position + by)

    def close(self) -> None:
        """Stops its work in the background, since another page has taken its place."""

    def cancel(self) -> None:
        """Drops a question or a prompt, since the user has clicked on something else."""

    def forget_run(self) -> None:
        """Sets up what the page keeps for one run: at first, and when another run is shown."""

    def scrolled(self, rows: list[R], room: int) -> tuple[list[R], int]:
        """Returns the rows that are in view, and how many lie below them."""
        furthest = max(0, len(rows) - max(1, room))
        self.position = min(self.position, furthest)
        return rows[self.position : self.position + max(1, room)], furthest - self.position


class TablePage(Page):
    """A page whose rows are chosen with the arrows, sorted with `s` and filtered with `/`."""

    movement = Movement.CHOOSE
    order = ""  # the title of the column to sort by
    is_reversed = False
    _titles: Sequence[str] = ()  # of the columns that there was room for
    wanted = ""  # the words that a row must hold
    is_typing = False

    @property
    def wants_every_key(self) -> bool:
        return self.is_typing

    def type(self, key: str, character: str | None) -> None:
        if key in ("enter", "escape"):
            self.is_typing, self.wanted = False, self.wanted if key == "enter" else ""
        elif key == "backspace":
            self.wanted = self.wanted[:-1]
        elif character is not None and character.isprintable():
            self.wanted += character

    def press(self, key: str) -> None:
        if key == "s" and self.order in self._titles:
            self.order, self.is_reversed = following(self._titles, self.order), False
        elif key == "/":
            self.is_typing = True

    def passes_filter(self, text: str) -> bool:
        return all(word in text.lower() for word in self.wanted.lower().split())

    def filter_prompt(self, width: int) -> Line:
        typed: Line = [("/", STRONG), (self.wanted, ""), (" ", "reverse")]
        return spaced([typed, key_hint("enter", "keep"), key_hint("esc", "clear")], width)

    def filter_hint(self) -> Line:
        return key_hint("/", f"filter: {self.wanted}" if self.wanted else "filter")

    def in_order(self, columns: Sequence[Column[R]], rows: list[R]) -> list[R]:
        """Sorts by the chosen column, or else by the first. Unknown values come last."""
        column = next((each for each in columns if each.title == self.order), columns[0])
        self.order, self._titles = column.title, [each.title for each in columns]
        known = [row for row in rows if column.sort_key(row) is not None]
        known.sort(key=column.sort_key, reverse=column.descends != self.is_reversed)
        return known + [row for row in rows if column.sort_key(row) is None]


def following(names: Sequence[str], name: str) -> str:
    """Returns the next of `names`. The first follows the last."""
    return names[(names.index(name) + 1) % len(names)]


def with_more(lines: list[Line], height: int, below: int | None = None) -> list[Line]:
    """Gives the last line to a note that more lies below, which counts the row that it hides."""
    text = "↓ more" if below is None else f"↓ {below + 1:,} more"
    return [*lines[: height - 1], clickable([(text, FAINT)], "pagedown")]
