"""`hot_spot`, on the real timeline with a simulated clock and invented traces."""

import pytest
from msgspec.structs import replace

from gpuwatch.records.places import Place
from gpuwatch.records.structs import LibraryCall, Lines, Site, SiteTime
from gpuwatch.records.traced_steps import ModuleCalls, Operators, TracedNode, TracedStep, Weights
from gpuwatch_tui.diagnosis.verdict import judge_recent, judge_whole
from support.recordings import Recording

MS = 1_000_000
FILE = "/code/train.py"
WEIGHTS = Weights(6, 1_000_000)


def node(line, ms, backward_ms=0, count=0, sequential=1, **fields):
    """A line of a helper function, unless `fields` say otherwise."""
    operators = Operators(count, sequential, fields.pop("elements", count), backward_ms * MS)
    usual = {"parent": None, "kind": "line", "phase": "forward", "runs": 1, "events": 0}
    usual |= {"recorded_operators": count, "operators": operators}
    place = Place(fields.pop("file", FILE), line, fields.pop("function", f"helper{line}"))
    place = replace(place, library=place.file != FILE)
    return TracedNode(**usual | fields, place=place, time_ns=int(ms * MS))


def layers(ms, backward_ms, dtype="float32", flops=300_000_000):
    module = ModuleCalls("head", "Linear", 3, True, flops, 1_000_000, 1000, dtype)
    return node(2, ms, backward_ms, count=3, sequential=3, kind="layer", runs=3, module=module)


MODEL = layers(3, 6)
UPDATE = node(3, 1, kind="update", phase="optimizer")


class Traced(Recording):
    """Trains for 20 s, in steps that are all like the traced one."""

    def __init__(self, *nodes, weights=WEIGHTS, collecting_ms=0, **fields):
        super().__init__()
        phases = {"data": 0, "backward": sum(n.operators.backward_ns for n in nodes) / MS}
        for phase in ("forward", "optimizer", "other"):
            phases[phase] = sum(n.time_ns for n in nodes if n.phase == phase) / MS
        between_ms = phases.pop("other")
        self.add(TracedStep(0, list(nodes), 0, True, weights, float32_flops_per_s=1e11, **fields))

        def between_steps(_):
            self.wait(between_ms)
            if collecting_ms:
                self.collect(collecting_ms)

        self.train(20, between_steps, **phases)

    def samples(self, line, phase, seconds, call=None):
        time = SiteTime(line, phase, False, 100, int(seconds * 1e9), 0)
        site = Site(line, Place(FILE, line, f"helper{line}"), call, "")
        self.add(site, Lines(self.now_ns, [time]))
        return self

    def findings(self):
        return judge_whole(self.run).findings

    def only(self):
        (found,) = self.findings()
        assert found.kind == "hot_spot"
        return found


def loop(**fields):
    return node(41, 10, 20, **{"count": 3000, "sequential": 10, "runs": 300} | fields)


def test_a_loops_gain_counts_its_backward_pass():
    found = Traced(MODEL, UPDATE, loop()).only()
    assert found.summary == (
        "A Python loop of 3,000 small operations takes 75% of the time, at train.py:41 in helper41"
    )
    assert found.speedup == pytest.approx(3.95, abs=0.03)


def test_a_loops_gain_leaves_the_work_on_its_elements():
    found = Traced(MODEL, UPDATE, loop(elements=6_000_000)).only()
    assert found.lost_s == pytest.approx(15, abs=0.1)
    assert found.speedup == pytest.approx(2.1, abs=0.03)


def test_a_line_in_a_module_names_it_and_one_run_for_each_of_many_modules_is_no_loop():
    def block(instances):
        module = ModuleCalls("blocks.0", "Block", instances, True)
        return node(9, 0, kind="module", runs=instances, module=module)

    assert Traced(block(1), loop(parent=0), MODEL).only().module == "blocks.0"
    many = loop(parent=0, sequential=3000)
    assert Traced(block(300), replace(many, operators=LAYERLIKE), MODEL).findings() == []


LAYERLIKE = Operators(3000, 3000, 3000, 20 * MS, has_model_arithmetic=True)


def test_a_recurrence_is_not_told_to_batch_and_a_short_one_is_sound():
    assert "nn.LSTM" in Traced(MODEL, loop(sequential=3000)).only().advice
    assert Traced(MODEL, loop(runs=20, operators=LAYERLIKE)).findings() == []


def test_a_loop_in_a_library_is_blamed_on_the_line_that_calls_it_unless_that_trains():
    inside = loop(parent=0, file="/site-packages/crf.py")
    assert Traced(node(7, 0), inside, MODEL).only().place.line == 7
    trainer = node(7, 0, is_in_loop_function=True)
    inner = node(90, 0, parent=0, file="/site-packages/trainer.py", is_in_loop_function=True)
    assert Traced(trainer, inner, replace(inside, parent=1), MODEL).only().place.line == 41


