"""All that reaches into Textual's private parts. Check this file when Textual is upgraded."""

import codecs
import functools
import selectors
import time
import types

from textual.app import App
from textual.drivers import linux_driver

_IDLE_S = 1.0
_OTHER_SCREEN = "\x1b[?1049h"


def write(app: App[None], text: str) -> None:
    """Sends text to the terminal, in order with what Textual itself writes."""
    if text and app._driver is not None:
        app._driver.write(text)
        app._driver.flush()


def stay_on_the_other_screen() -> None:
    """The first frame is there already, and to enter it again would clear it."""
    write = linux_driver.LinuxDriver.write

    def write_the_rest(driver: linux_driver.LinuxDriver, data: str) -> None:
        if data != _OTHER_SCREEN:
            write(driver, data)

    linux_driver.LinuxDriver.write = write_the_rest  # type: ignore[assignment,method-assign]


def last_input_s() -> float:
    """Returns when input last came, on the monotonic clock. It may not have been handled yet."""
    return _IdleSelector.last_input_s


def patch_input() -> None:
    # A Latin-1 key, or an old terminal's click, is not UTF-8, and Textual would die of it.
    vars(linux_driver)["getincrementaldecoder"] = lambda encoding: functools.partial(
        codecs.getincrementaldecoder(encoding), errors="replace"
    )
    # Textual looks for input ten times a second, which costs half as much as drawing does.
    members = vars(selectors) | {"SelectSelector": _IdleSelector}
    vars(linux_driver)["selectors"] = types.SimpleNamespace(**members)


class _IdleSelector(selectors.SelectSelector):
    """Waits longer while no key comes. Input still wakes it at once: the short timeout only serves
    a lone escape, and quitting, which both follow a key."""

    last_input_s = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        is_idle = self.get_map() and time.monotonic() - self.last_input_s > _IDLE_S
        if events := super().select(_IDLE_S if is_idle else timeout):
            _IdleSelector.last_input_s = time.monotonic()
        return events
