"""An exception in each probe in turn, and in each thread of ours."""

import ast
import contextlib
import importlib
from itertools import takewhile
from pathlib import Path

import pytest

import gpuwatch
from gpuwatch.probes import frameworks
from gpuwatch.probes.torch.line_trace.observer import LineObserver
from gpuwatch.probes.torch.module_times import ModuleTimes
from gpuwatch.sampling.gpu import BACKENDS
from gpuwatch.trackers.listing import TRACKERS

TRAINING = """\
import multiprocessing, pickle
from gpuwatch.probes import explicit, guard, lifecycle
from gpuwatch.probes.torch import loader, module_times, pauses, peers, profiler, ranks, sampled_step, torch_state
from gpuwatch.records.requests import TakeProfile
from gpuwatch.session.captures import Captures
from gpuwatch.timeline.detector import Detector
from support.watched import session
def fail(*arguments, **options): raise ZeroDivisionError("injected")
def capture(): session().captures.request(TakeProfile(1, 2))
def group(): torch.distributed.init_process_group("gloo", "file://" + os.getcwd() + "/group", rank=0, world_size=1)
import copy
twin = copy.deepcopy(model)
{fault}
optimizer = sgd()
batches = list(DataLoader(rows(40), batch_size=8))
for x, y in gpuwatch.batches(batches):
    with gpuwatch.phase("mine"): gpuwatch.log(mean=x.mean())
    train_on(x, y, optimizer); torch.save(x, "saved")
    if torch.distributed.is_initialized(): torch.distributed.all_reduce(x.clone())
session().captures.wait(60)
assert not torch.autograd._profiler_enabled()

# The same training again, with no backward() and no optimizer for a probe to see.
for x, y in batches:
    weights = list(twin.parameters())
    gradients = torch.autograd.grad((twin(x) - y).pow(2).mean(), weights, create_graph=True)
    for weight, gradient in zip(weights, gradients): weight.data.add_(gradient.data, alpha=-0.01)
assert all(map(torch.equal, twin.parameters(), model.parameters()))
sys.exit(0)
"""


FAULTS = [
    ("the loader probe", "Detector.fetch_began = fail"),
    ("the loader probe", "Detector.fetch_ended = fail"),
    ("counting samples", "loader.count_samples = fail"),
    ("the model probe", "type(session().detector.calls).model_called = fail"),
    ("counting a model's inputs", "gpuwatch.probes.torch.inputs.Inputs.called = fail"),
    ("the backward probe", "Detector.backward_began = fail"),
    ("the backward probe", "Detector.backward_ended = fail"),
    ("the optimizer probe", "Detector.update_began = fail"),
    ("the checkpoint probe", "guard.end_span.__code__ = fail.__code__"),
    ("the compile probe", "pauses.install_compiler(session(), type('M', (), {'__getattr__': fail})())"),
    ("the profiler probe", "profiler._Capture.__init__ = fail; capture()"),
    ("the profiler probe", "profiler._script_is_profiling = fail; capture()"),
    ("the profiler probe", "Captures.began = fail; capture()"),
    ("the profiler probe", "Captures.scratch_file = fail; capture()"),
    ("summarising profiles", "Captures._summarise = lambda _, __, trace, ___: fail(trace.unlink()); capture()"),
    ("the communication probe", "group(); peers._call_began = fail"),
    ("the process group probe", "session().group_changed = fail; group()"),
    ("the collectives probe", "group(); peers.messages.Messages.__init__ = fail; torch.distributed.barrier()"),
    ("sampling steps", "sampled_step.SampledStep.enter = fail"),
    ("sampling steps", "sampled_step.SampledStep.switch = fail"),
    ("timing modules", "module_times.ModuleTimes.measured = fail"),
    ("the memory probe", "gpuwatch.probes.torch.memory.gauge.Census = fail"),
    ("the NaN probe", "gpuwatch.probes.torch.numerics.probe._start = fail"),
    ("noting checkpoints", "gpuwatch.probes.torch.checkpoints.Checkpoint = fail"),
    ("counting FLOPs", "gpuwatch.probes.torch.arithmetic.step_count.StepCount.layer_began = fail"),
    ("counting FLOPs", "gpuwatch.probes.torch.arithmetic.nodes.cost_of = fail"),
    ("finding the run's length", "gpuwatch.probes.plans.loops.depth = fail"),
    ("recording the set-up", "gpuwatch.probes.torch.setup.weights_of = fail"),
    ("recording the tracker's config", "gpuwatch.probes.imports._finder.callbacks['tensorboardX.writer'][0](type('M', (), {'__getattr__': fail})())"),
    ("the learning rate probe", "session().scalars.observe = fail"),
    ("the settings probe", "torch_state._look_at_settings = fail"),
    ("the spawn probe", "gpuwatch.settings.Choices.plain = fail; pickle.loads(pickle.dumps(multiprocessing.current_process()._config['gpuwatch']))"),
    ("every torch probe", "guard.meet_compiler = fail; lifecycle._hook_torch(session(), torch)"),
    ("the exit probe", "session().note_exit = fail"),
    ("gpuwatch.log", "session().scalars.put = fail"),
    ("gpuwatch.phase", "explicit.clean_text = fail"),
    ("gpuwatch.step", "explicit._count = fail; gpuwatch.step()"),
]  # fmt: skip
# The run's own record cannot hold these.
UNRECORDED_FAULTS = [
    ("the fork probe", "session().renew = fail\nif os.fork(): sys.exit(os.wait()[1] >> 8)"),
    ("finishing", "Detector.finish = fail"),
    ("the search for what held memory", "gpuwatch.probes.torch.memory.failure._chain = fail"),
]
THREADS = [
    ("hardware sampling", "sampling.host.job.JobReader.read"),
    ("NVML", "sampling.gpu.nvidia.nvml.start"),
    ("the AMD backend", "sampling.gpu.amd.driver.names_in"),
    ("stack sampling", "sampling.stacks.sampler.StackSampler.next"),
    ("publishing", "timeline.record_builder.RecordBuilder.read"),
    ("recording", "records.journal.JournalWriter.append"),
    ("sweeping old sockets", "publishing.sweeping._file_system"),
    ("the environment's record", "session.environment.describe"),
]
RANKS_THREADS = [
    ("joining the other ranks", "membership.Membership._agree = fail"),
    ("the port for other nodes", "gateway.Gateway._listen = fail"),
]
FRAMEWORKS = {frameworks.name_of(probe.split(".")[0]) for probe in frameworks._PROBES.values()}
# tests/gpu/test_timing.py has these.
ON_A_GPU = ("device timing", "the allocator probe", "the transfer probe", "the graph probe")
# These go off for what the script does. tests/shim has them.
UNKNOWABLE = ("seeing updates", "following each thread")
OBSERVERS = (ModuleTimes, LineObserver)  # of sampled steps
WANDB = ("the W&B probe", "writing to W&B")
# tests/frameworks/test_loggers.py has these.
LOGGERS = ("the MLflow probe", "the TensorBoard probe", "writing to MLflow")
LOGGERS += ("writing to TensorBoard", "writing to tensorboardX")


