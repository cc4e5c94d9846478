"""Reinforcement learning, jobs that only infer, and sweeps: exactly, on a clock that the test moves."""

import pytest

from gpuwatch.timeline.batch_accounting import Pass
from gpuwatch.timeline.ledger import GAP
from gpuwatch.timeline.rollouts import Sign
from gpuwatch.timeline.states import Input
from gpuwatch_tui.diagnosis.verdict import judge_now, judge_whole
from gpuwatch_tui.model.window import Window
from gpuwatch_tui.outputs import objects, report
from support.recordings import Recording


@pytest.fixture
def job():
    job = Recording()
    job.wait(100)
    return job


def learn(job, updates=1):
    for _ in range(updates):
        job.forward(3)
        job.backward(5)
        job.update(1)


def learned(steps, **more):
    return {"startup": 100, "forward": 3 * steps, "backward": 5 * steps, "optimizer": steps} | more


def kinds(job):
    return [finding.kind for finding in judge_now(job.run).findings]


@pytest.mark.parametrize("grad", [False, True])
def test_acting_and_a_timed_environment_are_rollouts(job, grad):
    for _ in range(5):
        for _ in range(3):
            job.act(1, grad)
            job.wait(1)
            job.step_environment(4)
        learn(job, 2)
    assert job.times_ms() == learned(10, rollout=90)


def test_off_policy_a_target_network_is_forward_and_random_actions_are_rollouts(job):
    for step in range(10):
        if step % 2:
            job.infer(1, rows=1)
        job.step_environment(4)
        job.wait(2)
        job.infer(2, model=2)
        learn(job)
    assert job.times_ms() == learned(10, rollout=45, forward=50, other=20)


def test_small_calls_before_each_burst_of_updates_are_rollouts_and_no_stalls(job):
    for _ in range(5):
        for _ in range(100):
            job.act(1)
            job.wait(1)
            job.beat()
        learn(job, 20)
    job.beat()
    times = job.times_ms()
    assert times.pop("other", 0) + times.pop("rollout") == 1000 and times == learned(100)
    assert job.times_ms()["rollout"] >= 995
    assert (job.run.steps(), job.process.steps.events.by_cause, kinds(job)) == (100, {}, [])


def test_one_small_call_between_all_updates_becomes_a_rollout(job):
    for _ in range(100):
        job.act(1)
        learn(job)
    assert job.times_ms()["rollout"] >= 95


@pytest.mark.parametrize("sign", Sign)
def test_acting_with_gradients_needs_a_sign_from_a_stack_sample(job, sign):
    for _ in range(5):
        for _ in range(10):
            job.act(2, grad=True)
        job.detector.phases.rollouts.signs.add(sign)
        job.backward(5)
        job.update(1)
    assert job.times_ms() == {"startup": 100, "rollout": 100, "backward": 25, "optimizer": 5}


@pytest.mark.parametrize(
    "call",
    [
        pytest.param({}, id="validation"),
        pytest.param({"rows": 1}, id="validation, one sample at a time"),
        pytest.param({"training_mode": True}, id="validation in training mode"),
        pytest.param({"training_mode": True, "rows": 1, "given": Input.TOKENS}, id="text"),
        pytest.param({"training_mode": True, "rows": 4, "given": Input.OTHER}, id="images"),
        pytest.param({"training_mode": True, "rows": 1, "grad": True}, id="an unrolled RNN"),
        pytest.param({"training_mode": True, "rows": 1, "model": 2}, id="a teacher"),
    ],
)
def test_other_runs_of_calls_are_no_rollouts(job, call):
    for _ in range(5):
        for _ in range(20):
            job.infer(1, **call)
        learn(job, 10)
    assert "rollout" not in job.times_ms() and job.progress().steps == 50


def test_a_span_named_rollout_keeps_its_time_before_training(job):
    for _ in range(3):
        job.pause("rollout", 50)
        learn(job)
    assert job.times_ms() == learned(3, rollout=150)


@pytest.mark.parametrize(("environment_ms", "expected"), [(0.5, []), (9, ["host_code"])])
def test_only_a_slow_environment_is_a_finding(job, environment_ms, expected):
    for _ in range(20):
        for _ in range(20):
            job.act(1)
            job.sampled("rollout", 1, line=7, role="model")
            job.step_environment(environment_ms)
            job.sampled("rollout", environment_ms, line=9, role="environment")
        learn(job, 10)
        job.beat()
    assert kinds(job) == expected
    for finding in judge_now(job.run).findings:
        assert (finding.phase, finding.place.line) == ("rollout", 9)
        assert finding.lost_s == pytest.approx(3.6)


