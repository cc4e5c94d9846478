"""`gpuwatch --ssh`, with a stand-in for ssh and the real gpuwatch at both of its ends."""

import json
import os
import re
import subprocess

import pytest

from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.sources.live.job_socket import runs_with_sockets
from gpuwatch_tui.sources.ssh import connection, messages
from support import hosts
from support.box import GPUWATCH, wait_for
from support.jobs import Job
from support.recordings import Recording


@pytest.fixture(autouse=True)
def standin(box):
    hosts.use_standin(box)
    for host in "ab":
        (box.folder / host).mkdir()


def job_on(box, host, name, steps):
    return Job(box, name, steps, GPUWATCH_DIR=str(box.folder / host / "runs"))


def test_a_snapshot_is_what_the_host_itself_prints_whatever_its_login_says(box, driver):
    driver(UTIL="95,3")
    name = "it's $(touch run) `touch run`"
    Recording(name).train(30, data=50).finish().save(box.folder / "a/runs")
    (box.folder / "a/login").write_text(r"printf 'Welcome\n\377\0gpuwatch stream, no newline'")
    program = "my env/it's $(touch path) !x \\ *"
    hosts.install_gpuwatch(box.folder / "a" / program)

    far = box.json("--once", name, "--ssh", "a", "--remote-path", f"~/{program}")
    there = box.gpuwatch("--once", name, "--json", GPUWATCH_DIR=str(box.folder / "a/runs"))
    assert far["runs"] == json.loads(there.stdout)["runs"]
    assert far["runs"][0]["findings"][0]["kind"] == "input_bound"
    assert [gpu["utilization_pct"] for gpu in far["gpus"]] == [95, 3]
    assert not {"run", "path"} & set(os.listdir(box.folder))
    assert "touch run" not in (box.folder / "ssh-arguments").read_text()


def test_a_run_in_a_folder_that_hosts_share_is_shown_once_from_where_it_runs(box):
    job_on(box, "b", "shared", 3)
    wait_for(lambda: runs_with_sockets(box.folder / "b/runs"), "the job")
    (box.folder / "a/runs").symlink_to(box.folder / "b/runs")

    def names():
        found = box.json("--once", "--ssh", "a", "--ssh", "b")["hosts"]
        named = {host["ssh"]: [run["name"] for run in host["runs"]] for host in found}
        return any(named.values()) and named

    assert wait_for(names) == {"a": [], "b": ["shared"]}


@pytest.mark.system
def test_tab_lists_every_hosts_jobs_and_a_lost_link_shows_age_not_death(box, driver):
    Recording("old-one").train(5, data=60).finish().save(box.folder / "a/runs")
    job = job_on(box, "b", "live-one", 20)
    terminal = box.terminal("--ssh", "a", "--ssh", "b")
    terminal.wait_for("live-one", "step 20", "on b")
    terminal.press("\t")
    wait_for(lambda: re.search(r"old-one +a +finished .*/s +Waiting for", terminal.read()))
    terminal.press("\t")
    for keys, shown in (
        ("G", ("old-one", "on a", "step ")),
        ("gj", ("No job", "on a")),
        ("j", ("No job", "on b")),
        ("g", ("live-one", "step 20")),
    ):
        terminal.press(f"\t{keys}\r")
        terminal.wait_for(*shown)

    (box.folder / "b/down").touch()
    for process in hosts.link_processes(box):
        if process.environ()["HOME"].endswith("/b"):
            process.kill()
    job.take(30)
    job.finish()
    screen = terminal.wait_for("b reconnecting", "running", "step 20")
    wait_for(lambda: terminal.read().count("s old") == 3, "the ages of the link and both GPUs")
    assert "killed" not in screen
    (box.folder / "b/down").unlink()
    assert "history is missing" not in terminal.wait_for("finished", "step 50", "on b")
    terminal.press("q")
    assert terminal.wait_for_exit() == 0
    wait_for(lambda: not hosts.link_processes(box), "the links to end")