def parts_that_can_go_off():
    """Every name that the source hands to one of the edges."""
    edges = {"guarded", "timed", "turn_off", "in_background", "start_thread", "as_pause", "before"}
    package, parts = Path(gpuwatch.__file__).parent, set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in edges:
                dotted = ".".join(path.relative_to(package.parent).with_suffix("").parts)
                module = importlib.import_module(dotted.removesuffix(".__init__"))
                with contextlib.suppress(NameError):  # a parameter, which is only handed on
                    name = next(a for a in map(ast.unparse, node.args) if not a.endswith("session"))
                    parts.add(eval(name, vars(module)))
    return parts


def test_no_part_that_can_go_off_is_left_out_here():
    tried = {part for part, _ in (*FAULTS, *UNRECORDED_FAULTS, *THREADS, *RANKS_THREADS)}
    # test_storage.py and test_socket.py have the socket's faults.
    listed = {backend.name for backend in BACKENDS} | {f"writing to {each}" for each in TRACKERS}
    listed |= {observer.probe for observer in OBSERVERS}
    assert parts_that_can_go_off() | FRAMEWORKS | listed == {
        *tried,
        *FRAMEWORKS,
        *WANDB,
        *LOGGERS,
        *UNKNOWABLE,
        *ON_A_GPU,
        "tracing lines",  # tests/shim/test_line_trace.py has its faults.
        "the socket",
    }


def is_the_only_one_off(part, said):
    return said.count(" is off") == said.count(f"{part} is off") == 1 and "Traceback" not in said


@pytest.mark.parametrize(("part", "fault"), FAULTS)
def test_only_that_probe_goes_off_and_the_weights_are_the_same(box, part, fault):
    box.variables["GLOO_SOCKET_IFNAME"] = "lo"
    report = box.train(TRAINING.format(fault=fault))
    assert is_the_only_one_off(part, box.stderr), box.stderr
    assert f"{part} is off (ZeroDivisionError: injected)".lower() in map(str.lower, report["notes"])
    assert report["steps"] == (0 if part == "the optimizer probe" else 5)


@pytest.mark.parametrize(("part", "fault"), UNRECORDED_FAULTS)
def test_in_a_forked_child_and_at_exit_too(box, part, fault):
    box.report = lambda: None
    box.train(TRAINING.format(fault=fault))
    assert is_the_only_one_off(part, box.stderr), box.stderr


def test_every_frameworks_probe_against_a_release_that_it_does_not_know(box):
    """Each is given a module that has nothing of what it looks for."""
    result = box.python("""
        import sys, types, gpuwatch
        from gpuwatch.probes import frameworks
        from gpuwatch.trackers.listing import TRACKERS
        for name in (*frameworks._PROBES, TRACKERS["W&B"][0]): sys.modules[name] = types.ModuleType(name)
        gpuwatch.watch(); gpuwatch.step()
    """)
    for part in (*FRAMEWORKS, "the W&B probe"):
        assert result.stderr.count(f"{part} is off") == 1, result.stderr
    assert result.returncode == 0 and "finished after 1 step" in result.stderr


