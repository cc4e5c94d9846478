"""The errors that a card reports while it is watched: Xids, and uncorrected ECC errors."""

from typing import Any, Final

from gpuwatch.records.structs import CLEAN_UP_XID
from gpuwatch.sampling.gpu.keeping import ErrorCount
from gpuwatch.sampling.gpu.missing import NOT_SUPPORTED
from gpuwatch.sampling.gpu.nvidia.nvml import NvmlCalls, pynvml

_XID_EVENT: Final = 0x8
_WHOLE_CARD: Final = 0xFFFFFFFF
_KEPT_XIDS: Final = 8
_MOST_EVENTS_AT_ONCE: Final = 256  # clean-up comes in bursts, and the next fault waits behind it


class Errors:
    def __init__(self, calls: NvmlCalls) -> None:
        self.xids: list[int] = []  # oldest first. Samples share the list, so it is never changed.
        self.ecc = ErrorCount()
        self._calls = calls
        self._events: Any = None

    def count_ecc(self, card: Any) -> int | None:
        """Returns uncorrected errors since the driver loaded."""
        count = self._calls.read("ECC", lambda: pynvml.nvmlDeviceGetTotalEccErrors(card, 1, 0))
        return self.ecc.note(count)

    def collect_xids(self, card: Any, instance: int | None) -> None:
        """Adds the new Xids to `xids`. With a MIG `instance`, those of other ones are left out."""
        if self._events is None and "Xid" not in self._calls.missing:
            self._events = self._calls.read("Xid", lambda: _subscribe(card))
        for _ in range(0 if self._events is None else _MOST_EVENTS_AT_ONCE):
            event = self._calls.probe("event", lambda: pynvml.nvmlEventSetWait_v2(self._events, 0))
            if event is None:
                break
            if instance is None or event.gpuInstanceId in (instance, _WHOLE_CARD):
                self.xids = _with_xid(self.xids, event.eventData)


def _subscribe(card: Any) -> Any:
    if not pynvml.nvmlDeviceGetSupportedEventTypes(card) & _XID_EVENT:
        raise pynvml.NVMLError(NOT_SUPPORTED)
    events = pynvml.nvmlEventSetCreate()
    pynvml.nvmlDeviceRegisterEvents(card, _XID_EVENT, events)
    return events


def _with_xid(earlier: list[int], xid: int) -> list[int]:
    """Adds an Xid. In a full list, clean-up makes room first, then a repeat, then the oldest."""
    if xid == CLEAN_UP_XID and xid in earlier:
        return earlier
    xids = [*earlier, xid]
    if len(xids) > _KEPT_XIDS:
        repeats = (at for at, each in enumerate(xids) if each in xids[:at])
        del xids[xids.index(CLEAN_UP_XID) if CLEAN_UP_XID in xids else next(repeats, 0)]
    return xids
