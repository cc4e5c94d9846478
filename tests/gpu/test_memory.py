"""The kinds of running out of GPU memory, in a plain loop and under Hugging Face's Trainer."""

import re

import pytest

from support.box import TORCH_PRELUDE

GIB = 1 << 30
# The same job for both loops. `length_of(index)` and `after_forward(output)` plant the fault.
JOB = """
torch.cuda.set_per_process_memory_fraction(min(1.0, {limit} / torch.cuda.mem_get_info()[1]))
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 512)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range({depth})))
        self.head = nn.Linear(512, 4000)
    def forward(self, input_ids, labels=None):
        logits = self.head(self.blocks(self.embed(input_ids)))
        after_forward(logits)
        return {{"loss": logits.log_softmax(-1).mean()}}
class Texts(Dataset):
    def __len__(self): return {steps} * {batch}
    def __getitem__(self, index): return index
def collate(indices):
    ids = torch.zeros(len(indices), length_of(), dtype=torch.long)
    return {{"input_ids": ids, "labels": ids}}
def length_of(): return 128
def after_forward(logits): pass
with torch.device("cuda"): net = Net()
"""
LOOPS = {
    "plain": """
optimizer = torch.optim.AdamW(net.parameters())
for batch in DataLoader(Texts(), {batch}, collate_fn=collate):
    loss = net(batch["input_ids"].cuda())["loss"]
    loss.backward(); optimizer.step(); optimizer.zero_grad()
""",
    "trainer": """
import transformers
options = transformers.TrainingArguments(
    os.path.dirname(__file__), per_device_train_batch_size={batch}, num_train_epochs=1, report_to=[],
    save_strategy="no", disable_tqdm=True, remove_unused_columns=False, optim="adamw_torch",
)
transformers.Trainer(net, options, collate, Texts()).train()
""",
}


@pytest.fixture(params=LOOPS)
def loop(request, box, gpu):
    if request.param == "trainer":
        pytest.importorskip("transformers")
        box.server_variables["FORKSERVER_IMPORTS"] = "transformers.trainer"
    return LOOPS[request.param]


def run(box, loop, fault="", batch=16, depth=8, steps=60, limit=2 * GIB):
    settings = {"batch": batch, "depth": depth, "steps": steps, "limit": limit}
    result = box.fork(JOB.format(**settings) + fault + loop.format(**settings))
    assert " is off" not in result.stderr, result.stderr
    return result, box.report()


def cause_of_death(box, *arguments, **settings):
    result, report = run(box, *arguments, **settings)
    assert result.returncode == 1 and "OutOfMemoryError" in result.stderr, result.stderr
    assert report["findings"][0]["kind"] == "out_of_memory"
    return report["findings"][0]


def test_tensors_that_are_kept(box, loop):
    fault = "kept = []\ndef after_forward(logits):\n    kept.append(logits)  # keeps\n"
    found = cause_of_death(box, loop, fault)
    assert "`kept` holds" in found["summary"] and found["line"] == box.line("# keeps")


def test_one_large_batch(box, loop):
    fault = (
        "lengths = iter([120, 128] * 10 + [1024] * 100)\ndef length_of(): return next(lengths)\n"
    )
    found = cause_of_death(box, loop, fault)
    assert "this batch is 16×1,024, and the usual one 16×120" in found["summary"]
    assert found["step"] == 21 and found["phase"] == "forward" and "16×128" in found["advice"]


@pytest.mark.parametrize("batch", [80, 256, 8192])
def test_a_batch_that_is_too_large_and_the_size_that_fits(box, loop, batch):
    found = cause_of_death(box, loop, batch=batch, steps=3)
    assert f"a batch of {batch:,} is too large" in found["summary"]
    advised = int(re.search(r"batch of (\d+)", found["advice"])[1])
    assert run(box, loop, batch=advised, steps=3)[0].returncode == 0
    assert advised >= (8 if batch > 1000 else 24)  # The most that fits is about 56.


