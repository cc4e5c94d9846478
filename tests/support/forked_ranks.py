"""Two ranks from one import of torch, where torchrun takes three."""

from gpuwatch_tui.diagnosis.verdict import judge_recent
from gpuwatch_tui.sources.live.follower import load

IMPORTS = """
import torch.distributed as dist, torch._dynamo
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
"""
FORKED_GROUP = f"""{IMPORTS}
rank = int(os.fork() == 0)
dist.init_process_group("gloo", "file://" + os.path.abspath("group"), rank=rank, world_size=2)
"""
# For a script: `waited(3)` says whether rank 0 has waited that long at the line with a marker.
WAITED = """
def waited(seconds, marker):
    from pathlib import Path
    from gpuwatch_tui.sources.live.follower import load
    lines = Path(sys.argv[0]).read_text().splitlines()
    for folder in Path(os.environ["GPUWATCH_DIR"]).iterdir():
        record = load(folder).process(0).standstills.latest
        if record and record.waits and record.still_ns > seconds * 1e9:
            return any(lines[call.place.line - 1].endswith(marker) for call in record.unfinished)
def hold_up(marker):
    while rank and not waited(0, marker): time.sleep(0.3)
"""


def recorded_run(box):
    [folder] = box.runs.iterdir()
    return load(folder)


def calls_waited_in(run):
    records = run.lead.standstills.items
    return [record.unfinished[0] for record in records if record.waits and record.unfinished]


def was_ever_stuck(run):
    return any(judge_recent(run, now.t_ns).standstill for now in run.lead.progress.items)
