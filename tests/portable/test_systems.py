"""What works on macOS and Windows. There, run it by itself, since the other tests need Linux:

    pytest --confcutdir tests/portable tests/portable

On Linux it runs for both, in a Python from which launch.py has taken what they lack.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuwatch import system
from gpuwatch_tui.commands import table
from support.traces import TraceBuilder

HERE = Path(__file__).parent
SYSTEMS = ["macOS", "Windows"] if system.IS_LINUX else [system.NAME]


class Laptop:
    """Has two recordings from Linux, which are also the runs of its host behind ssh."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.command = [sys.executable, str(HERE / "launch.py"), name]
        self.runs = folder / "träning runs"
        self.short, self.long = str(self.runs / "format-1"), str(self.runs / "format-1-long")
        for run in (self.short, self.long):
            shutil.copytree(HERE.parent / "records" / Path(run).name, run)
        self.variables = {k: v for k, v in os.environ.items() if "GPUWATCH" not in k}
        self.variables |= {"GPUWATCH_DIR": str(self.runs), "TERM": "xterm-256color"}

    def run(self, *words, code=0):
        result = subprocess.run(
            [*self.command, *words],
            env=self.variables,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
        return result

    def json(self, *words):
        return json.loads(self.run(*words, "--json").stdout)

    def script(self, text):
        (self.folder / "script.py").write_text(text)
        return self.run("script.py")


@pytest.fixture(params=SYSTEMS)
def laptop(request, tmp_path):
    return Laptop(request.param, tmp_path)


def test_recordings_are_listed_explained_compared_and_exported(laptop):
    report = laptop.json("report", laptop.long, "--html", "page.html")
    assert report["steps"] in [run["steps"] for run in laptop.json("runs")["runs"]]
    assert report["steps"] > 0 and "<svg" in (laptop.folder / "page.html").read_text("utf-8")
    assert report["run"]["name"] in laptop.run("compare", laptop.long, "--vs", laptop.short).stdout
    rows = laptop.run("export", laptop.long, "--format", "jsonl").stdout.splitlines()
    assert sum(json.loads(row)["steps"] for row in rows) == report["steps"]


def test_a_long_journal_is_sampled_to_the_same_totals(laptop):
    script = f"""
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.journal.sampling import Depth
whole, part = (Catalog().open({laptop.long!a}, d) for d in (None, Depth(8192, 0, 0, True)))
print(part.has_unread_parts, part.steps() == whole.steps(), part.damaged_frames)
"""
    assert laptop.script(script).stdout.split() == ["True", "True", "0"]


def test_a_trace_is_summarised(laptop):
    trace = TraceBuilder(steps=1)
    trace.launch("aten::mm", 0, "gemm", 10, 20)
    trace.save(laptop.folder / "trace.json")
    [summary] = laptop.json("trace", ".")["traces"]
    assert [kernel["name"] for kernel in summary["gpu"]["kernels"]] == ["gemm"]


def test_a_host_is_read_through_ssh(laptop):
    here = laptop.json("--once", laptop.long)
    there = laptop.json("--once", laptop.long, "--ssh", "gpu1")
    assert there["runs"] == here["runs"] and there["runs"][0]["steps"] > 0
    assert here["host"]["cores"] > 0 and here["host"]["cores_busy"] is None
    assert " gpu1  " in laptop.run(laptop.short, "--ssh", "gpu1").stdout


def test_the_live_view_stays_open_until_it_is_quit(laptop):
    if laptop.name == "Windows":
        pytest.skip("Windows has no live view")
    from support.terminal import Terminal

    command = [*laptop.command, "--ssh", "gpu1", laptop.long]
    terminal = Terminal(command, laptop.variables, (80, 24), controlling=True)
    try:
        terminal.wait_for("on gpu1", "finished")
        terminal.press("?")
        terminal.wait_for("Keys")
        terminal.press("q")
        assert terminal.wait_for_exit() == 0
    finally:
        terminal.process.kill()


def test_watch_says_in_one_line_that_it_needs_linux_and_the_script_goes_on(laptop):
    result = laptop.script("""
import gpuwatch
gpuwatch.watch(); gpuwatch.watch()
for batch in gpuwatch.batches([1, 2]):
    with gpuwatch.phase("work"):
        gpuwatch.log(loss=batch)
    gpuwatch.step()
print("trained")
""")
    said = (
        f"gpuwatch: not watching, and training goes on (it needs Linux, and this is {laptop.name})"
    )
    assert (result.stdout, result.stderr.strip()) == ("trained\n", said)


def test_every_command_has_its_help_and_those_that_need_linux_say_so(laptop):
    names = list(table.COMMANDS)
    laptop.script(f"from gpuwatch_tui.commands import table\nlist(map(table.parser_for, {names}))")
    assert f"does not work on {laptop.name}" in laptop.run("stacks", "1", code=2).stderr
    doctor = laptop.run("doctor", code=0 if shutil.which("ssh") else 1)
    assert f"this is {laptop.name}" in doctor.stdout


def test_one_module_asks_which_system_this_is():
    sources = [
        path for root in ("instrument", "tui") for path in (HERE.parents[1] / root).rglob("*.py")
    ]
    asking = [
        p.name
        for p in sources
        if any(w in p.read_text("utf-8") for w in ("sys.platform", "os.name"))
    ]
    assert asking == ["system.py"]