TINY = """
torch.cuda.set_per_process_memory_fraction(min(1.0, (2 << 30) / torch.cuda.mem_get_info()[1]))
from torch.utils.checkpoint import checkpoint
class Words(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.embed, self.run = nn.Embedding(16000, 512), run
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(8))
        self.head = nn.Linear(512, 16000, bias=False)
    def forward(self, ids):
        hidden = self.embed(ids)
        for block in self.blocks: hidden = self.run(block, hidden)
        return self.head(hidden).float().log_softmax(-1)
def in_halves(block, hidden):
    with torch.autocast("cuda", torch.bfloat16): return block(hidden).float()
def again_later(block, hidden): return checkpoint(block, hidden, use_reentrant=False)
def images():
    widths = [width for width in (16, 32, 64, 128, 256, 512) for _ in range(3)]
    return nn.Sequential(*(nn.Conv2d(a, b, 3, b // a, 1) for a, b in zip([16, *widths], widths)))
with torch.device("cuda"): net, given = {job}
optimizer = torch.optim.AdamW(net.parameters())
def closure():
    optimizer.zero_grad(); net(given.expand({batch}, *given.shape).contiguous()).mean().backward()
for _ in range(2): optimizer.step(closure)  # as Lightning does
"""


@pytest.mark.parametrize(
    ("job", "batch", "least"),
    [
        ("Words(in_halves), torch.zeros(128).long()", 512, 16),
        ("Words(again_later), torch.zeros(128).long()", 512, 16),
        ("images(), torch.zeros(16, 256, 256)", 96, 8),
    ],
    ids=["autocast", "checkpointing", "convolutions"],
)
def test_the_size_that_fits_for_other_kinds_of_pass(box, gpu, job, batch, least):
    assert box.fork(TINY.format(job=job, batch=batch)).returncode == 1
    found = box.report()["findings"][0]
    assert f"a batch of {batch} is too large" in found["summary"] and found["phase"] == "forward"
    advised = int(re.search(r"Use a batch of (\d+)", found["advice"])[1])
    assert advised >= least and box.fork(TINY.format(job=job, batch=advised)).returncode == 0


def test_in_validation_the_batch_is_what_the_first_model_was_given(box, gpu):
    validation = """
with torch.no_grad():
    net.blocks.eval()(net.embed.eval()(torch.zeros(16, 128, dtype=torch.long, device="cuda")))
    torch.empty(1 << 40, device="cuda")
"""
    found = cause_of_death(box, LOOPS["plain"] + validation, steps=5)
    assert "The batch was 16×128, as usual." in found["evidence"]


def test_stale_views_and_proxies_among_the_variables_do_not_stop_the_search(box, gpu):
    fault = """
halves = net.head.weight.chunk(2)  # After an update, torch refuses to give their `grad_fn`.
class Proxy:
    __dict__ = property(lambda self: print("its code ran"))
proxy, kept = Proxy(), []
def after_forward(logits): kept.append(logits.detach())
"""
    result, report = run(box, LOOPS["plain"], fault)
    assert "`kept` holds" in report["findings"][0]["summary"] and not result.stdout


def test_a_model_that_is_too_large(box, loop):
    found = cause_of_death(box, loop, batch=1, depth=70)
    assert "the model is too large" in found["summary"] and "FSDP" in found["advice"]


def test_fragmentation(box, loop):
    fault = """
pinned = []
for _ in range(75):  # Each small tensor keeps a whole segment from being freed.
    pinned.append(torch.empty(2 << 20, dtype=torch.uint8, device="cuda"))
    pinned += [torch.empty(6 << 20, dtype=torch.uint8, device="cuda") for _ in range(3)]
pinned = pinned[::4]
"""
    found = cause_of_death(box, loop, fault, batch=32)
    assert "fragmented" in found["summary"] and "expandable_segments" in found["advice"]


def test_another_process(box, gpu, loop):
    gpu(memory_mib=4096, others_mib=3600)
    found = cause_of_death(box, loop, limit=4 * GIB)
    assert re.search(
        r"process(es)? (4000000 )?holds? 3.5 GiB of the card's 4.0 GiB", found["summary"]
    )


