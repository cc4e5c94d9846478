"""The one way in which the shim starts a thread."""

import signal
import threading
from collections.abc import Callable

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def start_daemon(name: str, work: Callable[[], object]) -> threading.Thread:
    """It never holds up exit, and takes none of the signals that are meant for the script."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        work()

    thread = threading.Thread(target=run, name=f"gpuwatch {name}", daemon=True)
    thread.start()
    return thread
