"""Reads of one card's files that give `None` instead of raising, and remember why."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import Final, TypeVar

from gpuwatch.sampling.gpu import missing
from gpuwatch.sampling.host import kernel

T = TypeVar("T")

_CODES: Final = {
    errno.EACCES: missing.NO_PERMISSION,
    errno.EINVAL: missing.NOT_SUPPORTED,
    errno.EOPNOTSUPP: missing.NOT_SUPPORTED,
    errno.ENODEV: missing.GPU_IS_LOST,
    # The driver answers with these while it resets a card, or once it has put it to sleep.
    errno.EPERM: missing.ASLEEP_OR_RESETTING,
    errno.EBUSY: missing.ASLEEP_OR_RESETTING,
}
_LARGEST: Final = 1 << 59  # A counter that the firmware does not fill is all ones.


def text_of(path: Path) -> str:
    """Returns a file's text, or nothing if it cannot be read."""
    return kernel.head_or_empty(path).decode(errors="replace").strip()


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def whole_number(text: str) -> int:
    if not 0 <= (number := int(text)) < _LARGEST:
        raise ValueError(f"{number} is no reading")
    return number


def percentage(text: str) -> int:
    if (number := whole_number(text)) > 100:
        raise ValueError(f"{number} is no percentage")
    return number


class CardFiles:
    """`missing` maps each reading that failed to its code."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.missing: dict[str, int] = {}

    def read(self, reading: str, parse: Callable[[str], T], *names: str) -> T | None:
        """Returns what the first of these files holds that can be read and parsed."""
        code = missing.NO_FILE
        for name in names:
            try:
                value = parse(kernel.head(self.folder / name).decode())
            except OSError as error:
                if error.errno != errno.ENOENT:  # An absent file says less than one that fails.
                    code = _CODES.get(error.errno or 0, missing.UNKNOWN)
            except ValueError:
                code = missing.UNREADABLE
            else:
                self.missing.pop(reading, None)
                return value
        self.missing[reading] = code
        return None

    def probe(self, parse: Callable[[str], T], *names: str) -> T | None:
        """Does as `read`, for a figure that is not shown by itself."""
        value = self.read("", parse, *names)
        self.missing.pop("", None)
        return value
