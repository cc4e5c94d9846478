import json
import signal

import pytest

from gpuwatch import settings
from gpuwatch_tui.sources.journal.catalog import Catalog
from support.box import TORCH_PRELUDE, wait_for
from support.forks import WATCH_NOW

MLP = """
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = sgd()
"""
ENDLESS = (
    MLP
    + """
    import select
    while not select.select([sys.stdin], [], [], 0)[0]:
        for x, y in DataLoader(rows(64), 8):
            train_on(x, y, optimizer); time.sleep(0.002)
"""
)
# Asks as the socket's thread does, but at a chosen point of the script.
ASKING = (
    MLP
    + """
    from support.watched import session
    from gpuwatch.records.requests import TakeProfile
    x, y = rows(8).tensors
    def train(steps):
        for _ in range(steps): train_on(x, y, optimizer)
    def ask(ticket, steps=5): session().captures.request(TakeProfile(ticket, steps))
    def settle(): session().captures.wait(100)
    train(3)
"""
)


def calls(profile):
    return {operator["name"]: operator["calls"] for operator in profile["operators"]}


def captures(box):
    return Catalog(box.runs).open(None).lead.captures


def test_a_live_job_gives_exactly_the_steps_asked_for(box):
    job = box.start_python(ENDLESS, prelude=TORCH_PRELUDE)
    box.wait_for_steps(5)
    for steps in (2, 5):
        [profile] = box.json("profile", "--steps", str(steps))["traces"]
        assert (profile["steps"], calls(profile)["aten::addmm"]) == (steps, 3 * steps)
    assert profile["flops_per_step"] == 2 * 8 * (3 * (4 * 8 + 8 * 8 + 8) - 4 * 8)
    assert profile["operators"][0]["allocated_bytes"] is None
    [counted] = box.json("profile", "--memory")["traces"]
    allocated = {each["name"]: each["allocated_bytes"] for each in counted["operators"]}
    assert allocated["aten::addmm"] == 5 * 4 * 8 * (8 + 8 + 1)
    assert "aten::addmm" in box.gpuwatch("profile").stdout
    assert "rank 3 cannot be reached" in box.gpuwatch("profile", "--rank", "3").stderr
    output, errors = job.communicate("\n")
    said = [line for line in errors.splitlines() if "Memory block of unknown size" not in line]
    assert (job.returncode, output, len(said)) == (0, "", 2), errors
    report = box.report()
    assert len(report["profiles"]) == 4
    assert report["samples"] == 8 * report["steps"]
    assert sum(report["time_s"].values()) == pytest.approx(report["wall_s"], rel=0.01)
    [again] = box.json("trace", box.runs / report["run"]["id"] / profile["file"])["traces"]
    assert (again["operators"], again["steps"]) == (profile["operators"], 5)
    result = box.gpuwatch("profile")
    assert result.returncode == 2 and "is finished" in result.stderr


@pytest.mark.system
def test_thirty_captures_in_one_job(box):
    report = box.train(ASKING + "    for ticket in range(30): ask(ticket, 2); train(3); settle()")
    assert [calls(profile)["aten::addmm"] for profile in report["profiles"]] == [6] * 30


@pytest.mark.parametrize(
    "ending",
    [
        "train(6); settle()",
        "train(2); session().detector.listener.give_up('a reason')",
        "session().captures.scratch_file = lambda: open('/no/such/folder'); train(6)",
    ],
)
def test_a_captures_events_are_freed_without_the_garbage_collector(box, ending):
    box.train(
        ASKING
        + f"""
    def alive(): return sum(type(each) is torch.autograd.profiler.profile for each in gc.get_objects())
    gc.disable(); ask(1); train(1); print(alive())
    {ending}; print(alive())
    """
    )
    assert box.stdout.split() == ["1", "0"]


