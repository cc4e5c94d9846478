"""Each logger, with its real library: we record what it stored, and it stores what it would have."""

import csv
import importlib.util

import pytest

from gpuwatch.records.metrics import Metrics, Points
from support.metrics import assert_equals_stored, exported, in_mlflow, in_tensorboard, parted
from support.recordings import Recording

pytestmark = [pytest.mark.system, pytest.mark.timeout(400)]

COMMON = """
import json, os, time, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
def rows(count): return TensorDataset(torch.randn(count, 4), torch.randn(count, 1))
def save(own): json.dump(own, open("own.json", "w"))
def losses(count):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in DataLoader(rows(4 * count), 4):
        loss = (model(x) - y).pow(2).mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step(); time.sleep(0.04)
        yield loss.detach()
class Counted(torch.Tensor):
    "Counts how often it is read, which on a GPU would wait."
    reads = 0
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        Counted.reads += function.__name__ in ("item", "__float__", "numpy", "tolist", "cpu", "to")
        return super().__torch_function__(function, types, args, kwargs)
Counted.__module__ = "torch"  # Loggers know a tensor by its type's name.
"""
TENSORBOARD = """
import importlib
SummaryWriter = importlib.import_module(os.environ["PACKAGE"]).SummaryWriter
train, val = (SummaryWriter(os.environ["INTO"] + name) for name in ("/train", "/val"))
for step, loss in enumerate(losses(60), 1000):
    train.add_scalar("loss", loss.as_subclass(Counted), step)
    train.add_scalar("odd", float("nan") if step == 1010 else step, global_step=step)
    train.add_scalars("pair", {"a": step, "b": -step}, step)
    if step % 20 == 0:
        val.add_scalar("loss", step / 7, step)
        train.add_histogram("weights", torch.randn(9), step); train.add_text("note", "7", step)
        if "torch" in os.environ["PACKAGE"]: train.add_scalar("new", 1 / step, step, new_style=True)
train.close(); val.close()
save(Counted.reads)
"""


def assert_has_our_figures(ours, steps):
    assert ours["gpuwatch/total/steps"][-1] == (steps, steps)
    assert ours["gpuwatch/total/samples"][-1][1] == 4 * steps
    (step, step_s), (_, rate) = ours["gpuwatch/step_s"][-1], ours["gpuwatch/samples_per_s"][-1]
    assert 0 < step <= steps and step_s >= 0.04 and rate == pytest.approx(4 / step_s)


@pytest.mark.parametrize(
    ("package", "pair"), [("torch.utils.tensorboard", "pair_"), ("tensorboardX", "pair/")]
)
def test_tensorboard(box, fit, package, pair):
    def stored(into):
        own, ours = parted(in_tensorboard(box.folder / into / "train"))
        own["loss/val"] = in_tensorboard(box.folder / into / "val")["loss"]
        for key in "ab":
            (own[f"pair/{key}"],) = in_tensorboard(
                box.folder / into / f"train/{pair}{key}"
            ).values()
        return own, ours

    needs = "tensorboardX" if package == "tensorboardX" else "tensorboard"
    _, reads = fit(COMMON + TENSORBOARD, needs, PACKAGE=package, INTO="watched")
    _, bare_reads = fit(COMMON + TENSORBOARD, watched=False, PACKAGE=package, INTO="bare")
    own, ours = stored("watched")
    assert_equals_stored(box, own)
    assert repr(stored("bare")) == repr((own, {})) and reads == bare_reads > 0
    assert_has_our_figures(ours, 60)


MLFLOW = """
import mlflow
with mlflow.start_run() as run:
    for step, loss in enumerate(losses(60), 1000):
        mlflow.log_metric("loss", loss.as_subclass(Counted), step=step)
        if step % 10 == 0:
            mlflow.log_metrics({"val/acc": step / 7, "odd": float("nan") if step == 1010 else 1}, step)
            mlflow.MlflowClient().log_metric(run.info.run_id, "queued", -step, step=step, synchronous=False)
    try: mlflow.log_metric("refused!", 1)
    except mlflow.MlflowException: pass
save([run.info.run_id, Counted.reads])
"""


