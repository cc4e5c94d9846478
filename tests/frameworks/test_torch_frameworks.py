"""Each framework really trains a tiny model. `own.json` holds what it counted itself."""

import pytest

from gpuwatch_tui.sources.journal.catalog import Catalog

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

COMMON = """
import json, os, time, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
ends = []
def rows(count): return TensorDataset(torch.randn(count, 4), torch.randn(count, 1))
def net(): return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
def save(model, steps):
    gaps = sorted(later - earlier for earlier, later in zip(ends, ends[1:]))
    weights = [p.detach().sum().item() for p in model.parameters()]
    with open("own.json", "w") as file:
        json.dump({"steps": steps, "step_s": gaps and gaps[len(gaps) // 2], "weights": weights}, file)
"""
LIGHTNING = (
    COMMON
    + """
import importlib
L = importlib.import_module(os.environ["PACKAGE"])
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()
    def training_step(self, batch, index):
        loss = (self.net(batch[0]) - batch[1]).pow(2).mean()
        time.sleep(0.03)
        return loss
    def on_train_batch_end(self, *_):
        if not self.trainer.fit_loop._should_accumulate(): ends.append(time.perf_counter())
    def validation_step(self, batch, index):
        time.sleep(0.2)
        self.log("validation", self.net(batch[0]).mean(), sync_dist=True)
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
model, devices = Module(), int(os.environ["DEVICES"])
trainer = L.Trainer(
    max_epochs=3, accumulate_grad_batches=2, logger=False, enable_progress_bar=False,
    accelerator="cpu", devices=devices, strategy="ddp" if devices > 1 else "auto")
trainer.fit(model, DataLoader(rows(170 * devices), 8), DataLoader(rows(40 * devices), 8))
if trainer.is_global_zero: save(model, trainer.global_step)
"""
)
TRAINER = (
    COMMON
    + """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
class Texts(Dataset):
    def __init__(self, count, slow): self.count, self.slow = count, slow
    def __len__(self): return self.count
    def __getitem__(self, index):
        if self.slow: time.sleep(0.01)  # slow
        ids, mask = torch.arange(16) + index % 7, (torch.arange(16) < 5 + index % 9).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids}
class Clock(TrainerCallback):
    def on_step_end(self, *_, **__): ends.append(time.perf_counter())
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=16, n_embd=8, n_layer=1, n_head=1))
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=3, num_train_epochs=2,
    eval_strategy="epoch", save_strategy="epoch", logging_steps=5, report_to=[], disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=Texts(190, True), eval_dataset=Texts(20, False), callbacks=[Clock()])
trainer.train()
save(model, trainer.state.global_step)
"""
)
LOOP = """
    for x, y in loader:
        time.sleep(0.03)
        update((model(x) - y).pow(2).mean())
        ends.append(time.perf_counter())
"""
PLAIN_UPDATE = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def update(loss): optimizer.zero_grad(); loss.backward(); optimizer.step()
"""
ONE_RANK = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""
# name: (the package that it needs, what sets up `model`, `loader` and `update`)
SET_UPS = {
    "accelerate": ("accelerate", """
from accelerate import Accelerator
accelerator, model = Accelerator(cpu=True), net()
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(rows(100), 8))
def update(loss): accelerator.backward(loss); optimizer.step(); optimizer.zero_grad()
"""),
    "fsdp2": ("torch", ONE_RANK + """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
model, loader = fully_shard(net(), mesh=init_device_mesh("cpu", (1,))), DataLoader(rows(100), 8)
""" + PLAIN_UPDATE),
    "deepspeed": ("deepspeed", ONE_RANK + """
os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": "0"}
import deepspeed, deepspeed.comm.torch
deepspeed.comm.torch.build_shm_op = lambda: None  # minutes of compiling, for several ranks only
module = net()
groups = [{"params": module[0].parameters()}, {"params": module[2].parameters()}]
config = {"train_batch_size": 8, "zero_optimization": {"stage": 3}}
model = deepspeed.initialize(model=module, optimizer=torch.optim.AdamW(groups), config=config)[0]
loader = DataLoader(rows(100), 8)
def update(loss): model.backward(loss); model.step()
"""),
    "inductor": ("torch", "model, loader = torch.compile(net()), DataLoader(rows(100), 8)" + PLAIN_UPDATE),
    "grad scaler": ("torch", """