def test_averaging_between_steps_is_said_once():
    job = Traced(MODEL, UPDATE, node(20, 6, phase="other", runs=400, operations=2400))
    assert "_foreach_" in job.samples(20, "other", 7.5).only().advice


def test_a_loop_that_turned_out_to_be_a_fetch_is_left_to_its_own_rule():
    job = Traced(MODEL, UPDATE, node(20, 6, phase="other", runs=400, operations=2400))
    assert "hot_spot" not in [found.kind for found in job.samples(20, "data", 7.5).findings()]


def test_collections_that_a_loop_sets_off_are_part_of_its_gain():
    job = Traced(MODEL, UPDATE, loop(), collecting_ms=10)
    assert [found.kind for found in job.findings()] == ["hot_spot", "gc"]
    job.samples(41, "forward", 6)
    assert job.samples(41, "gc", 4).only().lost_s == pytest.approx(0.75 * 16 + 4, rel=0.02)


def test_a_custom_functions_forward_has_a_gradient_though_it_records_nothing():
    function = node(9, 0, 0, count=1, kind="function")
    assert Traced(function, node(8, 10, parent=0), MODEL, UPDATE).findings() == []


def test_a_trace_that_was_cut_short_takes_its_times_from_samples():
    job = Recording()
    cut = node(41, 5, runs=30_000, operations=90_000, recorded_operators=60_000)
    job.add(TracedStep(0, [cut], 0, is_whole=False))
    job.train(20, data=0, forward=400, backward=600, optimizer=0)
    site = Site(0, cut.place, None, "model")
    job.add(site, Lines(job.now_ns, [SiteTime(0, "forward", False, 60, 6000 * MS, 0)]))
    (found,) = judge_whole(job.run).findings
    assert found.advice.startswith("Replace the loop") and found.lost_s == pytest.approx(15)


def test_layers_that_the_loss_does_not_use_count_only_inside_a_trained_model():
    model = node(9, 0, kind="module", module=ModuleCalls("", "Net", 1, True))
    unused = replace(layers(10, 0, flops=10**9), operators=Operators())
    used = replace(MODEL, parent=0)
    assert "does not use" in Traced(model, used, replace(unused, parent=0)).only().summary
    assert Traced(model, used, unused).findings() == []


def test_one_trace_is_not_believed_about_a_wait():
    assert Traced(MODEL, UPDATE, node(8, 10, blocked_ns=10 * MS)).findings() == []


def test_a_model_that_is_built_in_each_step_is_no_wait_for_data():
    job = Traced(MODEL, UPDATE, node(20, 10, phase="other", modules_built=12))
    latest = job.samples(20, "data", 10).process.progress.items[-1]
    time_ns = latest.time_ns | {"data": latest.time_ns["other"], "other": 0}
    job.process.progress.items[-1] = replace(latest, time_ns=time_ns, data_sampled=True)
    assert job.only().speedup == pytest.approx(2, abs=0.02)


def test_work_without_gradient_is_found_but_not_in_a_frozen_model():
    assert Traced(MODEL, UPDATE, node(8, 10)).only().speedup == pytest.approx(2, abs=0.02)
    frozen = node(9, 0, kind="module", module=ModuleCalls("", "Encoder", 1, True))
    attention = node(8, 10, parent=0, multiplies_matrices=True)
    assert Traced(frozen, attention, MODEL, UPDATE).findings() == []


@pytest.mark.parametrize(
    ("ms", "weights", "advice"),
    [
        (12, Weights(6, 2_000_000), None),
        (60, Weights(6, 2_000_000), "less often than every step"),
        (60, Weights(6, 20_000_000, 19_000_000), "sparse=True"),
        (60, Weights(2000, 1_000_000), "fused=True"),
    ],
)
def test_an_optimizer_is_set_against_an_ordinary_adam(ms, weights, advice):
    job = Traced(MODEL, node(3, ms, kind="update", phase="optimizer"), weights=weights)
    assert advice in job.only().advice if advice else job.findings() == []


def test_a_slow_dtype_is_found_and_a_large_model_or_a_quick_dtype_is_not():
    found = Traced(layers(30, 60, "float16"), UPDATE).only()
    assert (found.advice, found.module) == ("Run the model in float32.", "head")
    assert found.speedup == pytest.approx(8.2, abs=0.1)
    assert Traced(layers(30, 60, flops=3_000_000_000), UPDATE).findings() == []
    assert Traced(layers(3, 6, "bfloat16"), UPDATE).findings() == []


def test_a_slow_line_with_no_known_fix_is_described_and_promises_nothing():
    found = Traced(MODEL, UPDATE, node(8, 8, 2, count=2, elements=1000)).only()
    assert found.summary.startswith("50% of the time is at train.py:8 in helper8, in 2 operators")
    assert found.speedup is None


