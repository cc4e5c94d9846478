"""The FLOPs that every run reports, against counts worked out from the models' sizes."""

import json

import pytest

from gpuwatch.records.arithmetic import Arithmetic
from gpuwatch.traces.peaks import peak_flop_per_s
from gpuwatch_tui.model.flops import flops
from gpuwatch_tui.outputs import outlook
from support.recordings import Recording

# Each case gives a model, a function for its loss, and the operations of a step. The first layer's
# input needs no gradient, so that layer does its forward pass's work twice and not three times.
MODELS = """
import json, torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from gpuwatch.probes.torch.arithmetic.observer import ArithmeticObserver
from gpuwatch.probes.torch.step_sampler import StepSampler
from gpuwatch.records.arithmetic import Arithmetic
from support.watched import session

def mlp(rows=8):
    net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    return net, torch.randn(rows, 16), 2 * rows * (2 * 16 * 32 + 3 * 32 * 32 + 3 * 32 * 4)

class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1, groups=2))
        self.skip = nn.Conv2d(8, 16, 1, 2)
    def forward(self, x): return F.relu(self.main(x) + self.skip(x))

def resnet(rows=2):
    net = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), Residual(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    stem, block = 64 * 8 * 3 * 49, 16 * 16 * (8 * 9 + 8 * 9 + 8)
    return net, torch.randn(rows, 3, 16, 16), 2 * rows * (2 * stem + 3 * block + 3 * 160)

class Block(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.qkv, self.out = fused, nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True) if self.fused else (q @ k.mT).softmax(-1) @ v
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)

class Checkpointed(Block):
    def forward(self, x): return checkpoint(super().forward, x, use_reentrant=self.reentrant)

def gpt(rows=2, length=24, fused=True, kind=Block):
    net = nn.Sequential(nn.Embedding(50, 32), kind(fused), kind(fused), nn.Linear(32, 50))
    weights = 2 * 12 * 32 * 32 + 32 * 50
    return net, torch.zeros(rows, length, dtype=torch.long), rows * length * (6 * weights + 12 * 2 * 32 * length)

counts, emit = [], session().emit
session().emit = lambda record: (counts.append(record) if type(record) is Arithmetic else None, emit(record))
found = {}

def check(name, net, x, expected, run=None, backward=lambda loss: loss.backward()):
    optimizer = torch.optim.SGD([each for each in net.parameters() if each.requires_grad], lr=0.0)
    def step():
        backward((run or net)(x).float().sum()); optimizer.step()
    step()
    sampler, before = session().state(StepSampler), len(counts)
    sampler.hasten(next(t.observer for t in sampler._turns if type(t.observer) is ArithmeticObserver))
    while len(counts) == before:
        assert not session().off
        step()
    found[name] = [counts[-1].flops, counts[-1].uncounted, expected]
atexit.register(lambda: print(json.dumps(found)))
"""


def counted(box, cases):
    result = box.fork(MODELS + cases)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    totals = {name: sum(flops.values()) for name, (flops, _, _) in found.items()}
    assert totals == {name: expected for name, (_, _, expected) in found.items()}
    return found


def test_eager_steps_have_their_textbook_counts(box):
    found = counted(
        box,
        """
for make in (mlp, resnet, gpt):
    check(make.__name__, *make())
check("attention by hand", *gpt(fused=False))
for Checkpointed.reentrant in (False, True):
    check(f"checkpointed {Checkpointed.reentrant}", *gpt(kind=Checkpointed))
net, x, whole = mlp()
check("autocast", net, x, whole, torch.autocast("cpu", torch.bfloat16)(net))
check("two passes", net, x, 2 * whole - 2 * 8 * (16 * 32 + 32 * 32 + 32 * 4),
      backward=lambda loss: (loss.backward(retain_graph=True), loss.backward()))
check("one layer's gradient", net, x, 2 * 8 * (16 * 32 + 32 * 32 + 2 * 32 * 4),
      backward=lambda loss: loss.backward(inputs=[net[4].weight]))
def validated(x):
    net.eval()
    with torch.no_grad():
        for _ in range(3): net(x)
    return net.train()(x)
check("with validation", net, x, whole, validated)
net[:3].requires_grad_(False)
check("frozen", net, x, 2 * 8 * (16 * 32 + 32 * 32 + 2 * 32 * 4))
net, x, whole = resnet()
net[1].requires_grad_(False)
check("frozen in the middle", net, x, whole - 4 * 16 * 16 * (8 * 9 + 8 * 9 + 8))
net = nn.ConvTranspose2d(4, 6, 3, 2)
check("transposed", net, torch.randn(2, 4, 5, 5), 2 * 2 * (2 * 25 * 4 * 6 * 9))
net = nn.LSTM(8, 16, 2, bias=False)
check("lstm", net, torch.randn(5, 3, 8), 3 * 2 * 15 * 64 * (8 + 16 + 16 + 16), lambda x: net(x)[0])

class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight): return x @ weight.T
    @staticmethod
    def backward(ctx, gradient): return None, None
class Quantised(nn.Linear):
    def forward(self, x): return Opaque.apply(x, self.weight)
net = Quantised(16, 32)
check("a layer of its own", net, torch.randn(8, 16), 2 * 2 * 8 * 16 * 32)
check("unknown", net, torch.randn(8, 16), 0, lambda x: Opaque.apply(x, net.weight))
""",
    )
    assert {name: case[1] for name, case in found.items() if case[1]} == {
        "unknown": ["OpaqueBackward"]
    }
    assert (list(found["mlp"][0]), list(found["autocast"][0])) == (["float32"], ["bfloat16"])


