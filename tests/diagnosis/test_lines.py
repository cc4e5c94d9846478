"""Time by line, host code and the grounds for "healthy", on recordings with a simulated clock."""

import pytest
from msgspec.structs import replace

from gpuwatch.records.structs import LibraryCall, Place, ProbeOff, Site, SiteTime
from gpuwatch_tui.diagnosis.verdict import judge_whole
from gpuwatch_tui.outputs import all_clear, objects, report
from support.recordings import Recording

SOUND = {"data": 0.1, "forward": 4, "backward": 5, "optimizer": 1}


class Job(Recording):
    def on(self, phase, ms, line, function="main", in_worker=False, off_cpu=False, **site):
        """Adds a sample, as the shim records it."""
        made = Site(0, Place("/code/train.py", line, function), **{"call": None, "role": ""} | site)
        if made not in self._sites:
            self._sites[made] = len(self._sites)
            self.add(replace(made, id=self._sites[made]))
        ns, steps = int(ms * 1e6), self.detector.counter.steps
        time = SiteTime(
            self._sites[made], phase, in_worker, 1, ns, ns * off_cpu, 0, 0, steps, steps
        )
        self._sampled.append(time)

    def spend(self, ms, line, **site):
        self.wait(ms)
        self.on("other", ms, line, **site)

    def sound(self, seconds=5, each_step=lambda step: None):
        def sampled(step):
            self.on("forward", 4, 1, role="model", launches=True)
            each_step(step)

        return self.train(seconds, sampled, **SOUND)

    def report(self):
        return objects.report(self.run, judge_whole(self.run))

    def said(self):
        verdict = judge_whole(self.run)
        assert not verdict.findings
        return all_clear.of(verdict, self.run).in_one_line


def inside(*names):
    return tuple(LibraryCall(name, Place(f"/lib/{name}.py", 7, name, True)) for name in names)


def test_a_phases_lines_add_up_to_its_timed_total():
    job = Job()
    job.sound(5, lambda _: job.on("forward", 12, 2))
    found = job.report()
    forward_s = found["time_s"]["forward"]
    assert [(line["line"], line["phase"], line["seconds"]) for line in found["lines"]] == [
        (2, "forward", pytest.approx(0.75 * forward_s)),
        (1, "forward", pytest.approx(0.25 * forward_s)),
    ]
    assert "train.py:2 in main" in "\n".join(report.lines(job.run, judge_whole(job.run)))


def test_a_wait_for_workers_goes_to_their_lines():
    def each_step(_):
        job.on("data", 9, 5, role="fetch", scope="loop", inside=inside("queue.Queue.get"))
        job.on("data", 30, 20, "decode", in_worker=True)
        job.on("data", 10, 21, "decode", in_worker=True)

    job = Job()
    found = job.train(5, each_step, data=9).report()
    shares = {line["line"]: line["seconds"] / found["time_s"]["data"] for line in found["lines"]}
    assert shares == pytest.approx({20: 0.75, 21: 0.25})


def test_the_gain_is_that_of_the_blamed_helper_alone():
    def each_step(_):
        job.spend(3, 10, function="plot", scope="function")
        job.spend(3, 11, function="plot", scope="function")
        job.spend(4, 30)

    job = Job()
    [found] = job.sound(10, each_step).report()["findings"]
    assert found["advice"] == "Make plot (train.py:10) cheaper, or run it less often."
    assert found["speedup"] == pytest.approx(20.1 / 14.1, rel=0.01)
    assert "Another 20% of the time is at train.py:30 in main." in found["evidence"]


def test_a_frameworks_line_gives_way_to_the_costly_call_under_it():
    def each_step(_):
        job.spend(6, 9, scope="loop", inside=inside("lib.Hooks.run", "plots.Plot.draw"))
        job.spend(1, 9, scope="loop", inside=inside("lib.Trainer.log"))

    job = Job()
    found = job.sound(10, each_step).report()
    [finding] = found["findings"]
    assert (finding["line"], finding["call"]) == (9, "plots.Plot.draw")
    assert finding["summary"].endswith(
        "35% of the time, mostly in Plot.draw, called from train.py:9"
    )
    assert found["lines"][0]["file"] == "/lib/plots.Plot.draw.py"


def test_work_after_the_last_step_is_not_between_steps():
    job = Job().sound()
    job.spend(4000, 50)
    job.beat()
    assert job.finish().said().startswith("Healthy")
    assert job.report()["lines"][0]["line"] == 50


def test_what_happened_once_is_not_to_be_done_less_often():
    job = Job()
    job.sound(6, lambda step: step == 100 and job.spend(2000, 50))
    [found] = job.report()["findings"]
    assert found["advice"].startswith("It ran once, after step 100:")
    assert "less often" not in found["advice"] and "GPU" not in str(found)


@pytest.mark.parametrize(("ms", "launches", "count"), [(1, False, 1), (1, True, 0), (3, True, 1)])
def test_a_little_tensor_work_between_steps_is_no_finding(ms, launches, count):
    job = Job()
    job.sound(5, lambda _: job.spend(ms, 9, launches=launches))
    assert len(job.report()["findings"]) == count


def test_healthy_says_where_the_time_goes_and_what_was_checked():
    said = Job().sound().said()
    assert said.startswith("Healthy: no bottleneck found. The time goes to backward 50%, forward")
    assert "Checked: data, code between steps" in said
    assert "Not checked: hot spots (no step was traced)." in said and "GPU" not in said


def test_it_says_what_could_not_be_checked():
    job = Job().train(5, **SOUND)
    job.add(ProbeOff("the loader probe", "it broke"))
    assert "Not checked: lines (too few stack samples)" in job.said()
    assert "the loader probe (it is off)" in job.said()


@pytest.mark.parametrize(("state", "words"), [("failed", "failed"), ("killed", "was killed")])
def test_a_job_that_died_is_not_healthy(state, words):
    assert (
        Job()
        .sound()
        .finish(state)
        .said()
        .startswith(f"No bottleneck was named, but the job {words}")
    )


def test_a_job_that_hung_and_went_on_is_not_healthy():
    job = Job().train(200, forward=200, backward=200)
    job.wait(6000)
    job.beat()
    assert "once stood still for 6" in job.train(5, forward=200, backward=200).said()


def test_a_large_share_that_nothing_explains_is_not_healthy():
    job = Job()
    job.train(5, lambda _: job.wait(4), **SOUND)
    assert job.said().startswith("No bottleneck was named, but 29% of the time is spent outside")


def test_each_line_inside_a_library_has_only_its_own_time():
    job = Job()

    def in_a_transform(step):
        for line, ms in ((176, 2), (140, 1), (150, 1)):
            call = LibraryCall("vision.to_tensor", Place("/lib/vision.py", line, "to_tensor", True))
            job.spend(ms, 9, scope="loop", inside=(call,))

    lines = job.sound(each_step=in_a_transform).report()["lines"]
    seconds = {each["line"]: each["seconds"] for each in lines if each["file"] == "/lib/vision.py"}
    assert seconds[176] == pytest.approx(2 * seconds[140]) == pytest.approx(2 * seconds[150])