@pytest.mark.parametrize(("call", "lines"), [("np.histogram", [25]), ("torch.nn.Linear", [])])
def test_work_that_the_traced_steps_missed_is_found_by_samples(call, lines):
    job = Traced(MODEL, UPDATE)
    job.train(20, data=0, forward=103, backward=6, optimizer=1)
    found = [f for f in job.samples(25, "forward", 18, call).findings() if f.kind != "slowdown"]
    assert [finding.place.line for finding in found] == lines
    assert not lines or job.findings()[0].kind == "hot_spot"


def test_a_librarys_occasional_hook_is_found_under_the_line_that_calls_the_model():
    job = Traced(layers(30, 6, flops=3 * 10**9), UPDATE)
    job.train(20, data=0, forward=130, backward=6, optimizer=1)
    inside = (LibraryCall("tracker.look", Place("/site-packages/tracker.py", 4, "look", True)),)
    site = Site(0, MODEL.place, "tracker.look", "model", inside=inside)
    job.add(site, Lines(job.now_ns, [SiteTime(0, "forward", False, 100, 14_000 * MS, 0)]))
    assert job.findings()[0].summary.startswith("Work that only some steps do")


def test_an_optimizer_that_a_framework_calls_is_not_occasional_work():
    job = Traced(layers(30, 6, flops=3 * 10**9), UPDATE)
    job.train(20, data=0, forward=30, backward=6, optimizer=100)
    place = Place("/site-packages/framework.py", 4, "step", True)
    inside = (LibraryCall("framework.Optimizer.step", place),)
    site = Site(0, UPDATE.place, "framework.fit", "upkeep", "loop", inside=inside)
    job.add(site, Lines(job.now_ns, [SiteTime(0, "optimizer", False, 100, 14_000 * MS, 0)]))
    assert not any(f.summary.startswith("Work that only some steps do") for f in job.findings())


def test_a_hook_on_layers_of_several_kinds_is_one_cause():
    # The loss reads one of the fifty results that the second has kept.
    hooks = [node(41, 2, count=n, recorded_operators=50, parent=n, is_in_hook=True) for n in (0, 1)]
    found = Traced(layers(2, 3), layers(1, 3), UPDATE, *hooks).only()
    assert found.summary.startswith("A hook that trains nothing takes 29%")


@pytest.mark.parametrize(("copied", "kinds"), [(6_000_000, ["hot_spot"]), (100_000, [])])
def test_a_product_that_copies_its_broadcast_is_found_and_one_that_does_not_is_sound(copied, kinds):
    operators = Operators(
        6, 6, copied, 10 * MS, has_model_arithmetic=True, broadcast_elements=6_000_000
    )
    found = Traced(MODEL, UPDATE, node(41, 5, count=6, operators=operators)).findings()
    assert [each.kind for each in found] == kinds


def test_samples_give_the_time_of_a_cause_that_has_grown_since_the_trace():
    job = Traced(MODEL, UPDATE, node(41, 1, is_in_hook=True))
    assert not job.findings()
    job.train(20, data=0, forward=7, backward=6, optimizer=1)
    found = next(f for f in job.samples(41, "forward", 10).findings() if f.kind == "hot_spot")
    assert (found.place.line, found.lost_s) == (41, pytest.approx(10))


def test_one_trace_in_three_or_one_that_samples_belie_supports_no_finding():
    job = Traced(MODEL, UPDATE, node(8, 10))
    assert job.samples(2, "forward", 10, "torch.nn.Linear").findings() == []
    job = Traced(MODEL, UPDATE, node(8, 10))
    usual = TracedStep(job.now_ns, [layers(13, 6, flops=10**9), UPDATE], 0, True, WEIGHTS)
    job.add(usual, usual)
    assert job.findings() == []


@pytest.mark.parametrize(("without_torch", "lines"), [(True, [5]), (False, [])])
def test_with_no_trace_samples_find_work_in_the_model_that_is_not_torchs(without_torch, lines):
    job = Recording().train(10, data=0, forward=10, backward=5, optimizer=1)
    site = Site(0, Place(FILE, 5, "forward"), "np.sort", "model", without_torch=without_torch)
    job.add(site, Lines(job.now_ns, [SiteTime(0, "forward", False, 50, 5000 * MS, 0)]))
    assert [found.place.line for found in judge_whole(job.run).findings] == lines


def test_beside_a_hang_nothing_is_said_about_speed():
    job = Traced(MODEL, UPDATE, loop())
    job.wait(60_000)
    job.train(0)
    assert [found.kind for found in judge_recent(job.run).findings] == ["hang"]


def test_small_change_in_a_very_short_step_is_no_finding():
    job = Recording()
    job.add(TracedStep(0, [node(8, 0.2), layers(0.1, 0)], 0, True, WEIGHTS))
    assert (
        judge_whole(job.train(1, data=0, forward=0.3, backward=0.1, optimizer=0).run).findings == []
    )
