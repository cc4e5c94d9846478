"""The manual's commands, run as they are written."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from gpuwatch_tui.commands import table
from support.box import wait_for
from support.recordings import Recording

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def shell(box, script):
    result = box.run("bash", "-ec", script, PATH=PATH)
    assert result.returncode == 0, result.stderr
    return result.stdout


def guide(box, name):
    """Saves a guide's example, and returns its blocks of commands and of output."""
    page = f"docs/guides/{name}.md"
    [script] = blocks(page, "python")
    box.write(script)
    return blocks(page, "sh"), blocks(page, "text")


def assert_says(printed, shown, *phrases):
    """Figures differ from run to run, so each phrase is looked for in both."""
    for text in (printed, shown):
        for phrase in phrases:
            assert phrase in " ".join(text.split()), text


@pytest.mark.system
def test_the_guide_to_an_idle_gpu(box):
    (find, fix), (finding, gain) = guide(box, "idle-gpu")
    assert_says(shell(box, find), finding, "Waiting for data", "at train.py:14 in __getitem__")
    assert_says(shell(box, fix), gain, "Faster", "gain is in data", "train.py, by an edit")


@pytest.mark.system
def test_the_guide_to_running_out_of_memory(box):
    [commands], [finding] = guide(box, "out-of-memory")
    run, report = commands.splitlines()
    assert "can't allocate memory" in box.run("bash", "-c", run, PATH=PATH).stderr
    phrases = "Out of memory: `scores` holds", "added at train.py:15", "Call .item() or .detach()"
    assert_says(shell(box, report), finding, *phrases)


@pytest.mark.system
def test_the_guide_to_a_nan(box):
    [commands], [finding] = guide(box, "nan-loss")
    phrases = "since step 77, whose batch held NaN", "indices 608 to 615", "step-60.pt"
    assert_says(shell(box, commands), finding, *phrases)


@pytest.mark.system
def test_the_guide_to_a_distributed_hang(box):
    (start, ask), [finding] = guide(box, "distributed-hang")
    box.start("bash", "-c", start, PATH=PATH)
    box.wait_for_steps(50)
    # A first look may come before both ranks have said what they wait in.
    wait_for(lambda: "Deadlock" in box.wait_for_finding("hang")["summary"], "the deadlock")
    phrases = "rank 0 is in barrier at train.py:13", "rank 1 is in all_reduce at train.py:10"
    assert_says(shell(box, ask), finding, "Deadlock", *phrases)


@pytest.mark.system
def test_the_guide_to_a_slower_job(box):
    (compare, report), (verdict, findings) = guide(box, "slower-job")
    assert_says(
        shell(box, compare), verdict, "Slower", "loss is in code between steps", "--track-mean"
    )
    assert_says(shell(box, report), findings, "Code between steps takes", "at train.py:15")


def test_the_readme(box):
    [line] = blocks("README.md", "python")
    box.write(line + "for _ in range(5): gpuwatch.step()")
    shell(box, "python train.py")
    lines = "".join(blocks("README.md", "sh")).splitlines()
    for command in (line.partition("#")[0].strip() for line in lines):
        if command == "gpuwatch":
            box.terminal().wait_for("finished", "quit")
        elif command.startswith("gpuwatch"):
            shell(box, command)
        elif command.startswith("make"):
            plan = shell(box, f"cd {ROOT}; {command} --dry-run")
            assert "gpuwatch demo" in plan or "pytest" in plan
    assert [run["steps"] for run in box.json("runs")["runs"]] == [5, 5]


def test_every_command_in_the_docs_and_the_help_parses():
    written = [
        line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()
    ]
    written += [
        f"gpuwatch {e}" for each in (table.VIEW, *table.COMMANDS.values()) for e in each.examples
    ]
    commands = [re.split(r" [|>&\\]", line)[0] for line in written if line.startswith("gpuwatch")]
    assert len(commands) > 40
    for command in commands:
        words = shlex.split(command, comments=True)[1:]
        first = words[0] if words else ""
        table.parser_for(first).parse_args(words[first in table.COMMANDS :])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("rep", "report"),
        ("report e", "exp-7"),
        ("profile --r", "--rank"),
        ("export --format p", "parquet perfetto"),
        ("demo ha", "hang"),
    ],
)
def test_completion_in_bash(box, typed, offered):
    Recording("exp-7").train(1).finish().save(box.runs)
    Recording("e$(touch x)", run_id="1234567890").train(1).finish().save(box.runs)
    script = f"""eval "$(gpuwatch completion bash)"; COMP_WORDS=(gpuwatch {typed})
        COMP_CWORD={len(typed.split())}; _gpuwatch || true; echo "${{COMPREPLY[@]}}" """
    assert shell(box, script).strip() == offered


@pytest.mark.system
def test_the_examples_for_contributors_pass_mypy(box):
    modules = [block for block in blocks("CONTRIBUTING.md", "python") if "import " in block]
    files = [str(box.write(text, f"example_{number}.py")) for number, text in enumerate(modules)]
    assert len(files) == 6
    shell(box, f"cd {ROOT}; mypy --cache-dir {box.folder / 'cache'} {' '.join(files)}")