def long_recording(box):
    recording = Recording("exp 7/..")

    def log(step):
        points = [Points("loss", [0], [0], [1 / step]), Points("../a*b", [0], [0], [2.0])]
        recording.add(Metrics(recording.now_ns, step, points))

    recording.train(20, log, data=60, forward=15, backward=20, optimizer=5)
    return str(recording.finish("failed", "ValueError: no").save(box.folder / "elsewhere"))


def assert_has_the_recording(stored):
    own, ours = parted(stored)
    assert [step for step, _ in own["loss"]] == list(range(1, 201))
    assert [value for _, value in own["loss"]] == pytest.approx([1 / n for n in range(1, 201)])
    assert len(own) == 2 and len(ours["gpuwatch/step"]) == 21
    assert ours["gpuwatch/phase_pct/data"][10][1] == pytest.approx(60)
    assert ours["gpuwatch/total/steps"][-1] == (200, 200)


def test_mlflow_in_the_scripts_run_and_from_a_recording(box, fit, mlflow_server):
    _, (run_id, reads) = fit(COMMON + MLFLOW)
    _, (bare_id, bare_reads) = fit(COMMON + MLFLOW, watched=False)
    own, ours = parted(in_mlflow(mlflow_server, run_id))
    assert_equals_stored(box, own)
    assert repr(sorted(in_mlflow(mlflow_server, bare_id).items())) == repr(sorted(own.items()))
    assert reads == bare_reads > 0 and mlflow_server.get_run(run_id).info.status == "FINISHED"
    assert_has_our_figures(ours, 60)

    report, (run_id, _) = fit(COMMON + MLFLOW, GPUWATCH_MLFLOW="0")
    assert not parted(in_mlflow(mlflow_server, run_id))[1] and "val/acc" in report["scalars"]

    folder = long_recording(box)
    sent, again = (box.json("sync", folder, "--to", "mlflow", "--project", "speed") for _ in "12")
    assert (sent["rows"], again["rows"]) == (21, 0) and sent["mlflow"] == again["mlflow"]
    assert_has_the_recording(in_mlflow(mlflow_server, sent["mlflow"]["id"]))
    run = mlflow_server.get_run(sent["mlflow"]["id"])
    assert (run.info.run_name, run.info.status) == ("exp 7/..", "FAILED")
    assert run.data.tags["gpuwatch/error"] == "ValueError: no"
    assert mlflow_server.get_experiment(run.info.experiment_id).name == "speed"
    (table,) = mlflow_server.list_artifacts(run.info.run_id, "gpuwatch")
    assert table.path == "gpuwatch/findings.json"

    result = box.gpuwatch("sync", folder, "--to", "mlflow", MLFLOW_TRACKING_URI="nowhere://a")
    assert result.returncode == 2 and "cannot use that address" in result.stderr
    box.close()  # It ends the server.
    result = box.gpuwatch("sync", folder, "--to", "mlflow", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    assert result.returncode == 1 and "Cannot send to MLflow" in result.stderr


def test_a_recording_reaches_tensorboard_once(box):
    pytest.importorskip("tensorboard")
    folder = long_recording(box)
    sent, again = (box.json("sync", folder, "--to", "tensorboard") for _ in "12")
    assert (sent["rows"], again["rows"]) == (21, 0)
    assert sent["tensorboard"]["folder"] == str(box.folder / "tensorboard/exp_7_..-0123456789")
    assert_has_the_recording(in_tensorboard(sent["tensorboard"]["folder"]))
    refused = box.gpuwatch("sync", folder, "--to", "tensorboard", "--project", box.write(""))
    assert refused.returncode == 2 and "cannot write to" in refused.stderr


LIGHTNING = """
import lightning as L
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
seen = []
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)
    def training_step(self, batch, index):
        loss = (self.net(batch[0]) - batch[1]).pow(2).mean()
        seen.append(loss.item())
        self.log("train/loss", loss, on_epoch=True)
        self.log("index", float(index), logger=False, prog_bar=True)
        return loss
    def validation_step(self, batch, index): self.log("val_mean", self.net(batch[0]).mean())
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
loggers = [CSVLogger("csv"), TensorBoardLogger("tb", prefix="p")] if os.environ["LOGGERS"] else False
trainer = L.Trainer(max_epochs=3, logger=loggers, log_every_n_steps=4, enable_progress_bar=False, accelerator="cpu")
trainer.fit(Module(), DataLoader(rows(80), 8), DataLoader(rows(16), 8))
save(seen)
"""


def test_lightning(box, fit):
    pytest.importorskip("tensorboard")
    fit(COMMON + LIGHTNING, "lightning", LOGGERS="1")
    fit(COMMON + LIGHTNING, watched=False, LOGGERS="1")
    watched, bare = (path.read_text() for path in sorted(box.folder.glob("csv/*/*/metrics.csv")))
    stored = {"index": [(None, index) for index in range(10)] * 3}
    for row in csv.DictReader(watched.splitlines()):
        step = int(row.pop("step"))
        for name, text in row.items():
            stored.setdefault(name, []).extend([(step, float(text))] if text else [])
    assert_equals_stored(box, stored)
    assert watched == bare and len(stored["train/loss_step"]) == 7

    _, seen = fit(COMMON + LIGHTNING, LOGGERS="")
    found = exported(box)
    assert [value for _, value in found["train/loss_step"]] == seen
    assert len(found["val_mean"]) == len(found["train/loss_epoch"]) == 3


TRAINER = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
texts = [dict.fromkeys(("input_ids", "labels"), torch.arange(16) + n % 7) for n in range(48)]
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=16, n_embd=8, n_layer=1, n_head=1))
arguments = TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=2, save_strategy="no",
    eval_strategy="epoch", logging_steps=5, report_to=["tensorboard"], disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:8])
