"""The memory that a process has written to, in which a leak shows."""

from pathlib import Path


def anonymous_mib(pid: int | str = "self") -> float:
    """Not its resident size: the kernel drops idle pages of libraries, which would hide growth."""
    rows = (row.split() for row in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(row[1]) for row in rows if row[0] in ("RssAnon:", "VmSwap:")) / 1024