model, loader, scaler = net(), DataLoader(rows(100), 8), torch.amp.GradScaler("cpu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def update(loss): optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
"""),
    "stateful loader": ("torchdata", """
from torchdata.stateful_dataloader import StatefulDataLoader
model, loader = net(), StatefulDataLoader(rows(100), 8, num_workers=1, persistent_workers=True)
""" + PLAIN_UPDATE),
    "webdataset": ("webdataset", """
import webdataset as wds
with wds.TarWriter("rows.tar") as shard:
    for key, (x, y) in enumerate(rows(100)): shard.write({"__key__": str(key), "x.npy": x.numpy(), "y.npy": y.numpy()})
pipeline = wds.WebDataset("rows.tar", shardshuffle=False).decode().to_tuple("x.npy", "y.npy").batched(32)
model, loader = net(), wds.WebLoader(pipeline, batch_size=None, num_workers=1).unbatched().batched(8)
""" + PLAIN_UPDATE),
}  # fmt: skip


def lead(box):
    return Catalog(box.runs).open(None).lead


def assert_agrees(report, own, samples):
    assert (report["steps"], report["samples"]) == (own["steps"], samples)
    assert report["run"]["state"] == "finished"
    assert report["step_s"]["p50"] == pytest.approx(own["step_s"], rel=0.25)


@pytest.mark.parametrize(("package", "devices"), [("lightning", 1), ("pytorch_lightning", 2)])
def test_lightning(box, fit, package, devices):
    variables = {"PACKAGE": package, "DEVICES": str(devices)}
    report, own = fit(LIGHTNING, package, **variables)
    assert_agrees(report, own, 510 * devices)
    assert (own["steps"], len(report["ranks"]), len(box.json("runs")["runs"])) == (33, devices, 1)
    time_s = report["time_s"]
    assert time_s["eval"] >= 3 and time_s["checkpoint"] > 0
    # A step that sampling slows is booked as `profiling`. It is untimed, as the first step is.
    unprofiled = lead(box).steps.whole.steps + 1
    assert unprofiled >= 28 and report["ranks"][0]["time_s"]["forward"] >= unprofiled * 2 * 0.03
    assert time_s["forward"] + time_s["profiling"] >= 66 * 0.03
    assert "eval" in [finding["kind"] for finding in report["findings"]]
    assert (report["total_steps"], report["epoch"]) == (33, 3)
    assert report["scalars"]["loss"]["last"] > 0
    if devices == 1:
        assert fit(LIGHTNING, watched=False, **variables)[1]["weights"] == own["weights"]


def test_trainer(box, fit):
    report, own = fit(TRAINER, "transformers")
    assert_agrees(report, own, 380)
    assert report["tokens"] == 2 * sum(5 + index % 9 for index in range(190))
    [finding] = [finding for finding in report["findings"] if finding["kind"] == "input_bound"]
    assert finding["line"] == box.line("# slow")
    assert report["time_s"]["eval"] > 0 and report["time_s"]["checkpoint"] > 0
    assert (report["total_steps"], report["epoch"]) == (32, 2)
    assert report["scalars"]["loss"]["last"] > 0
    assert fit(TRAINER, watched=False)[1]["weights"] == own["weights"]


@pytest.mark.parametrize("name", SET_UPS)
def test_a_loop(box, fit, name):
    needs, set_up = SET_UPS[name]
    script = f"{COMMON}{set_up}\nfor epoch in range(3):{LOOP}save(model, len(ends))"
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(box.folder / "cache")}
    report, own = fit(script, needs, **variables)
    assert_agrees(report, own, 300)
    assert report["environment"]["loaders"] and report["time_s"]["eval"] == 0
    assert fit(script, watched=False, **variables)[1]["weights"] == own["weights"]


RAY = (
    COMMON
    + """
import numpy, ray, ray.train.torch, tempfile
folder = os.getcwd()
def train():
    if os.environ["LINE"]:
        import gpuwatch; gpuwatch.watch()
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        for batch in ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=8, dtypes=torch.float32):
            time.sleep(0.03)
            optimizer.zero_grad(); model(batch["data"]).sum().backward(); optimizer.step()
            ends.append(time.perf_counter())
    os.chdir(folder)
    if ray.train.get_context().get_world_rank() == 0: save(model, len(ends))
ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=os.environ["SCRATCH"])
ray.train.torch.TorchTrainer(
    train, scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=folder),
    datasets={"train": ray.data.from_numpy(numpy.ones((200, 4)))},
).fit()
"""
)


@pytest.mark.parametrize("line", ["", "1"], ids=["gpuwatch run", "the line in the function"])
def test_ray_train(box, fit, isolated, short_folder, line):
    _, own = fit(RAY, "ray", within=isolated, watched=not line, LINE=line, SCRATCH=short_folder)
    report = box.report()
    assert_agrees(report, own, 400)
    assert len(report["ranks"]) == 2 and report["time_s"]["data"] > 0
    assert len(box.json("runs")["runs"]) == 1


def test_a_notebook_rests_between_cells(box, fit):
    script = """
        import json, sys, time
        from jupyter_client.manager import KernelManager
        from gpuwatch_tui.diagnosis.verdict import judge_now
        from gpuwatch_tui.sources.journal.catalog import Catalog
        manager = KernelManager(transport="ipc", ip="kernel")
        manager.start_kernel()
        client = manager.client(); client.start_channels(); client.wait_for_ready()
        def cell(code): assert client.execute_interactive(code)["content"]["status"] == "ok"
        cell("import gpuwatch, torch; gpuwatch.watch(); gpuwatch.watch()")
        cell("model = torch.nn.Linear(1, 1); optimizer = torch.optim.SGD(model.parameters())")
        train = "for x in torch.utils.data.DataLoader(torch.ones(20, 1), 2): model(x).sum().backward(); optimizer.step()"
        cell(train)
        cell("gpuwatch.watch()")
        while (run := Catalog().open(None)).lead.progress.latest.quiet_ns < 6e9: time.sleep(0.2)
        json.dump([finding.kind for finding in judge_now(run).findings], open("own.json", "w"))
        cell(train)
        manager.shutdown_kernel()
    """
    _, kinds = fit(
        script,
        "ipykernel",
        watched=False,
        IPYTHONDIR=str(box.folder),
        JUPYTER_RUNTIME_DIR=str(box.folder),
    )
    report = box.report()
    assert "hang" not in kinds and len(box.json("runs")["runs"]) == 1
    assert (report["steps"], report["samples"]) == (20, 40) and report["time_s"]["idle"] > 6
    assert 20 * report["step_s"]["mean"] < report["wall_s"] - report["time_s"]["idle"]


def test_each_call_of_generate_and_each_batch_that_trainer_evaluates_is_a_step(fit):
    script = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=8, n_layer=1, n_head=2)).eval()
ids = torch.ones(8, dtype=torch.long)
for _ in range(6): model.generate(ids[None], max_new_tokens=4, pad_token_id=0)
settings = TrainingArguments("out", per_device_eval_batch_size=8, report_to=[], use_cpu=True)
Trainer(model, settings, eval_dataset=[{"input_ids": ids, "labels": ids}] * 100).evaluate()
save(model, 6 + 13)
"""
    report, own = fit(COMMON + script, needs="transformers")
    assert (report["steps"], report["time_s"]["eval"]) == (own["steps"], 0)


def test_the_steps_of_a_gymnasium_environment_are_rollouts(fit):
    script = """
import gymnasium
world, model = gymnasium.make("CartPole-v1"), net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    state, chances = world.reset()[0], []
    for _ in range(3):
        chances.append(model(torch.as_tensor(state)))
        time.sleep(0.01)
        state = world.step(0)[0]
    sum(chances).backward(); optimizer.step()
save(model, 5)
"""
    report, own = fit(COMMON + script, needs="gymnasium")
    assert report["steps"] == own["steps"] and report["time_s"]["rollout"] >= 0.15
