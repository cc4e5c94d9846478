"""A NaN planted under a trainer, which hides it from its own logs. These train on the CPU."""

import pytest

JOB = """
x, y = torch.randn(320, 4), torch.randn(320, 1)
if "{fault}" == "data": x[8 * 25 + 2, 1] = float("nan")
class Rows(Dataset):
    def __len__(self): return len(x)
    def __getitem__(self, index): return {{"x": x[index], "labels": y[index]}}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.calls = 0
        self.middle.weight.register_hook(lambda gradient: gradient * self.planted("gradient"))
    def planted(self, where): return float("nan") if where == "{fault}" and self.calls == 26 else 1.0
    def forward(self, x, labels):
        self.calls += 1
        return {{"loss": (self.last(self.middle(self.first(x))) - labels).square().mean() * self.planted("loss")}}
"""
TRAINERS = {
    "transformers.trainer": """
import transformers
options = transformers.TrainingArguments(
    ".", per_device_train_batch_size=8, gradient_accumulation_steps=2, num_train_epochs=1, report_to=[],
    save_steps=5, disable_tqdm=True, use_cpu=True, train_sampling_strategy="sequential",
)
transformers.Trainer(Net(), options, train_dataset=Rows()).train()
""",
    "lightning": """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch, _): return self.net(**batch)["loss"]
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "checkpoint-{step}", auto_insert_metric_name=False, every_n_train_steps=5, save_top_k=-1)
lightning.Trainer(
    accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, logger=False, enable_progress_bar=False, callbacks=[saver]
).fit(Task(), DataLoader(Rows(), 8))
""",
}
SAID = {
    "data": "whose batch held NaN",
    "loss": "in the model or in the loss",
    "gradient": "middle`",
}


@pytest.mark.parametrize("fault", SAID)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_it_is_found_at_its_step_with_the_checkpoint_before_it(box, trainer, fault):
    pytest.importorskip(trainer.partition(".")[0])
    box.server_variables["FORKSERVER_IMPORTS"] = trainer
    found = box.train(JOB.format(fault=fault) + TRAINERS[trainer])["findings"][0]
    words = " ".join([found["summary"], *found["evidence"]])
    assert (found["kind"], found["step"]) == ("non_finite", 13) and SAID[fault] in words
    assert f"before it is {box.folder}/checkpoint-10" in words and " is off" not in box.stderr
    assert ("indices 200 to 207" in words) == (fault != "gradient")  # Gradients are of two batches.
