"""The last line: the pages that have something to show, and as many keys as fit."""

from collections.abc import Sequence

from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import Page
from gpuwatch_tui.view.render.layout import justified, spaced, width_of
from gpuwatch_tui.view.render.text import Line, key_hint


def draw(scene: Scene, pages: Sequence[Page], shown: Page, width: int) -> Line:
    always = [key_hint(page.key, page.title.lower()) for page in pages if page.is_always_offered]
    right = [("  ", ""), *spaced([*always, key_hint("q", "quit")], width, gap=2)]
    room = width - width_of(right)
    tabs = [p for p in pages if p.is_tab and (p is shown or p.is_listed(scene, shown, width))]
    hints = [key_hint(page.key, page.title, page is shown) for page in tabs]
    for at in reversed(range(len(tabs))):  # The last pages lose their names first.
        if tabs[at] is not shown and sum(width_of(hint) + 2 for hint in hints) - 2 > room:
            hints[at] = hints[at][:1]
    if not shown.is_tab:
        hints.append(key_hint("esc", "back"))
    # A page that has no tab comes first, since its hint is the only sign of it.
    for page in sorted(pages, key=lambda page: page.is_tab):
        is_reachable = page is not shown and page.key not in shown.overridden_keys
        if is_reachable and (hint := page.hint(scene, shown)):
            hints.append(hint)
    hints.append(key_hint("space", "resume" if scene.paused else "pause"))
    if "left" not in shown.overridden_keys:
        hints.append(key_hint("←→", "time"))
    hints += [key_hint("+-", "zoom"), key_hint("i", "interval")]
    return justified(spaced(hints, room, gap=2), right, width)