def test_a_frameworks_handler_that_fails_leaves_its_method_as_it_was(box):
    result = box.python("""
        import gpuwatch
        gpuwatch.watch()
        from gpuwatch.probes.frameworks import hooks
        from gpuwatch.timeline.detector import Detector
        from support.watched import session
        class Trainer:
            def log(self, value): return value + 1
            def save(self, value): return value + 2
        hooks.before(session(), "one probe", Trainer, "log", lambda *_: 1 / 0)
        hooks.as_pause(session(), "another", Trainer, "save", "checkpoint")
        Detector.span_ended = lambda _: 1 / 0
        for step in range(2): print(Trainer().log(step), Trainer().save(step)); gpuwatch.step()
    """)
    assert result.stdout == "1 2\n2 3\n" and "finished after 2 steps" in result.stderr
    assert result.stderr.count("one probe is off") == result.stderr.count("another is off") == 1


@pytest.mark.parametrize(
    ("part", "target"), list(zip(WANDB, ("hooks._link", "Reporter._follow"), strict=True))
)
def test_the_wandb_probe_leaves_the_scripts_rows_as_they_were(box, part, target):
    result = box.python(f"""
        import sys, types, gpuwatch
        from support.box import wait_for
        class Run:
            disabled = False
            _config_callback, config = None, types.SimpleNamespace(_items=None)
            def _log(self, data): print(data)
            def _footer(): pass
            def _on_ready(self): print("ready")
            def _finish(self): print("finished")
        sys.modules["wandb"] = types.ModuleType("wandb")
        sys.modules["wandb.sdk.wandb_run"] = types.SimpleNamespace(Run=Run)
        gpuwatch.watch()
        from support.watched import session
        from gpuwatch.trackers.wandb import hooks
        from gpuwatch.trackers.reporter import Reporter
        {target} = lambda *_, **__: 1 / 0
        run = Run()
        for step in range(2): run._log(dict(loss=step)); gpuwatch.step()
        wait_for(lambda: session().off)
        run._finish()
    """)
    assert result.stdout == "{'loss': 0}\n{'loss': 1}\nfinished\n"
    assert is_the_only_one_off(part, result.stderr), result.stderr


@pytest.mark.parametrize(("part", "target"), THREADS)
def test_a_thread_of_ours_that_fails(box, part, target):
    result = box.python(f"""
        import gpuwatch, gpuwatch.{".".join(takewhile(str.islower, target.split(".")[:-1]))}
        from support.watched import session
        from support.box import wait_for
        gpuwatch.{target} = lambda *_, **__: 1 / 0
        gpuwatch.watch(); gpuwatch.step()
        wait_for(lambda: session().off)
        print("trained")
    """)
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert is_the_only_one_off(part, result.stderr), result.stderr


@pytest.mark.parametrize(("part", "fault"), RANKS_THREADS)
def test_a_thread_of_one_rank_that_fails(box, part, fault):
    box.variables["GLOO_SOCKET_IFNAME"] = "lo"
    box.train(f"""
        from gpuwatch.cluster import gateway, membership, nodes
        from support.box import wait_for
        from support.watched import session
        def fail(*arguments): raise ZeroDivisionError
        if rank := int(os.fork() == 0):
            nodes._this_node, nodes._address_towards = lambda: "far", lambda *_: "127.0.0.1"
            {fault}
        torch.distributed.init_process_group("gloo", f"file://{{os.getcwd()}}/group", rank=rank, world_size=2)
        if rank: wait_for(lambda: session().off)
        torch.distributed.all_reduce(total := torch.ones(1)); os.write(1, b"%.1f " % total.item())
        if not rank: sys.exit(os.wait()[1] >> 8)
    """)
    assert box.stdout.split() == ["2.0"] * 2 and is_the_only_one_off(part, box.stderr), box.stderr


def test_a_wrapped_static_or_class_method_stays_one(box):
    result = box.python("""
        import gpuwatch
        gpuwatch.watch()
        from gpuwatch.probes.frameworks import hooks
        from support.watched import session
        class Base:
            @staticmethod
            def load(value): return value
            @classmethod
            def make(kind): return kind.__name__
        class Derived(Base): pass
        hooks.as_pause(session(), "one probe", Base, "load", "checkpoint")
        hooks.before(session(), "another", Base, "make", lambda *_: None)
        print(Derived().load(1), Derived.make())
    """)
    assert result.stdout == "1 Derived\n" and " is off" not in result.stderr


def test_a_log_that_fails_leaves_the_scripts_phase_open(box):
    report = box.train("""
        class Unreadable:
            def __float__(self): raise KeyError("unreadable")
        optimizer = sgd()
        for x, y in DataLoader(rows(40), batch_size=8):
            train_on(x, y, optimizer)
            with gpuwatch.phase("eval"):
                gpuwatch.log(a=torch.tensor(1j)); gpuwatch.log(b=Unreadable()); train_on(x, y, optimizer)
    """)
    assert report["steps"] == 5 and is_the_only_one_off("gpuwatch.log", box.stderr)
