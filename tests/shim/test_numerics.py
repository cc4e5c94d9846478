"""Losses and gradients that stop being finite, or that rise, in real loops."""

import sys

import pytest

from support.box import TORCH_PRELUDE

NUMERIC = ("non_finite", "divergence")
DATA = """
x, y = torch.randn(320, 4), torch.randn(320, 1)
class Rows(Dataset):
    def __len__(self): return len(x)
    def __getitem__(self, index): return x[index], y[index]
optimizer = sgd()
"""


def numeric_findings(report):
    return [found for found in report["findings"] if found["kind"] in NUMERIC]


def found_in(box, script):
    [found] = numeric_findings(box.train(DATA + script))
    assert " is off" not in box.stderr
    return found, " ".join([found["summary"], *found["evidence"]])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("field", "value", "held"), [("x", "inf", "an infinity"), ("y", "nan", "NaN")]
)
def test_a_bad_sample_is_found_with_its_step_and_its_batchs_indices(
    box, workers, field, value, held
):
    script = f"""
order = torch.randperm(320).tolist()
{field}[order[8 * 24 + 3], 0] = float("{value}")
print(", ".join(map(str, order[8 * 24:8 * 25])))
for a, b in DataLoader(Rows(), 8, sampler=order, num_workers={workers}): train_on(a, b, optimizer)
"""
    found, words = found_in(box, script)
    assert (found["step"], found["module"]) == (25, "0" if field == "x" else None)
    assert f"whose batch held {held}" in words and f"values in `{field}` were" in words
    assert " 1 of the " in words
    assert f"indices {box.stdout.strip()} of its Rows" in words


def test_a_bad_input_is_found_with_no_loader_and_no_variable_for_it(box):
    script = """
for step in range(1, 20):
    optimizer.zero_grad()
    model(torch.randn(8, 4) / (step != 7)).sum().backward()
    optimizer.step()
"""
    found, words = found_in(box, script)
    assert (found["step"], found["module"]) == (7, "0") and "whose batch held an infinity" in words


def test_a_bad_loss_is_told_from_a_bad_batch_and_the_checkpoint_before_it_is_named(box):
    script = """
for step, (a, b) in enumerate(DataLoader(Rows(), 8), 1):
    optimizer.zero_grad()
    (loss_on(a, b) - 100 * (step == 25)).log().exp().mul(float("nan") if step == 25 else 1).backward()
    optimizer.step()
    if step % 10 == 0: torch.save(model.state_dict(), os.path.join(os.path.dirname(__file__), f"{step}.pt"))
"""
    found, words = found_in(box, script)
    assert (found["step"], found["module"]) == (25, None)
    assert "it began in the model or in the loss" in words and "indices 192 to 199" in words
    assert (
        f"{box.folder}/20.pt, from step 20. 2 checkpoints were saved after it, from step 30 on."
        in words
    )


def test_a_nan_made_between_layers_names_the_first_that_was_given_it(box):
    script = """
class Root(nn.Module):
    def forward(self, value): return (value - 100 * (step == 9)).sqrt().nan_to_num(0) if step != 9 else (value - 100).sqrt()
model[1] = Root()
model[0].bias.data += 10
for step, (a, b) in enumerate(DataLoader(Rows(), 8), 1):
    train_on(a, b, optimizer)
    torch.save(model.state_dict(), os.path.join(os.path.dirname(__file__), "last.pt"))
"""
    found, words = found_in(box, script)
    assert (found["step"], found["module"]) == (9, "2")
    assert "still finite on the way into module `0`" in words and "has been overwritten" in words


@pytest.mark.parametrize("clip", ["pass", "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"])
def test_one_layers_bad_gradient_is_found_at_its_step_though_clipping_spreads_it(box, clip):
    script = f"""
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1))
optimizer = sgd()
model[1].weight.register_hook(lambda gradient: gradient * (float("nan") if step == 25 else 1))
for step, (a, b) in enumerate(DataLoader(Rows(), 8), 1):
    optimizer.zero_grad(); loss_on(a, b).backward()
    {clip}
    optimizer.step()
"""
    found, words = found_in(box, script)
    assert (found["step"], found["module"]) == (25, "1")
    assert "The gradients are not finite" in words and "indices 192 to 199" in words


