"""A deadlock of two real ranks, in the view, in `--on-alert` and in the script's W&B run."""

import json
import shlex

import pytest

from support.box import GPUWATCH, TORCH_PRELUDE, wait_for
from support.forked_ranks import FORKED_GROUP

SCRIPT = """
    if not rank:
        import wandb
        wandb.init()
    dist.barrier()
    for _ in range(9): gpuwatch.step()
    with gpuwatch.phase("eval"):
        if rank: dist.barrier()  # barrier
        else: dist.all_reduce(torch.ones(3))  # sum
"""


@pytest.mark.system
def test_a_deadlock_in_validation_is_on_screen_and_alerts_once_in_each_place(box, server):
    log = box.folder / "alerts"
    box.start(*GPUWATCH, "--plain", "--on-alert", f"cat >> {shlex.quote(str(log))}")
    view = box.terminal(size=(160, 40))
    box.start_python(SCRIPT, prelude=TORCH_PRELUDE + FORKED_GROUP, GLOO_SOCKET_IFNAME="lo")
    said = (
        f"rank 0 is in all_reduce at train.py:{box.line('# sum')}, "
        f"but rank 1 is in barrier at train.py:{box.line('# barrier')}"
    )
    view.wait_for("stuck", said)
    view.press("3")
    view.wait_for("blocks the others  in all_reduce, at", "in barrier, at")
    wait_for(lambda: server.alerts and log.exists() and log.read_text(), "both alerts")
    [sent], [line] = server.alerts, log.read_text().splitlines()
    assert f"Deadlock: {said}" in sent["text"] and said in json.loads(line)["summary"]