def test_calls_self_times_and_arithmetic_agree_with_torch(box):
    box.train("""
        import json
        from torch.utils.flop_counter import FlopCounterMode
        body = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.GELU(),
            nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Conv2d(4, 4, 3, dilation=2),
            nn.Flatten(2), nn.Linear(144, 16), nn.LayerNorm(16))
        optimizer = torch.optim.AdamW(body.parameters())
        def step():
            hidden = body(torch.randn(4, 3, 16, 16))
            (hidden @ hidden.mT).sum().backward()
            optimizer.step(); optimizer.zero_grad()
        with FlopCounterMode(display=False) as counter: step()
        with torch.profiler.profile(record_shapes=True) as profiler:
            for _ in range(3): step()
        profiler.export_chrome_trace("torch.json")
        rows = {each.key: (each.count, each.self_cpu_time_total) for each in profiler.key_averages()}
        print(json.dumps([rows, counter.get_total_flops()]))
    """)
    expected, flops = json.loads(box.stdout)
    [found] = box.json("trace", "torch.json")["traces"]
    assert calls(found) == {name: count for name, (count, _) in expected.items()}
    for operator in found["operators"]:
        assert operator["self_cpu_s"] * 1e6 == pytest.approx(
            expected[operator["name"]][1], rel=0.01, abs=0.01
        )
    assert found["flops_per_s"] * found["wall_s"] == pytest.approx(3 * flops)
    spent = {family["name"] for family in found["families"] if family["self_cpu_s"]}
    assert spent >= {"convolution", "matrix multiply", "normalisation", "elementwise", "optimizer"}


def test_profiled_steps_count_but_stay_out_of_the_step_figures(box):
    report = box.train(
        ASKING
        + """
    ask(1, steps=2); train(1)
    for _ in range(2): time.sleep(1); train(1)
    train(4); settle()
    """
    )
    assert report["steps"] == 10 and report["profiles"][0]["first_step"] == 5
    assert report["time_s"]["profiling"] >= 2
    assert report["step_s"]["mean"] * 8 <= report["wall_s"] - report["time_s"]["profiling"]


def test_results_are_the_same_with_a_capture(box):
    script = ASKING + "    {}; train(8); print(model[0].weight.tolist(), torch.rand(1))"
    box.train(script.format("pass"))
    plain = box.stdout
    assert len(box.train(script.format("ask(1)") + "; settle()")["profiles"]) == 1
    assert box.stdout == plain


SCHEDULED = (
    "torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=2, active=2, repeat=1))"
)


@pytest.mark.parametrize(
    "overlap",
    [
        "ask(1); train(2); theirs = torch.profiler.profile(); theirs.start(); train(2)",
        "theirs = torch.profiler.profile(); theirs.start(); ask(1); train(2)",
        f"theirs = {SCHEDULED}; theirs.start(); ask(1); train(1); theirs.step(); theirs.step(); train(2)",
        f"ask(1); train(2); theirs = {SCHEDULED}; theirs.start(); theirs.step(); theirs.step(); train(2)",
    ],
)
def test_the_scripts_own_profiler_wins(box, overlap):
    report = box.train(
        ASKING
        + f"""
    {overlap}
    theirs.stop()
    print(next(each.count for each in theirs.key_averages() if each.key == "aten::addmm"))
    ask(2); train(6); settle()
    """
    )
    assert box.stdout == "6\n"
    assert "the script is using the profiler" in captures(box)[1].reason
    assert [calls(profile)["aten::addmm"] for profile in report["profiles"]] == [15]


def test_a_profiler_that_was_warming_up_before_watch_wins(box):
    box.variables["GPUWATCH"] = "0"
    early = f"    theirs = {SCHEDULED}; theirs.start(); {WATCH_NOW}"
    script = "    ask(1); train(3); theirs.step(); theirs.step(); train(1); theirs.stop()"
    box.train(early + ASKING + script)
    assert "the script is using the profiler" in captures(box)[1].reason


def test_a_profiler_on_another_thread_wins(box):
    box.train(
        ASKING
        + """
    def theirs():
        with torch.profiler.profile() as profiler: torch.ones(1).neg()
        print("aten::neg" in [each.key for each in profiler.key_averages()])
    ask(1, steps=100); train(2)
    thread = threading.Thread(target=theirs); thread.start()
    while thread.is_alive(): train(1); time.sleep(0.05)
    """
    )
    assert box.stdout == "True\n"


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("train(2)", 0),
        ("train(2); sys.exit(3)", 3),
        ("train(2); 1 / 0", 1),
        ("train(2); os.fork() or sys.exit(7); print(os.wait()[1] >> 8)", 0),
    ],
)
def test_exiting_during_a_capture(box, ending, code):
    box.train(ASKING + f"    ask(1); {ending}", code)
    assert box.stdout == "7\n" * ("fork" in ending)
    assert captures(box)[1].reason == "the job ended first"