trainer.train()
save(trainer.state.log_history)
"""


def test_trainer_and_no_second_copy_from_its_tensorboard(box, fit):
    pytest.importorskip("tensorboard")
    _, history = fit(COMMON + TRAINER, "transformers")
    stored = {}
    for row in history:
        step = row.pop("step")
        for name, value in row.items():
            stored.setdefault(name, []).append((step, value))
    assert_equals_stored(box, stored)
    (folder,) = {path.parent for path in box.folder.glob("out/**/*tfevents*")}
    own, _ = parted(in_tensorboard(folder))
    assert own["train/loss"] == [(step, pytest.approx(value)) for step, value in stored["loss"]]


KERAS = """
import json, keras, numpy as np
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse", metrics=["mae"])
x, schedule = np.random.rand(80, 4), keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr / 2)
history = model.fit(x, x.sum(1), 8, epochs=3, validation_split=0.2, callbacks=[schedule], verbose=0)
json.dump(history.history, open("own.json", "w"))
"""


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras(box, fit, request, backend):
    python = {} if backend == "torch" else {"python": request.getfixturevalue("no_torch")}
    _, history = fit(
        KERAS, "keras" if backend == "torch" else None, **python, KERAS_BACKEND=backend
    )
    assert {"loss", "val_mae", "learning_rate"} < history.keys()
    assert_equals_stored(box, {name: list(enumerate(values)) for name, values in history.items()})
    assert fit(KERAS, watched=False, **python, KERAS_BACKEND=backend)[1] == history


FAULTY = """
import gpuwatch.trackers.{module} as ours
def fail(*_, **__): raise ZeroDivisionError("injected")
ours.{name} = fail
{opening}
for step, loss in enumerate(losses(60)): log("loss", loss, step)
"""
OPENINGS = {
    "tensorboard": "from torch.utils.tensorboard import SummaryWriter; log = SummaryWriter().add_scalar",
    "mlflow": "import mlflow; log = mlflow.log_metric",
}


@pytest.mark.parametrize(
    ("module", "name", "part"),
    [
        ("tensorboard", "_number", "the TensorBoard probe"),
        ("tensorboard", "event_of", "writing to TensorBoard"),
        ("mlflow", "_begin", "the MLflow probe"),
        ("mlflow", "entities_of", "writing to MLflow"),
    ],
)
def test_a_fault_of_ours_turns_off_only_that_part(box, fit, module, name, part):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")
    script = COMMON + FAULTY.format(module=module, name=name, opening=OPENINGS[module])
    result = box.gpuwatch("run", "--", "python", box.write(script))
    assert result.returncode == 0 and result.stderr.count(" is off") == 1, result.stderr
    assert f"{part} is off" in result.stderr and box.report()["steps"] == 60
