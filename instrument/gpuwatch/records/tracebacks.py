"""Reads the frames of a traceback, as Python or faulthandler writes it, and keeps them whole."""

import re
from typing import Final, NamedTuple

from gpuwatch.records.places import Place

_FRAME: Final = re.compile(r'^([ |]*)File "(.*)", line (\d+),? in (.*)$')
_OURS: Final = re.compile(
    r"/gpuwatch/(probes|timeline|session|sampling|trackers|api\.py)|not counted"
)
_INSTALLED: Final = re.compile(r"-packages/|/lib(64)?/python3[\d.]*t?/|^<")
_NEWEST_FIRST: Final = "(most recent call first)"


class Entry(NamedTuple):
    """A frame with its source, or else one line of other text."""

    lines: list[str]
    place: Place | None = None


def entries(text: str) -> list[Entry]:
    """Splits the text, and leaves out gpuwatch's own frames."""
    found: list[Entry] = []
    source_indent: str | None = None
    for line in text.splitlines():
        if frame := _FRAME.match(line):
            file, source_indent = frame[2], f"{frame[1]}  "
            place = Place(file, int(frame[3]), frame[4], _INSTALLED.search(file) is not None)
            found.append(Entry([line], place))
        elif source_indent is not None and line.startswith(source_indent):
            found[-1].lines.append(line)
        else:
            source_indent = None
            found.append(Entry([line]))
    return [entry for entry in found if not (entry.place and _OURS.search(entry.place.file))]


def text_of(parts: list[Entry]) -> str:
    return "\n".join(line for entry in parts for line in entry.lines)


def places(text: str) -> list[Place]:
    """Returns the frames that led to the end, outermost first. A worker's traceback is part of the
    error's message, so its frames come last, as if they had been called."""
    parts = entries(text)
    headings = [at for at, entry in enumerate(parts) if _NEWEST_FIRST in entry.lines[0]]
    if not headings:
        starts = [at for at, each in enumerate(parts) if each.lines[0].startswith("Traceback (")]
        last = [entry.place for entry in parts[max(starts, default=0) :] if entry.place]
        return last if any(not place.library for place in last) else _all_places(parts) or last
    current = [at for at in headings if parts[at].lines[0].startswith("Current thread")]
    start = (current or headings)[0]
    end = next((at for at in headings if at > start), len(parts))
    return _all_places(parts[start:end])[::-1]


def _all_places(parts: list[Entry]) -> list[Place]:
    return [entry.place for entry in parts if entry.place]


def own_place(text: str) -> Place | None:
    """Returns the script's own innermost frame, or else the innermost of all."""
    found = places(text)
    return next(reversed([place for place in found if not place.library] or found), None)


def shortened(text: str, most_frames: int) -> str:
    """Keeps the script's own innermost frames, and the last few. It says where others stood."""
    parts = entries(text)
    frames = [at for at, entry in enumerate(parts) if entry.place]
    if _NEWEST_FIRST in text:
        frames.reverse()
    own = [at for at in frames if (place := parts[at].place) and not place.library]
    kept = set(own[-max(1, most_frames - most_frames // 3) :])
    kept |= set([at for at in frames if at not in kept][::-1][: most_frames - len(kept)])
    shown: list[Entry] = []
    left_out = 0
    for at, entry in enumerate([*parts, Entry([])]):
        if entry.place and at not in kept:
            left_out += 1
            continue
        if left_out:
            shown.append(Entry([f"  … {left_out} frame{'s' if left_out > 1 else ''}"]))
        shown.append(entry)
        left_out = 0
    return text_of(shown)