@pytest.mark.parametrize(("replay_ms", "expected"), [(1, []), (10, ["input_bound"])])
def test_an_agent_may_spend_a_little_on_its_replay_buffer(job, replay_ms, expected):
    for _ in range(300):
        job.step_environment(2)
        job.wait(replay_ms)
        job.detector.phases.fetch_estimates[GAP].add(is_fetch=True, weight_ns=1)
        job.sampled("data", replay_ms)
        learn(job)
    job.beat()
    assert kinds(job) == expected


def infer_over(job, feed, batches, calls=1):
    for _ in range(batches):
        job.fetch(2, feed)
        job.wait(1)
        for _ in range(calls):
            job.infer(5)
        job.beat()
    job.fetch(0, feed, samples=None)


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("as_validation", [False, True])
def test_each_batch_of_a_job_that_only_infers_is_a_step(job, calls, as_validation):
    if as_validation:
        job.detector.span_began("eval", automatic=True)
    for _ in range(2):
        infer_over(job, Pass(), 10, calls)
    job.detector.finish()
    times = job.times_ms()
    assert times.pop("forward") + times.pop("other") == 20 + 100 * calls
    assert times == {"startup": 100, "data": 40} and job.times_ms()["other"] >= 19
    assert (job.progress().steps, job.progress().samples) == (20, 160)


def test_with_no_loader_a_batch_ends_when_a_model_comes_round_again(job):
    for _ in range(10):
        job.infer(4, model=1)
        job.infer(1, model=2)
        job.wait(2)
    job.detector.finish()
    assert job.times_ms() == {"startup": 100, "forward": 50, "other": 20}
    assert job.progress().steps == 10


def test_validation_before_training_is_taken_back(job):
    infer_over(job, Pass(), 100)
    assert job.run.steps() == 99
    job.wait(200)
    for _ in range(10):
        job.step()
    job.beat()
    assert job.times_ms() == learned(10, startup=1100, data=10)
    assert (job.run.steps(), job.run.samples(), job.run.step_times().max) == (10, 80, 0.01)
    assert Window.recent(job.process, job.run.t_ns).seconds == pytest.approx(0.1)
    assert job.process.progress.at(500_000_000).time_ns.keys() == {"startup"}


def test_a_sweep_has_trials_and_no_finding_about_the_change_between_them(job):
    job.train(10, data=0)
    job.pause("checkpoint", 100)
    job.wait(7000)
    job.new_optimizer(2)
    job.feed = Pass()
    job.train(10, data=0, forward=12, by=2).finish()
    found = objects.report(job.run, verdict := judge_whole(job.run))
    assert [trial["steps"] for trial in found["trials"]] == [1112, 556]
    assert [trial["wall_s"] for trial in found["trials"]] == pytest.approx([10.008] * 2)
    assert [t["samples_per_s"] for t in found["trials"]] == pytest.approx([8000 / 9, 8000 / 18])
    times = found["time_s"]
    assert (times["startup"], times["checkpoint"], times["other"]) == (7.1, 0.1, 0)
    assert found["findings"] == [] and found["step_s"]["max"] == 0.018
    assert "The job trained 2 models" in "\n".join(report.lines(job.run, verdict))


def test_models_that_train_in_turn_are_one_trial(job):
    job.train(1).new_optimizer(2)
    job.train(1, by=2)
    assert len(job.process.trial_spans()) == 2
    job.train(1).train(1, by=2)
    assert [span.steps for span in job.process.trial_spans()] == [400]


@pytest.mark.parametrize("machine_grows_busier", [False, True])
def test_a_cost_that_keeps_growing_is_a_slowdown_at_its_line(job, machine_grows_busier):
    for second in range(20):
        factor = 1 + second / 30
        times = {"data": 0, "forward": 9 * factor - 6}
        if machine_grows_busier:
            times = {"data": 0, "forward": 3 * factor, "backward": 5 * factor, "optimizer": factor}
        job.sampled("forward", 3, line=7, role="model")
        job.sampled("forward", times["forward"] - 3, line=9, role="model")
        job.train(1, **times)
    found = [(f.kind, f.phase, f.place.line) for f in judge_now(job.run).findings]
    assert found == ([] if machine_grows_busier else [("slowdown", "forward", 9)])


def test_samples_between_two_inferences_say_nothing_of_the_next_fetch(job):
    learn(job)
    for _ in range(2):
        job.infer(1, model=2)
        job.detector.phases.fetch_estimates[GAP].add(is_fetch=True, weight_ns=1)
    job.infer(1, model=2)
    job.wait(10)
    learn(job)
    assert "data" not in job.times_ms()
