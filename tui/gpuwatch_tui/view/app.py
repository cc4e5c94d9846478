"""The Textual application: it passes keys and clicks to the pages, and draws them in time."""

import asyncio
import contextlib
import shutil
import sys
import time

from textual import events
from textual.app import App, ComposeResult
from textual.geometry import Size
from textual.message import Message

from gpuwatch_tui.view import textual_internals
from gpuwatch_tui.view.canvas import Canvas
from gpuwatch_tui.view.components.appearance import Appearance
from gpuwatch_tui.view.components.frame_cache import FrameNotWantedError
from gpuwatch_tui.view.navigation import Navigation
from gpuwatch_tui.view.pacing import Pacer
from gpuwatch_tui.view.render.text import Line

_LEFT_BUTTON = 1
_SWITCH_INTERVAL_S = 0.001
_RENEWAL_GAP_S = 0.03


class Changed(Message):
    """Tells the application that the watcher has new readings."""


class Viewer(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = "Screen { overflow: hidden; background: ansi_default; } Canvas { height: 100%; }"

    def __init__(self, navigation: Navigation, pacer: Pacer, canvas: Canvas) -> None:
        # If this is set any later, NO_COLOR gets 24-bit greys.
        super().__init__(ansi_color=True)
        self.canvas = canvas
        self._navigation = navigation
        self._pacer = pacer
        self._renewal: asyncio.TimerHandle | None = None

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        loop = asyncio.get_running_loop()
        self._navigation.on_quit = lambda: loop.is_closed() or loop.call_soon_threadsafe(self.exit)
        self._navigation.watcher.on_change = lambda: self.post_message(Changed())
        self.call_after_refresh(self._redraw)

    def on_resize(self, _: events.Resize) -> None:
        self.canvas.forget()
        self.call_after_refresh(self._redraw)

    def on_changed(self, _: Changed) -> None:
        has_failed = self._navigation.watcher.error is not None
        if has_failed or self._pacer.is_due(self._navigation.urgent_state()):
            self._redraw_unless_a_key_comes()

    def _redraw_unless_a_key_comes(self) -> None:
        began_s = time.monotonic()
        self._navigation.is_frame_wanted = lambda: textual_internals.last_input_s() < began_s
        with contextlib.suppress(FrameNotWantedError):
            self._redraw()
        self._navigation.is_frame_wanted = lambda: True

    async def on_event(self, event: events.Event) -> None:
        """Takes input here, in the order that it came: there is no focus for it to go to."""
        if isinstance(event, events.Key):
            self._navigation.press(event.key, event.character)
        elif isinstance(event, events.MouseScrollUp | events.MouseScrollDown):
            self._navigation.turn_wheel(-1 if isinstance(event, events.MouseScrollUp) else 1)
        elif isinstance(event, events.MouseDown) and event.button == _LEFT_BUTTON:
            self._navigation.click(self.canvas.target_at(event.screen_x, event.screen_y))
        else:
            if isinstance(event, events.Resize) and not self.is_headless:
                event = _up_to_date(event)
            if not isinstance(event, events.MouseEvent):
                await super().on_event(event)
            return
        self._pacer.note_input()
        self._redraw()

    def _redraw(self) -> None:
        if self._navigation.has_quit or self._navigation.watcher.error is not None:
            self.exit()
        elif self.canvas.size.area:
            with self._navigation.watcher.giving_way():
                lines = self._navigation.draw(*self.canvas.size, self._pacer.note)
                changes = self.canvas.show(lines)
            textual_internals.write(self, changes)
            self._pacer.drew(len(changes.encode()), self._navigation.watcher.interval_s)
            self._renew_soon()
        else:  # A key has come before the layout, and the next acts on the rows as last drawn.
            self._navigation.draw(*shutil.get_terminal_size(), self._pacer.note)

    def _renew_soon(self) -> None:
        """Leaves a gap before each piece of the work that a frame put off, for keys to get in."""
        if self._renewal is not None:
            self._renewal.cancel()
        if self._navigation.has_put_off_work:
            loop = asyncio.get_running_loop()
            self._renewal = loop.call_later(_RENEWAL_GAP_S, self.call_later, self._renew)

    def _renew(self) -> None:
        with self._navigation.watcher.giving_way():
            if self._navigation.renew_one_result():
                self._renew_soon()


def run(navigation: Navigation, pacer: Pacer, appearance: Appearance, drawn: list[Line]) -> int:
    """Takes over from the first frame, until the view is quit. Returns the exit code."""
    viewer = Viewer(navigation, pacer, Canvas(appearance, drawn))
    # A key passes through three threads. While a large run is read, each of their system calls
    # waits this long for the interpreter, which is 5 ms by default.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    textual_internals.patch_input()
    textual_internals.stay_on_the_other_screen()
    asyncio.run(viewer.run_async(mouse=False))
    return viewer.return_code or 0


def _up_to_date(event: events.Resize) -> events.Resize:
    """Reads the terminal's size again. Textual reads it in a signal handler, and if the next signal
    interrupts that, as when a window is dragged, the older size arrives last."""
    if event.pixel_size is not None:  # The terminal itself sent this one, in order.
        return event
    size = Size(*shutil.get_terminal_size(event.size))
    return events.Resize(size, size)