def test_the_kinds_match_the_allocators_own_counts(box, loop):
    fault = """
counts = {}
def before(module, arguments): counts["before"] = torch.cuda.memory_allocated()
def after(module, arguments, output): counts["activations"] = torch.cuda.memory_allocated() - counts["before"]
net.register_forward_pre_hook(before); net.register_forward_hook(after)
atexit.register(lambda: print(sum(each.nbytes for each in net.parameters()), counts["activations"], torch.cuda.max_memory_allocated()))
"""
    result, report = run(box, loop, fault, steps=6)
    weights, activations, peak = map(int, result.stdout.split()[-3:])
    *kinds, other = report["memory"]["by_kind_bytes"].values()
    assert kinds == pytest.approx([weights, weights, 2 * weights, activations], rel=0.02)
    assert report["memory"]["peak_bytes"] == pytest.approx(peak, rel=0.02) and other < 100 << 20
    assert not [found for found in report["findings"] if "memory" in found["kind"]]
    assert re.search(
        r"By phase +forward \S+ MiB, backward \d+ MiB, optimizer ≥", box.gpuwatch("report").stdout
    )


def test_graphs_that_validation_keeps(box, gpu):
    validation = """
net.eval()
total = 0
for batch in DataLoader(Texts(), 16, collate_fn=collate, sampler=range(1000)):
    total += net(batch["input_ids"].cuda())["loss"]  # keeps
"""
    found = cause_of_death(box, LOOPS["plain"] + validation, steps=5)
    assert (found["line"], found["phase"]) == (box.line("# keeps"), "eval")
    assert "graphs of earlier forward passes" in found["summary"] and "no_grad" in found["advice"]


def test_an_error_that_a_batch_size_finder_catches_is_an_event(box, gpu):
    finder = """
for size in (512, 128, 32):
    try:
        net(torch.zeros(size, 128, dtype=torch.long, device="cuda"))["loss"].backward()
        break
    except torch.OutOfMemoryError:
        print("caught")
print(torch.cuda.memory_allocated())
"""
    result, report = run(box, LOOPS["plain"], finder, steps=5)
    assert result.stdout.count("caught") == 2 and "memory" not in str(report["findings"])
    assert "refused memory" in box.gpuwatch("report").stdout
    bare = box.fork((box.folder / "train.py").read_text(), prelude="", GPUWATCH="0")
    assert bare.stdout == result.stdout  # Nothing of the failed passes is kept alive.


def test_a_request_outside_the_model_blames_its_own_line(box, gpu):
    found = cause_of_death(
        box, LOOPS["plain"] + 'torch.empty(1 << 40, device="cuda")  # asks', steps=5
    )
    assert found["line"] == box.line("# asks")


def test_a_length_that_would_not_fit_is_foreseen_from_a_short_last_batch(box, gpu):
    fault = """
lengths = iter([200, 220, 210, 230] * 3 + [{}])
def length_of(): return next(lengths)
Texts.__len__ = lambda self: 12 * 16 + {}
"""
    _, report = run(box, LOOPS["plain"], fault.format(600, 8))
    [found] = [each for each in report["findings"] if each["kind"] == "memory_pressure"]
    assert "16×661 would not fit" in found["summary"]
    assert run(box, LOOPS["plain"], fault.format(661, 16))[0].returncode == 1


def test_a_bad_loss_on_the_device_is_found_at_its_step_with_no_wait(box, gpu):
    script = """
        model.cuda()
        optimizer, values = sgd(), [torch.tensor(each, device="cuda") for each in (1.5, float("nan"))]
        data = TensorDataset(torch.randn(320, 4), torch.randn(320, 1))
        torch.cuda.set_sync_debug_mode("error")
        for step, (x, y) in enumerate(DataLoader(data, 8, pin_memory=True), 1):
            loss = loss_on(x.cuda(non_blocking=True), y.cuda(non_blocking=True))
            loss.data.copy_(values[step >= 25])  # The stand-in's kernels compute nothing.
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            time.sleep(0.025)
    """
    result = box.fork(script, prelude=TORCH_PRELUDE)
    assert result.returncode == 0 and " is off" not in result.stderr, result.stderr
    found = box.report()["findings"][0]
    assert (found["kind"], found["step"]) == ("non_finite", 25)
    assert "indices 192 to 199" in str(found) and "in that step's batch" not in str(found)
