"""Runs the view, and makes sure that it ends when its terminal or its user does."""

import asyncio
import os
import select
import signal
import threading
from collections.abc import Callable

from gpuwatch_tui.screens.app import Viewer
from gpuwatch_tui.sources.watcher import Watcher

_HUNG_UP = 128 + signal.SIGHUP


def show(
    watcher: Watcher, waiting_for: str | None = None, on_hang_up: Callable[[], None] = lambda: None
) -> int:
    viewer = Viewer(watcher, waiting_for)

    def leave_at_once(*_: object) -> None:
        on_hang_up()
        os._exit(_HUNG_UP)  # there is no terminal left to restore, and writing to it may block

    def wait_for_hang_up() -> None:
        # When ssh drops without a SIGHUP, Textual would spin on the closed terminal for ever.
        poller = select.poll()
        poller.register(0, select.POLLHUP)
        poller.poll()
        leave_at_once()

    async def run() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, viewer.exit)
        await viewer.run_async(mouse=False)

    signal.signal(signal.SIGHUP, leave_at_once)
    threading.Thread(target=wait_for_hang_up, daemon=True).start()
    asyncio.run(run())
    return viewer.return_code or 0