@pytest.mark.parametrize(
    "forward",
    [
        "lambda a: checkpoint(model, a, use_reentrant=False)",
        pytest.param("torch.compile(model, backend='aot_eager')", marks=pytest.mark.system),
    ],
)
def test_no_module_is_vouched_for_whose_input_cannot_be_read(box, forward):
    script = f"""
from torch.utils.checkpoint import checkpoint
model[1].forward = lambda value: (value + shift).sqrt()
forward, shift = {forward}, torch.tensor(100.0)
for step, (a, b) in enumerate(DataLoader(Rows(), 8), 1):
    shift.fill_(100 if step < 9 else -100)
    optimizer.zero_grad(); forward(a).mean().backward(); optimizer.step()
"""
    found, words = found_in(box, script)
    assert (found["step"], found["module"]) == (9, None)
    assert "still finite" not in words and "batch held" not in words


@pytest.mark.parametrize(
    ("batch", "said"),
    [("a := torch.randn(6, 4) / (step != 7)", "whose batch held"), ("numbers", "batch, or in its")],
)
def test_a_bad_batch_is_not_called_finite_under_checkpointing(box, batch, said):
    script = f"""
from torch.utils.checkpoint import checkpoint
def forward(given): return model(torch.as_tensor(given))
for step in range(1, 12):
    numbers = torch.ones(6, 4).div(step != 7).numpy()
    optimizer.zero_grad()
    checkpoint(forward, {batch}, use_reentrant=False).sum().backward()
    optimizer.step()
"""
    found, words = found_in(box, script)
    assert found["step"] == 7 and said in words


def test_a_mask_a_freed_storage_and_indices_that_are_arrays_do_not_mislead_the_look(box):
    script = """
causal = torch.full((8, 8), -torch.inf).triu(1)
pairs = [torch.tensor([index, index]) for index in range(80)]
model.gain = nn.Parameter(torch.ones(8, 4))
for step, _ in enumerate(DataLoader(Rows(), 8, sampler=pairs), 1):
    gathered = torch.ones(1 << 16)
    loss = model(model.gain * gathered[4096:4128].view(8, 4)).sum() * (torch.nan if step == 5 else 1)
    gathered.untyped_storage().resize_(0)  # FSDP does this between the two passes.
    def gather(_): gathered.untyped_storage().resize_(4 << 16); gathered.data.fill_(1)
    loss.register_hook(gather)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""
    found, words = found_in(box, script)
    assert found["step"] == 5 and "it began in the model or in the loss" in words
    assert "indices" not in words


def test_a_skipped_bad_gradient_is_an_event_where_no_loss_can_be_read(box):
    script = """
for step, (a, b) in enumerate(DataLoader(Rows(), 8), 1):
    optimizer.zero_grad(); model(a).backward(b * (torch.inf if step == 10 else 1))
    if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite(): optimizer.zero_grad()
    optimizer.step()
"""
    assert numeric_findings(box.train(DATA + script)) == []
    assert "not finite at step 10" in " ".join(box.gpuwatch("report").stdout.split())


def test_a_micro_batch_is_named_and_its_step_is_that_of_the_update(box):
    script = """
x[8 * 17] = float("nan")
for number, (a, b) in enumerate(DataLoader(Rows(), 8), 1):
    (loss_on(a, b) / 4).backward()
    if number % 4 == 0: optimizer.step(); optimizer.zero_grad()
"""
    found, words = found_in(box, script)
    assert found["step"] == 5 and "indices 136 to 143" in words


def test_a_second_optimizers_loss_belongs_to_the_same_step(box):
    script = """
other = nn.Sequential(nn.Linear(4, 1)); second = torch.optim.SGD(other.parameters(), 0.01)
for step, (a, b) in enumerate(DataLoader(Rows(), 8), 1):
    train_on(a, b, optimizer)
    second.zero_grad(); (other(a).mean() * (float("nan") if step == 12 else 1)).backward(); second.step()
"""
    assert found_in(box, script)[0]["step"] == 12


def test_a_bad_batch_that_the_script_skips_is_an_event_and_no_finding(box):
    script = """
x[8 * 9] = float("nan")
for a, b in DataLoader(Rows(), 8):
    optimizer.zero_grad(); loss_on(a, b).backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite(): optimizer.step()
"""
    assert numeric_findings(box.train(DATA + script)) == []
    assert "not finite at step 10" in " ".join(box.gpuwatch("report").stdout.split())


SCALED = """
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16)
model[0].weight.register_hook(lambda gradient: gradient * (float("inf") if {overflows} else 1))
for step in range(1, 81):
    optimizer.zero_grad()
    scaler.scale(loss_on(x[:8], y[:8])).backward()
    scaler.unscale_(optimizer); nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer); scaler.update()