@pytest.mark.system
def test_compiled_steps_have_the_same_counts_and_stay_compiled(box):
    found = counted(
        box,
        """
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
graphs, calls = [], []
def keep(graph, _):
    graphs.append(graph)
    return make_boxed_func(lambda *given: (calls.append(1), graph(*given))[1])
backend = aot_autograd(fw_compiler=keep, bw_compiler=lambda graph, _: make_boxed_func(graph))
for make in (mlp, resnet, gpt):
    net, x, whole = make()
    check(make.__name__, net, x, whole, torch.compile(net, backend=backend, fullgraph=True))
assert (len(graphs), len(calls)) == (3, session().counter.steps)

torch.compiler.reset()
net = gpt()[0]
compiled = torch.compile(net, backend="eager", dynamic=True)
for rows, length in ((3, 10), (5, 20)):
    check(f"any size, {rows}", net, *gpt(rows, length)[1:], compiled)
torch.compiler.reset()
Checkpointed.reentrant = False
net, x, whole = gpt(kind=Checkpointed)
check("checkpointed", net, x, whole, torch.compile(net, backend="aot_eager"))
net, x, whole = mlp()
net[:3].requires_grad_(False)
check("frozen", net, x, 2 * 8 * (16 * 32 + 32 * 32 + 2 * 32 * 4), torch.compile(net, backend="aot_eager"))
""",
    )
    assert not any(uncounted for _, uncounted, _ in found.values())


def test_a_short_job_reports_its_rate_and_its_model_with_no_profile(box):
    report = box.train("""
        model[0].requires_grad_(False)
        with torch.no_grad():  # These seem to be steps at first.
            for x, y in DataLoader(rows(8 * 6), batch_size=8): loss_on(x, y)
        optimizer = torch.optim.SGD(model[2].parameters(), lr=0.01)
        for x, y in DataLoader(rows(8 * 12), batch_size=8):
            train_on(x, y, optimizer)
    """)
    for_each_sample = 2 * (4 * 8 + 2 * 8)
    assert report["flops_per_step"] == pytest.approx(8 * for_each_sample)
    assert report["flops_per_s"] == pytest.approx(report["samples_per_s"] * for_each_sample)
    assert (report["flops_precision"], report["flops_uncounted"]) == ("float32", [])
    assert report["flops_utilization_pct"] is None
    assert report["model"] == {"parameters": 49, "trainable_parameters": 9}


def test_a_forward_pass_whose_backward_pass_is_in_the_next_step_counts_once(box):
    report = box.train("""
        critic = nn.Linear(1, 1)
        own, critics = sgd(), torch.optim.SGD(critic.parameters(), lr=0.0)
        for x, y in DataLoader(rows(8 * 12), batch_size=8):
            made = model(x)
            critic(made.detach()).sum().backward(); critics.step()
            critic(made).sum().backward(); own.step()
    """)
    assert report["flops_per_step"] == pytest.approx(2 * 8 * (2 * 4 * 8 + 3 * 8 + 2 + 3))


def job_with(*teraflops, card="NVIDIA H100 80GB HBM3", **fields):
    job = Recording()
    for count in teraflops:
        work = {"bfloat16": count * 1e12}
        job.add(Arithmetic(job.now_ns, 0, 0, work, cards={"a": card}, **fields))
        job.train(20, data=0, forward=40, backward=50, optimizer=10)
    return job.run


def test_utilisation_is_against_the_cards_peak_and_says_so():
    run = job_with(40)
    assert flops(run).utilization == pytest.approx(400 / 989, rel=0.02)
    (remark,) = outlook.remarks(run)
    assert "mainly in bfloat16. MFU is against the dense 16-bit peak." in remark.text
    unknown = job_with(40, card="NVIDIA X1", uncounted=["FusedBackward"])
    assert flops(unknown).utilization is None
    assert str(outlook.flops_rate(flops(unknown))).startswith("≥")
    assert "leave out FusedBackward" in next(outlook.remarks(unknown)).text


def test_a_count_that_changes_replaces_the_last_and_counts_that_take_turns_are_averaged():
    changed, turns = job_with(10, 10, 40, 40), job_with(10, 40, 10, 40)
    assert flops(changed, changed.t_ns).per_step == pytest.approx(40e12)
    assert flops(changed).per_step == pytest.approx(25e12, rel=0.02)
    assert flops(turns, turns.t_ns).per_step == pytest.approx(25e12)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    {
        "NVIDIA GeForce RTX 4090": 165.2,
        "NVIDIA GeForce RTX 4090 Laptop GPU": None,
        "NVIDIA GeForce RTX 4090 D": None,
        "NVIDIA GeForce RTX 3090 Ti": None,
        "NVIDIA GB200": 2500,
        "NVIDIA B200": 2250,
        "NVIDIA H20": 148,
        "NVIDIA H200": 989,
        "NVIDIA H800 PCIe": None,
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb": None,
        "AMD Instinct MI300X": 1300,
        "AMD Instinct MI300A": None,
        "AMD Instinct MI250X/MI250": None,
    }.items(),
)
def test_a_peak_is_never_taken_from_a_card_with_a_similar_name(name, teraflops):
    assert peak_flop_per_s(name) == (teraflops and teraflops * 1e12)