def test_exiting_while_another_thread_trains_under_a_capture(box):
    script = """
    def work(): train(3); ask(1); train(2)
    thread = threading.Thread(target=work); thread.start(); thread.join()
    """
    assert box.train(ASKING.removesuffix("    train(3)\n") + script)["steps"] == 5


def test_workers_that_start_during_a_capture(box):
    report = box.train(
        ASKING
        + """
    ask(1, steps=6)
    for _ in range(3):
        for x, y in DataLoader(rows(32), 8, num_workers=1, multiprocessing_context="fork"): train_on(x, y, optimizer)
    settle()
    """
    )
    assert calls(report["profiles"][0])["aten::addmm"] == 18
    assert "Profiler clears events" not in box.stderr


def test_watch_can_take_one_by_itself_and_its_summary_outlives_the_job(box):
    script = (
        MLP
        + """
    from support.watched import session
    gpuwatch.watch(profile=True)
    x, y = rows(8).tensors
    while not session().captures._summarising: train_on(x, y, optimizer)
    session().captures.wait = lambda _: None
    """
    )
    box.train(script)
    [profile] = wait_for(lambda: box.report()["profiles"])
    assert profile["first_step"] > 10 and calls(profile)["aten::addmm"] == 15


@pytest.mark.parametrize(
    ("given", "period_s"),
    [
        (None, None),
        (False, None),
        (True, float("inf")),
        (600, 600),
        (" 10M ", 600),
        (0.5, None),
        ("soon", None),
    ],
)
def test_the_period_as_people_give_it(given, period_s):
    assert settings.profile_period_s(given) == period_s


@pytest.mark.system
def test_a_stuck_job_gets_a_clear_answer(box):
    script = """
        for x, y in DataLoader(rows(8)): loss_on(x, y).backward()
        threading.Event().wait()  # stuck
    """
    box.start_python(script, prelude=TORCH_PRELUDE)
    box.wait_for_steps(8)
    result = box.gpuwatch("profile")
    assert result.returncode == 1
    assert (
        "no steps to profile" in result.stderr
        and f"train.py:{box.line('# stuck')}" in result.stderr
    )


@pytest.mark.system
def test_p_in_the_view_shows_a_table_that_sorts_filters_and_compares(box):
    job = box.start_python(ENDLESS, prelude=TORCH_PRELUDE)
    view = box.terminal(size=(100, 30))
    view.wait_for("p profile")
    view.press("p")
    view.wait_for("Capture 1 of 1", "matrix multiply", "↓self CPU")
    view.press("p")
    view.wait_for("Capture 2 of 2", "change")
    view.press("s/addmq\x7fm")  # q is a letter here
    view.wait_for("↓calls", "/addmm")
    view.press("\r")
    text = view.wait_for("filter: addmm")
    assert "aten::addmm" in text and "aten::relu" not in text
    job.send_signal(signal.SIGKILL)
    view.wait_for("killed")
    view.press("p")
    view.wait_for("only a running job can be profiled")


@pytest.mark.system
@pytest.mark.parametrize("scenario", ["image", "audio"])
def test_a_diffusion_demo_learns(box, scenario):
    pytest.importorskip("diffusers")
    box.train(f"""
        from gpuwatch_demo import {scenario}_diffusion as demo
        losses = []
        def log(loss):
            losses.append(loss.item())
            if len(losses) == 30: sys.exit(print(sum(losses[-5:]) / sum(losses[:5])))
        gpuwatch.log = log
        sys.argv += ["--batch-size", "2"]
        demo.main()
    """)
    assert float(box.stdout) < 0.7


def test_a_capture_is_not_stopped_inside_a_cuda_graphs(box):
    box.train(
        ASKING
        + """
    from gpuwatch.probes.torch import profiler
    profiler._LONGEST_STEP_NS = profiler._LONGEST_IN_USUAL_STEPS = 0
    ask(1); train(2)
    torch.cuda.is_initialized = lambda: True
    with gpuwatch.phase("eval"), torch.no_grad():
        for in_graph in (True, False):
            torch.cuda.is_current_stream_capturing = lambda: in_graph
            model(x); print(torch.autograd._profiler_enabled())
    """
    )
    assert box.stdout == "True\nFalse\n" and "a long validation" in captures(box)[1].reason
