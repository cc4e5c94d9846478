"""Draws the first frame before Textual is loaded, which takes as long again as all the rest."""

import contextlib
import shutil
import sys
import termios
import tty
from collections.abc import Iterator
from typing import Final

from gpuwatch_tui.view.components.appearance import Appearance
from gpuwatch_tui.view.navigation import Navigation
from gpuwatch_tui.view.render import changes
from gpuwatch_tui.view.render.text import Line

_PATIENCE_S: Final = 0.5  # for the first readings, before a frame is drawn without them
_ENTER: Final = "\x1b[?1049h\x1b[?25l\x1b[?7l"  # the other screen, with no cursor or wrapping
_LEAVE: Final = "\x1b[?7h\x1b[?1049l\x1b[?25h"


@contextlib.contextmanager
def first_frame(navigation: Navigation, appearance: Appearance, note: str) -> Iterator[list[Line]]:
    """Yields the frame that it has drawn. Keys wait, unechoed, for Textual to read them. Textual
    also leaves the other screen, unless an error keeps it from running."""
    modes = termios.tcgetattr(0)
    try:
        _hold_keys()
        navigation.watcher.wait_for_first_look(_PATIENCE_S)
        lines = navigation.draw(*shutil.get_terminal_size(), note)
        sent = list(map(appearance.as_sent, lines))
        try:
            _write(_ENTER + changes.between([[] for _ in sent], sent, appearance.colours))
            yield lines
        except BaseException:
            with contextlib.suppress(OSError):
                _write(_LEAVE)
            raise
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, modes)


def _hold_keys() -> None:
    modes = termios.tcgetattr(0)
    modes[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
    modes[tty.IFLAG] &= ~(termios.ICRNL | termios.IXON)
    termios.tcsetattr(0, termios.TCSANOW, modes)


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
