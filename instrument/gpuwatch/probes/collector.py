"""Times garbage collection. On whichever thread it runs, it holds the GIL against training."""

import gc
from collections import deque
from functools import partial
from time import perf_counter_ns

# The start and the end of each collection, in turn. The timeline takes them from here.
stamps: deque[int] = deque(maxlen=1 << 16)


class _Stamper:
    # Gives "", because formatting anything but a string checks for signals too.
    now = property(
        partial(next, map({None: ""}.get, map(stamps.append, iter(perf_counter_ns, None))))
    )


def install() -> None:
    """The callback is `stamps.append(perf_counter_ns())`, put together from parts written in C.

    It must run no bytecode. A signal that arrives during a collection would have its handler run
    inside the callback, where Python discards exceptions, and Ctrl-C would be lost.
    """
    gc.callbacks.append(partial("{0.now}".format, _Stamper()))
