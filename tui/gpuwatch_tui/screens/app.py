"""The Textual application: it holds what the user has chosen, and redraws when anything changes."""

from typing import ClassVar

from textual import events as textual_events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message

from gpuwatch.records.requests import new_profile_request
from gpuwatch_tui.diagnosis.verdict import Verdict, judge_recent
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import phrases
from gpuwatch_tui.screens import events, evidence, gpus, help, overview, ranks
from gpuwatch_tui.screens.profile import ProfilePage
from gpuwatch_tui.screens.timeframe import Timeframe
from gpuwatch_tui.sources.watcher import Watcher
from gpuwatch_tui.widgets import banner
from gpuwatch_tui.widgets.canvas import Canvas
from gpuwatch_tui.widgets.scene import Scene
from gpuwatch_tui.widgets.text import FAINT, Line, fitted, justified, key_hint, spaced, width_of

_TABS = {"1": "Overview", "2": "GPUs", "3": "Ranks", "4": "Profile", "5": "Events"}
_MARGIN = 1


class Changed(Message):
    pass


def _keys(keys: str, action: str) -> Binding:
    return Binding(keys, action, show=False, priority=True)


class Viewer(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = "Screen { overflow: hidden; background: ansi_default; } Canvas { height: 100%; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        _keys("q", "quit"),
        _keys("ctrl+c", "interrupt"),
        *(_keys(key, f"page('{page}')") for key, page in _TABS.items()),
        _keys("escape", "page('Overview')"),
        _keys("enter", "toggle_page('Findings')"),
        _keys("question_mark,f1", "toggle_page('Help')"),
        _keys("p", "profile"),
        _keys("v", "on_page('v')"),
        _keys("s", "on_page('s')"),
        _keys("slash", "on_page('/')"),
        _keys("left_square_bracket", "on_page('[')"),
        _keys("right_square_bracket", "on_page(']')"),
        _keys("tab", "job(1)"),
        _keys("shift+tab", "job(-1)"),
        _keys("space", "pause"),
        _keys("left,h", "travel(-1)"),
        _keys("right,l", "travel(1)"),
        _keys("home", "start"),
        _keys("end", "present"),
        _keys("plus,equals_sign", "zoom(-1)"),
        _keys("minus", "zoom(1)"),
        _keys("a", "show_all"),
        _keys("up,k", "move(-1)"),
        _keys("down,j", "move(1)"),
        _keys("pageup", "move(-10)"),
        _keys("pagedown", "move(10)"),
    ]

    def __init__(self, watcher: Watcher, waiting_for: str | None = None) -> None:
        # In the constructor: any later, and NO_COLOR gets 24-bit greys.
        super().__init__(ansi_color=True)
        self.canvas = Canvas()
        self._watcher = watcher
        self._waiting_for = waiting_for
        self._page = "Overview"
        self._offset = 0
        self._selected_gpu = 0
        self._profile = ProfilePage()
        self._timeframe = Timeframe()
        self._shown_run: Run | None = None
        self._past: tuple[int, Verdict] | None = None

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        self._watcher.on_change = lambda: self.post_message(Changed())
        self.call_after_refresh(self._redraw)

    def on_resize(self, _: textual_events.Resize) -> None:
        self.call_after_refresh(self._redraw)

    def on_changed(self, _: Changed) -> None:
        self._redraw()

    async def run_action(self, *arguments: object, **options: object) -> bool:
        handled = await super().run_action(*arguments, **options)  # type: ignore[arg-type]
        self._redraw()
        return handled

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action == "interrupt" or not self._profile.is_typing

    def on_key(self, event: textual_events.Key) -> None:
        if self._profile.is_typing:
            self._profile.type(event.key, event.character)
            self._redraw()

    def action_interrupt(self) -> None:
        self.exit()

    def action_profile(self) -> None:
        self.action_page("Profile")
        watcher = self._watcher
        with watcher.lock:
            if watcher.run is None or watcher.verdict is None:
                return
            refusal = phrases.cannot_profile(watcher.run, watcher.verdict, watcher.reachable)
        self._profile.asked(refusal)
        if refusal is None:
            watcher.ask(new_profile_request())

    def action_on_page(self, key: str) -> None:
        if self._page == "Profile":
            self._profile.press(key)

    def action_page(self, page: str) -> None:
        self._page, self._offset = page, 0

    def action_toggle_page(self, page: str) -> None:
        self.action_page("Overview" if self._page == page else page)

    def action_job(self, by: int) -> None:
        self._watcher.switch(by)

    def action_pause(self) -> None:
        self._timeframe.toggle_pause()

    def action_travel(self, direction: int) -> None:
        self._timeframe.scroll(direction)

    def action_start(self) -> None:
        self._timeframe.go_to_start()

    def action_present(self) -> None:
        self._timeframe.cursor_ns = None

    def action_zoom(self, direction: int) -> None:
        self._timeframe.zoom(direction)

    def action_show_all(self) -> None:
        self._timeframe.show_all()

    def action_move(self, by: int) -> None:
        if self._page == "GPUs":
            self._selected_gpu += by
        elif self._page == "Profile":
            self._profile.move(by)
        else:
            self._offset = max(0, self._offset + by)

    def _redraw(self) -> None:
        if self._watcher.error is not None:
            self.exit()
            return
        width, height = self.canvas.size.width - 2 * _MARGIN, self.canvas.size.height - 2
        if width < 1 or height < 1:
            return
        with self._watcher.lock:
            scene = self._scene()
            body = [*self._body(scene, width, height), *[[]] * height][:height]
            lines = [banner.header(scene, width), *body, self._footer(scene, width)]
        self.canvas.show([[(" " * _MARGIN, ""), *fitted(line, width)] for line in lines])

    def _scene(self) -> Scene:
        watcher, now_ns = self._watcher, self._watcher.now_ns()
        run, verdict = watcher.run, watcher.verdict
        if run is not self._shown_run:
            self._shown_run, self._timeframe, self._past = run, Timeframe(), None
            self._profile = ProfilePage()
        frame = self._timeframe
        if run is None:
            hosts = watcher.machine.host.items
            frame.first_ns, frame.last_ns = hosts[0].t_ns if hosts else now_ns, now_ns
        else:
            frame.last_ns, frame.is_live = run.t_ns, run.state == "running"
            if frame.cursor_ns is not None:
                if self._past is None or self._past[0] != frame.cursor_ns:
                    self._past = (frame.cursor_ns, judge_recent(run, frame.cursor_ns))
                verdict = self._past[1]
        jobs = watcher.choices()[:-1]
        return Scene(
            watcher.machine,
            run,
            verdict,
            now_ns,
            frame.end_ns,
            frame.span_ns,
            paused=frame.cursor_ns is not None,
            chosen=watcher.is_pinned,
            position=(jobs.index(watcher.folder) + 1, len(jobs))
            if watcher.folder in jobs
            else (0, 0),
            job_pids={
                pid: entry.name
                for entry in watcher.entries
                if entry.state == "running"
                or (entry.folder == watcher.folder and watcher.is_pinned)
                for pid in entry.pids
            },
            badges=dict(watcher.badges),
        )

    def _body(self, scene: Scene, width: int, height: int) -> list[Line]:
        if self._page == "GPUs":
            return gpus.draw(scene, width, height, self._selected_gpu)
        if self._page == "Profile":
            return self._profile.draw(scene.run, width, height)
        if self._page in ("Ranks", "Events"):
            draw = ranks.draw if self._page == "Ranks" else events.draw
            lines, furthest = draw(scene, width, height, self._offset)
            self._offset = min(self._offset, furthest)
            return lines
        if self._page == "Overview":
            if scene.run is None and (self._waiting_for or not self._watcher.has_looked):
                return [[(f"● {self._waiting_for or 'Reading the recordings'}…", "")]]
            return overview.draw(scene, width, height)
        lines = help.draw(width) if self._page == "Help" else evidence.draw(scene, width)
        self._offset = min(self._offset, max(0, len(lines) - height))
        if len(lines) > self._offset + height:
            return [*lines[self._offset :][: height - 1], [("↓ more", FAINT)]]
        return lines[self._offset :]

    def _footer(self, scene: Scene, width: int) -> Line:
        right = [(" ", ""), *spaced([key_hint("?", "help"), key_hint("q", "quit")], width, gap=2)]
        has_ranks = self._page == "Ranks" or (scene.run is not None and scene.run.world_size > 1)
        tabs = {key: page for key, page in _TABS.items() if has_ranks or page != "Ranks"}
        hints = [key_hint(number, page, page == self._page) for number, page in tabs.items()]
        if self._page in ("Findings", "Help"):
            hints.append(key_hint("esc", "back"))
        elif scene.verdict is not None and (
            scene.verdict.findings or (scene.run and scene.run.error)
        ):
            hints.append(key_hint("enter", "why"))
        if self._watcher.reachable and self._page != "Profile":
            hints.append(key_hint("p", "profile"))
        if len(self._watcher.choices()) > 1:
            hints.append(key_hint("tab", "job"))
        hints += [
            key_hint("space", "resume" if scene.paused else "pause"),
            key_hint("←→", "time"),
            key_hint("+-", "zoom"),
        ]
        return justified(spaced(hints, width - width_of(right), gap=2), right, width)
