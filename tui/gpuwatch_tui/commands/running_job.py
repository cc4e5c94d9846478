"""Opens the job that a command will ask something of."""

import contextlib
from collections.abc import Iterator

from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs.progress import ProgressLine
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.journal.folders import no_whole_record
from gpuwatch_tui.sources.journal.sampling import DETAIL
from gpuwatch_tui.sources.live.follower import Follower


@contextlib.contextmanager
def running_job(wanted: str | None) -> Iterator[Follower]:
    """Yields a follower of that job. With no name, it prefers a job that is running."""
    catalog, progress = Catalog(), ProgressLine()
    running = [] if wanted else [e.folder for e in catalog.entries() if e.state == "running"]
    folder = running[0] if running else catalog.find(wanted)
    with contextlib.closing(Follower(folder, depth=DETAIL, on_progress=progress.show)) as follower:
        with progress:
            follower.poll()
        job = follower.run
        if not job.ranks:
            raise no_whole_record(folder)
        if job.state != "running":
            raise UsageError(
                f"{job.name} is {job.state}, and only a running job can be asked. "
                "`gpuwatch report` shows how it ended."
            )
        if not follower.reachable:
            raise UsageError(
                f"{job.name} has no socket on this machine: run this where the job runs"
            )
        yield follower
