"""Sets of times, as sorted lists of intervals that do not touch."""

from collections.abc import Iterable
from itertools import pairwise

Intervals = list[tuple[int, int]]


def union(intervals: Iterable[tuple[int, int]]) -> Intervals:
    merged: Intervals = []
    for start, end in sorted(intervals):
        if not merged or start > merged[-1][1]:
            merged.append((start, end))
        elif end > merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
    return merged


def gaps(intervals: Intervals) -> Intervals:
    return [(earlier[1], later[0]) for earlier, later in pairwise(intervals)]


def without(intervals: Intervals, removed: Intervals) -> Intervals:
    left: Intervals = []
    at = 0
    for start, end in intervals:
        while at < len(removed) and removed[at][0] < end:
            if removed[at][0] > start:
                left.append((start, removed[at][0]))
            start = max(start, removed[at][1])
            if start > end:
                break
            at += 1
        if start < end:
            left.append((start, end))
    return left


def length(intervals: Intervals) -> int:
    return sum(end - start for start, end in intervals)