def test_plain_lines_name_the_host_and_a_death_there_alerts_here(box):
    job = job_on(box, "b", "doomed", 5)
    viewer = box.start(
        *GPUWATCH, "--plain", "--ssh", "a", "--ssh", "b", "--on-alert", "cat > alert"
    )
    next(line for line in viewer.stdout if " b  doomed" in line)
    job.process.kill()
    job.process.wait()
    assert "killed" in next(line for line in viewer.stdout if "SIGKILL" in line)
    alert = box.folder / "alert"
    wait_for(lambda: alert.exists() and alert.read_text().endswith("\n"), "the alert")
    details = json.loads(alert.read_text())
    assert set(details) == {"schema", "kind", "summary", "host", "run", "finding", "gpu"}
    assert details["kind"] == "death"
    viewer.kill()
    wait_for(lambda: not hosts.link_processes(box), "the links to end with their viewer")


def test_plain_with_a_run_ends_with_it_and_an_unknown_run_is_an_error(box):
    Recording("done").train(5).finish().save(box.folder / "b/runs")
    result = box.gpuwatch("done", "--ssh", "a", "--ssh", "b")
    assert result.returncode == 0 and " b  done   finished" in result.stdout
    result = box.gpuwatch("other", "--ssh", "b")
    assert result.returncode == 2
    assert result.stderr.startswith("gpuwatch: b: no run is called 'other'")


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("exec /nowhere/gpuwatch", "say where the command is with --remote-path"),
        ("echo \"gpuwatch: no run is called '_stream'.\" >&2; exit 2", "too old"),
        (r"printf '\0gpuwatch stream 99 7.0\n'; cat", "its gpuwatch 7.0 has stream version 99"),
        ("echo 'ssh: connect to host a: No route' >&2; exit 255", "a: connect to host a: No route"),
        (r"printf '\033[2Jhello' >&2", "did not answer as gpuwatch does: ?[2Jhello"),
        ("exec yes", "printed over 1 MiB"),
        (rf"printf '\0gpuwatch stream {messages.VERSION} 1\nnoise'; cat", "stream is garbled"),
    ],
)
def test_a_host_that_cannot_serve_gets_one_clear_line(box, script, said):
    (box.folder / "a/login").write_text(f"{script}\nexit\n")
    result = box.gpuwatch("--once", "--ssh", "a")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert said in result.stderr


def test_a_name_that_ssh_or_a_shell_could_misread_never_reaches_ssh(box):
    for name in ("gpu-1.lab", "me@gpu_1", "me@uni@login", "::1", "ssh://me@[::1]:2222"):
        connection.check_host(name)
    for name in ("", "-V", "me@-V", "a b", "a;b", "$(a)", "`a`@b", "a\n", "ssh://%60a%60@b"):
        with pytest.raises(UsageError, match="--ssh takes"):
            connection.check_host(name)
    assert box.gpuwatch("--ssh", "a", "--ssh=-V").returncode == 2
    assert not (box.folder / "ssh-arguments").exists()


@pytest.mark.parametrize("path", ["-c", "a=b", "~; true/x", "$HOME/x", "a'b\"c\\", "~"])
def test_the_remote_shell_takes_a_path_as_it_is(path):
    words = subprocess.check_output(
        ["sh", "-c", f"printf '%s\\n' {connection.remote_command(path)}"]
    )
    assert words.decode().splitlines() == [path, "_stream"]


def test_messages_may_be_cut_anywhere_and_have_a_limit():
    sent = [
        messages.Find(b"exp-7"),
        messages.Ping(),
        messages.Subscribe(1, b"/runs/1", True, {0: (0, 9)}),
    ]
    parser = messages.parser_on_host()
    data = b"".join(map(messages.encode, sent))
    assert [message for byte in data for message in parser.feed(bytes([byte]))] == sent
    with pytest.raises(messages.GarbledError, match="claims"):
        parser.feed(messages.encode(messages.Find(bytes(1 << 20)))[:4])


def test_the_far_side_ends_when_its_viewer_falls_silent(box):
    script = """
        from gpuwatch_tui import cli
        from gpuwatch_tui.sources.ssh import streaming
        streaming.PATIENCE_S = 0.2
        cli.main(["_stream"])
    """
    stream = box.start_python(script)
    assert stream.wait() == 0  # with its input still open
    assert stream.stdout.buffer.readline() == messages.GREETING
