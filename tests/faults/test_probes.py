"""An exception in each probe in turn. tests/shim/test_harmless.py has those that find steps."""

import pytest

from gpuwatch.probes import frameworks

TRAINING = """\
import gpuwatch.session.captures
from gpuwatch.probes import explicit, guard, loader, peers, profiler, ranks, torch_state
from gpuwatch.records.requests import TakeProfile
def fail(*arguments, **options): raise ZeroDivisionError("injected")
def capture(): guard.session.captures.request(TakeProfile(1, 2))
def group(): torch.distributed.init_process_group("gloo", "file://" + os.getcwd() + "/group", rank=0, world_size=1)
import copy
twin = copy.deepcopy(model)
{fault}
optimizer = sgd()
batches = list(DataLoader(rows(40), batch_size=8))
for x, y in gpuwatch.batches(batches):
    with gpuwatch.phase("mine"): gpuwatch.log(mean=x.mean())
    train_on(x, y, optimizer)
    if torch.distributed.is_initialized(): torch.distributed.all_reduce(x.clone())
assert not torch.autograd._profiler_enabled()

# The same training again, with no backward() and no optimizer for a probe to see.
for x, y in batches:
    weights = list(twin.parameters())
    gradients = torch.autograd.grad((twin(x) - y).pow(2).mean(), weights, create_graph=True)
    for weight, gradient in zip(weights, gradients): weight.data.add_(gradient.data, alpha=-0.01)
assert all(map(torch.equal, twin.parameters(), model.parameters()))
sys.exit(0)
"""


def check(box, report, part):
    assert box.stderr.count(" is off") == box.stderr.count(f"{part} is off") == 1, box.stderr
    assert f"{part} is off (ZeroDivisionError: injected)".lower() in map(str.lower, report["notes"])


FAULTS = [
    ("the profiler probe", "profiler._Capture.__init__ = fail; capture()"),
    ("the profiler probe", "profiler._script_is_profiling = fail; capture()"),
    ("the profiler probe", "gpuwatch.session.captures.Captures.began = fail; capture()"),
    ("the profiler probe", "gpuwatch.session.captures.Captures.scratch_file = fail; capture()"),
    ("the communication probe", "group(); peers._call_began = fail"),
    ("the process group probe", "ranks.groups.current = fail; group()"),
    ("the settings probe", "torch_state._look_at_settings = fail"),
    ("the exit probe", "guard.session.note_exit = fail"),
    ("gpuwatch.log", "guard.session.scalars.put = fail"),
    ("gpuwatch.phase", "explicit.clean_text = fail"),
    ("gpuwatch.step", "explicit._count = fail; gpuwatch.step()"),
    (
        "the compile probe",
        "from gpuwatch.probes import pauses; pauses.install_compiler(type('M', (), {'__getattr__': fail})())",
    ),
    ("counting samples", "loader.count_samples = fail"),
]


@pytest.mark.parametrize(("part", "fault"), FAULTS)
def test_only_that_probe_goes_off_and_the_weights_are_the_same(box, part, fault):
    box.variables["GLOO_SOCKET_IFNAME"] = "lo"
    report = box.train(TRAINING.format(fault=fault))
    check(box, report, part)
    assert report["steps"] == 5


def test_every_frameworks_probe_against_a_release_that_it_does_not_know(box):
    """Each is given a module that has nothing of what it looks for."""
    result = box.python("""
        import sys, types, gpuwatch
        from gpuwatch.probes import frameworks, wandb_hooks
        for name in (*frameworks._PROBES, wandb_hooks.MODULE): sys.modules[name] = types.ModuleType(name)
        gpuwatch.watch(); gpuwatch.step()
    """)
    parts = {frameworks.name_of(probe.split(".")[0]) for probe in frameworks._PROBES.values()}
    for part in (*parts, "the W&B probe"):
        assert result.stderr.count(f"{part} is off") == 1, result.stderr
    assert result.returncode == 0 and "finished after 1 step" in result.stderr


def test_a_frameworks_handler_that_fails_leaves_its_method_as_it_was(box):
    result = box.python("""
        import gpuwatch
        gpuwatch.watch()
        from gpuwatch.probes.frameworks import hooks
        from gpuwatch.timeline.detector import Detector
        class Trainer:
            def log(self, value): return value + 1
            def save(self, value): return value + 2
        hooks.before("one probe", Trainer, "log", lambda *_: 1 / 0)
        hooks.as_pause("another", Trainer, "save", "checkpoint")
        Detector.span_ended = lambda _: 1 / 0
        for step in range(2): print(Trainer().log(step), Trainer().save(step)); gpuwatch.step()
    """)
    assert result.stdout == "1 2\n2 3\n" and "finished after 2 steps" in result.stderr
    assert result.stderr.count("one probe is off") == result.stderr.count("another is off") == 1


def test_the_wandb_probe_leaves_the_scripts_rows_as_they_were(box):
    result = box.python("""
        import sys, types, gpuwatch
        class Run:
            def _log(self, data): print(data)
            def _footer(): pass
            def _on_ready(self): print("ready")
            def _finish(self): print("finished")
        sys.modules["wandb"] = types.ModuleType("wandb")
        sys.modules["wandb.sdk.wandb_run"] = types.SimpleNamespace(Run=Run)
        gpuwatch.watch()
        from gpuwatch.probes import wandb_hooks
        wandb_hooks._link = lambda *_, **__: 1 / 0
        run = Run()
        for step in range(2): run._log({"loss": step}); gpuwatch.step()
        run._finish()
    """)
    assert result.stdout == "{'loss': 0}\n{'loss': 1}\nfinished\n"
    assert result.stderr.count("the W&B probe is off") == result.stderr.count(" is off") == 1


@pytest.mark.parametrize(
    ("part", "target"),
    [
        ("hardware sampling", "hardware.job.JobReader.read"),
        ("stack sampling", "stacks.sampling.StackSampler.next"),
        ("publishing", "timeline.tally.Tally.read"),
    ],
)
def test_a_thread_of_ours_that_fails(box, part, target):
    result = box.python(f"""
        import gpuwatch, gpuwatch.{target.rsplit(".", 2)[0]}
        from gpuwatch.probes import guard
        from support.box import wait_for
        gpuwatch.{target} = lambda *_, **__: 1 / 0
        gpuwatch.watch(); gpuwatch.step()
        wait_for(lambda: guard.session.off)
        print("trained")
    """)
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert result.stderr.count(f"{part} is off") == 1 and "Traceback" not in result.stderr
