"""What the user has chosen, what each key does to it, and the whole screen that results."""

import pkgutil
from collections.abc import Callable
from typing import Final

from gpuwatch_tui.diagnosis.verdict import judge_recent
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.sources.live.watcher import PERIOD_S, Moment, Watcher
from gpuwatch_tui.view import footer, pages
from gpuwatch_tui.view.components import banner
from gpuwatch_tui.view.components.frame_cache import FrameCache
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import ROOMY, Movement, Page
from gpuwatch_tui.view.render.layout import fitted, to_height
from gpuwatch_tui.view.render.text import Line
from gpuwatch_tui.view.timeframe import Timeframe

_MOVES: Final = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -10, "pagedown": 10}
_MOVES_TO_ENDS: Final = {"g": -(1 << 30), "G": 1 << 30}
_INTERVALS_S: Final = (1, 2, 5, 10, 30)
_MARGIN: Final = 1


class Navigation:
    def __init__(self, watcher: Watcher, waiting_for: str | None = None) -> None:
        self.watcher = watcher
        self.has_quit = False
        self.on_quit: Callable[[], object] = lambda: None
        # With many ranks, `draw` raises `FrameNotWantedError` soon after this turns false.
        self.is_frame_wanted: Callable[[], bool] = lambda: True
        self._waiting_for = waiting_for
        self._pages: list[Page] = []
        for name in pages.PAGES:
            page_class = pkgutil.resolve_name(f"{pages.__name__}.{name}")
            self._pages.append(page_class(watcher, self._pages))
        self._shown = self._home = self._pages[0]
        self._timeframe = Timeframe()
        self._shown_run: Run | None = None
        self._past: Moment | None = None
        self._caches: dict[int | None, FrameCache] = {}  # by the moment; None is the present
        self._intervals_s = sorted({*_INTERVALS_S, watcher.interval_s})
        self._shows_interval = watcher.interval_s != PERIOD_S

    def quit(self) -> None:
        """Ends the view from a signal's handler, whether or not Textual has started."""
        self.has_quit = True
        self.on_quit()

    def urgent_state(self) -> object:
        """Returns a value that changes when the screen should be drawn at once."""
        watcher = self.watcher
        with watcher.lock:
            run, verdict, machine = watcher.run, watcher.verdict, watcher.machine
            urgent = [f.kind for f in verdict.findings if f.urgent] if verdict else None
            has_rates = len(machine.host.items) > 1
            heard = (watcher.has_looked, len(machine.gpus), machine.gpu_error, has_rates)
            usage = {each.cores_busy is None for each in machine.usage.values()}
            past_ns = watcher.past and watcher.past.t_ns
            return heard, usage, run and (run.id, run.state), urgent, past_ns

    def press(self, key: str, character: str | None = None) -> None:
        name = character if character and character.isprintable() and key != "space" else key
        if key == "ctrl+c":
            self.has_quit = True
        elif self._shown.wants_every_key:
            self._shown.type(key, character)
        elif name in self._shown.overridden_keys:
            self._shown.press(name)
        elif by := _MOVES.get(name) or _MOVES_TO_ENDS.get(name):
            self._shown.move(by)
        elif not self._timeframe.press(name):
            self._command(name)
        self._leave_if_done()

    def turn_wheel(self, direction: int) -> None:
        if self._shown.movement is Movement.ZOOM:
            self._timeframe.zoom(direction)
        else:
            self._shown.move(direction * (3 if self._shown.movement is Movement.SCROLL else 1))

    def click(self, target: str | None) -> None:
        """Presses the key that was clicked, or gives "kind:which" to the page that takes it."""
        kind, _, which = (target or "").partition(":")
        if taker := next((page for page in self._pages if kind in page.clicks), None):
            for page in self._pages:
                page.cancel()
            self._turn_to(taker)
            taker.click(kind, which)
            self._leave_if_done()
        elif kind:
            self.press(kind)

    def _turn_to(self, page: Page) -> None:
        if page is not self._shown:
            self._shown.close()
        self._shown = page

    def _leave_if_done(self) -> None:
        if self._shown.is_done:
            self._shown.is_done = False
            self._turn_to(self._home)

    def _command(self, key: str) -> None:
        if key == "q":
            self.has_quit = True
        elif key == "escape":
            self._turn_to(self._home)
        elif key == "i":
            longer = (each for each in self._intervals_s if each > self.watcher.interval_s)
            self.watcher.interval_s, self._shows_interval = next(longer, self._intervals_s[0]), True
        elif opened := next((page for page in self._pages if page.open(key, self._shown)), None):
            self._turn_to(self._home if opened is self._shown and not opened.is_tab else opened)
        else:
            self._shown.press(key)

    def draw(self, width: int, height: int, note: str = "") -> list[Line]:
        width, height = width - 2 * _MARGIN, height - 2
        if width < 1 or height < 1:
            return []
        lines = self._frame(width, height, note)
        if self._shown.load():
            lines = self._frame(width, height, note)
        margin = (" " * _MARGIN, "")
        return [[margin, *fitted(line, width), margin] for line in lines]

    @property
    def has_put_off_work(self) -> bool:
        return any(cache.has_old_results for cache in self._caches.values())

    def renew_one_result(self) -> bool:
        """Does a little of the work that the last frame put off. Returns whether there was any."""
        with self.watcher.lock:
            is_same_run = self.watcher.run is self._shown_run
            return is_same_run and any(cache.renew_one() for cache in self._caches.values())

    def _frame(self, width: int, height: int, note: str) -> list[Line]:
        notes = [note] if note else []
        if self._shows_interval or width >= ROOMY:
            notes.append(f"every {self.watcher.interval_s:g} s")
        with self.watcher.lock:
            scene = self._scene()
            if self._past is not None and self._past.t_ns != self._timeframe.cursor_ns:
                notes.append("moving…")
            scene.machine.wants_usage = self._shown.shows_usage
            body = to_height(self._shown.draw(scene, width, height), height)
            keys = footer.draw(scene, self._pages, self._shown, width)
            return [banner.header(scene, width, notes), *body, keys]

    def _scene(self) -> Scene:
        watcher, now_ns = self.watcher, self.watcher.now_ns()
        run, verdict = watcher.run, watcher.verdict
        if run is not self._shown_run:
            self._shown_run, self._timeframe, self._past = run, Timeframe(), None
            self._caches = {}
            for page in self._pages:
                page.forget_run()
        frame = self._timeframe
        if run is None:
            hosts = watcher.machine.host.items
            frame.first_ns, frame.last_ns = hosts[0].t_ns if hosts else now_ns, now_ns
        else:
            frame.last_ns, frame.is_live = run.t_ns, run.state == "running"
            frame.training_ns = run.lead.steps.training_began_ns
            self._past = None if frame.cursor_ns is None else self._moment(run, frame.cursor_ns)
            verdict = self._past.verdict if self._past else verdict
        cache, paused = self._cache_for(run), frame.cursor_ns is not None
        end_ns, span_ns = self._past.t_ns if self._past else frame.end_ns, frame.span_ns
        caches = cache, self._caches.get(None, cache)
        return Scene(watcher, verdict, now_ns, end_ns, span_ns, paused, self._waiting_for, *caches)

    def _cache_for(self, run: Run | None) -> FrameCache:
        """Only many live ranks are worth results that may be a little old."""
        if run is None or not run.has_many_ranks or not self._timeframe.is_live:
            self._caches = {}
            return FrameCache()
        past = self._past  # Just after a pause, it is still the present.
        moment = past.t_ns if past and past.verdict is not self.watcher.verdict else None
        self._caches = {
            each: self._caches.get(each) or FrameCache(lambda: self.is_frame_wanted())
            for each in (None, moment)
        }
        return self._caches[moment]

    def _moment(self, run: Run, t_ns: int) -> Moment:
        """Returns the moment to draw. A key cannot wait for many ranks to be judged, so the watcher
        does that, and meanwhile the screen stays at the moment that it has a verdict for."""
        watcher, drawn = self.watcher, self._past
        if drawn is not None and drawn.t_ns == t_ns:
            return drawn
        if not run.has_many_ranks or watcher.verdict is None:
            return Moment(run, t_ns, judge_recent(run, t_ns))
        if (past := watcher.past) is not None and past.run is run and past.t_ns == t_ns:
            return past
        watcher.judge_past(t_ns)
        return drawn or Moment(run, run.t_ns, watcher.verdict)
