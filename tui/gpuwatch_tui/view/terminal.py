"""Runs the view, and makes sure that it ends when its terminal or its user does."""

import contextlib
import os
import select
import signal
import termios
import threading
import time
from collections.abc import Callable

from gpuwatch_tui import importing
from gpuwatch_tui.outputs.printing import can_draw_unicode
from gpuwatch_tui.sources.live.watcher import Watcher
from gpuwatch_tui.view import opening
from gpuwatch_tui.view.components.appearance import Appearance
from gpuwatch_tui.view.navigation import Navigation
from gpuwatch_tui.view.pacing import Pacer

_OUTPUT = 2  # where Textual draws
_EXIT_TIMEOUT_S = 5.0
_HANG_UP_CHECK_S = 0.5
_CLICKS_AND_WHEEL_ON = b"\x1b[?1000h\x1b[?1006h"
_CLICKS_AND_WHEEL_OFF = b"\x1b[?1006l\x1b[?1000l"


def show(
    watcher: Watcher, waiting_for: str | None, on_hang_up: Callable[[], None], low_bandwidth: bool
) -> int:
    pacer = Pacer(low_bandwidth, _is_stalled)
    navigation, appearance = Navigation(watcher, waiting_for), Appearance(can_draw_unicode())
    modes = termios.tcgetattr(0)

    def leave_at_once(number: int, _: object = None) -> None:
        on_hang_up()
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, modes)
        os._exit(128 + number)  # The terminal is gone or stalled, and writing to it may block.

    def wait_for_hang_up() -> None:
        # When ssh drops without a SIGHUP, Textual would spin on the closed terminal for ever.
        # `poll` could wait for that on Linux, but on macOS it fails at once for a terminal.
        while os.isatty(0):
            time.sleep(_HANG_UP_CHECK_S)
        leave_at_once(signal.SIGHUP)

    def leave(number: int, _: object) -> None:
        # The deadline is not kept on Textual's loop, which may be blocked on a stalled link.
        deadline = threading.Timer(_EXIT_TIMEOUT_S, leave_at_once, [number])
        deadline.daemon = True
        deadline.start()
        navigation.quit()

    earlier = signal.signal(signal.SIGTERM, leave)
    signal.signal(signal.SIGHUP, leave_at_once)
    threading.Thread(target=wait_for_hang_up, daemon=True).start()
    # Textual's own switch for the mouse reports every movement, which floods a slow link.
    os.write(_OUTPUT, _CLICKS_AND_WHEEL_ON)
    try:
        with opening.first_frame(navigation, appearance, pacer.note) as drawn:
            with importing.without_collections():
                from gpuwatch_tui.view import app

            return app.run(navigation, pacer, appearance, drawn)
    finally:
        signal.signal(signal.SIGTERM, earlier)
        with contextlib.suppress(OSError):
            os.write(_OUTPUT, _CLICKS_AND_WHEEL_OFF)


def _is_stalled() -> bool:
    return not select.select([], [_OUTPUT], [], 0)[1]