"""


def test_a_scalers_first_and_occasional_skips_are_normal(box):
    report = box.train(DATA + SCALED.format(overflows="step <= 12 or step in (40, 41, 60)"))
    assert numeric_findings(report) == [] and report["steps"] == 65
    events = box.gpuwatch("report").stdout.partition("\nEvents\n")[2]
    assert "skipped update" in events and "not finite" not in events


@pytest.mark.parametrize(
    ("overflows", "skipped"), [("step >= 30", 50), ("step >= 30 and step % 2 == 0", 25)]
)
def test_a_run_of_skips_or_a_scale_that_keeps_falling_is_not(box, overflows, skipped):
    found, words = found_in(box, SCALED.format(overflows=overflows))
    assert found["step"] == 30 and f"skipped {skipped} updates" in words and "from 65,536" in words


def test_a_loss_that_rises_and_stays_has_diverged_and_a_spike_is_an_event(box):
    script = """
y = x @ torch.randn(4, 1)
for step in range(1, 501):
    if step == 300: optimizer.param_groups[0]["lr"] = 0.0; model[2].bias.data += 5
    rows_ = torch.randint(320, (32,))
    train_on(x[rows_], y[rows_] + 3 * (step == 200), optimizer)
"""
    found, _ = found_in(box, script)
    assert (found["kind"], found["step"]) == ("divergence", 300)
    assert "loss spike at step 200: " in " ".join(box.gpuwatch("report").stdout.split())


def test_a_first_update_after_fewer_passes_is_no_low_start(box):
    script = """
for number in range(8 * 100):
    (loss_on(x[:8], y[:8]) + 1).backward()
    if number % 8 == 0: optimizer.zero_grad(); optimizer.step()
"""
    assert numeric_findings(box.train(DATA + script)) == []


def test_rival_losses_and_a_sweeps_next_model_have_not_diverged(box):
    script = """
y = x @ torch.randn(4, 1)
for rate in (0.05, 1e-6):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range(200): train_on(x, y, optimizer)
other = nn.Sequential(nn.Linear(4, 1)); second = torch.optim.SGD(other.parameters(), 0.01)
for step in range(400):
    train_on(x, y, optimizer)
    second.zero_grad(); (other(x).square().mean() + 1000 * (step > 200)).backward(); second.step()
"""
    assert numeric_findings(box.train(DATA + script)) == []


def test_the_scripts_modes_and_profiler_see_nothing_of_the_reading(box):
    script = """
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
seen = []
class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        seen.append(getattr(function, "__name__", "")); return function(*args, **(kwargs or {}))
class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        seen.append(str(function)); return function(*args, **(kwargs or {}))
x[8 * 30] = float("nan")
def train():
    for a, b in DataLoader(Rows(), 8):
        with Functions(), Operators():
            train_on(a, b, optimizer); nn.utils.clip_grad_norm_(model.parameters(), 1.0)
with torch.profiler.profile() as profile:
    for a, b in DataLoader(Rows(), 16, sampler=range(160)): train_on(a, b, optimizer)
train()
print(seen, sorted((event.key, event.count) for event in profile.key_averages()))
"""
    bare = box.fork(DATA + script, GPUWATCH="0")
    assert found_in(box, script)[0]["step"] == 41 and box.stdout == bare.stdout


def test_a_call_on_fake_tensors_adds_no_guard_and_no_warning(box):
    script = """
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
for _ in range(20): train_on(x[:8], y[:8], optimizer)
with FakeTensorMode(shape_env=ShapeEnv()) as mode:
    fake = nn.Sequential(nn.Linear(4, 1))
    fake(mode.from_tensor(x, static_shapes=False))
print(mode.shape_env.format_guards())
for _ in range(3): train_on(x[:8], y[:8], optimizer)
"""
    bare = box.fork(DATA + script, GPUWATCH="0")
    box.train(DATA + script)
    assert box.stdout == bare.stdout and "Warning" not in box.stderr and " is off" not in box.stderr


@pytest.mark.system
def test_the_rank_where_it_began_is_named(box):
    script = """
import torch.distributed as dist
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
if dist.get_rank() == 1: x[8 * 14] = float("nan")
for a, b in DataLoader(Rows(), 8): train_on(a, b, optimizer)
dist.destroy_process_group()
"""
    path = box.write(DATA + script, prelude=TORCH_PRELUDE)
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    result = box.run(
        sys.executable, "-m", "torch.distributed.run", *launch, path, GLOO_SOCKET_IFNAME="lo"
    )
    assert result.returncode == 0, result.stderr
    [found] = numeric_findings(box.report())
    assert (found["step"], found["rank"]) == (15, 1) and "indices 112 to 119" in str(found)
