"""Poor terminals, each a real pty."""

import re
import shutil
import signal

import pytest

from support.box import GPUWATCH, wait_for
from support.recordings import Recording
from support.terminal import Terminal

SLOW_TO_READ_50_BY_12 = """
import pathlib, time
from textual.drivers.linux_driver import LinuxDriver
read, sizes = LinuxDriver._get_terminal_size, []

def slowly(driver):
    sizes.append(size := read(driver))
    while sizes[-1] == (50, 12):
        pathlib.Path(__file__).with_name("reading").touch()
        time.sleep(0.01)
    return size

LinuxDriver._get_terminal_size = slowly
"""


@pytest.fixture
def recorded(box):
    recording = Recording("训练 résumé")
    recording.gpus = [recording.gpu(temperature_c=61.0)]
    recording.train(20, data=60, forward=15, backward=20).finish().save(box.runs)
    return recording.run.id


def styles(terminal):
    """Every code in a sequence that sets colours or attributes."""
    sequences = re.findall(rb"\x1b\[([\d;]*)m", terminal.output)
    return {int(code) for sequence in sequences for code in sequence.split(b";") if code}


def test_resizing_down_to_50_by_12_keeps_the_finding_and_the_way_out(box, recorded):
    terminal = box.terminal(recorded, size=(120, 40))
    terminal.wait_for("CPU cores busy")
    terminal.resize((50, 12))
    lines = terminal.wait_for("Waiting for data", "61°C", "q quit").splitlines()
    assert lines[-1].endswith("q quit ") and "…" not in "".join(lines)
    terminal.resize((3, 2))
    terminal.resize((120, 40))
    terminal.wait_for("CPU cores busy", "q quit")


def test_a_resize_that_interrupts_the_reading_of_another_wins(box, recorded):
    box.write(SLOW_TO_READ_50_BY_12, "site/sitecustomize.py")
    terminal = box.terminal(recorded, PYTHONPATH=str(box.folder / "site"))
    terminal.wait_for("q quit")
    terminal.resize((50, 12))
    wait_for((box.folder / "site/reading").exists)
    terminal.resize((120, 40))
    terminal.wait_for("CPU cores busy", "q quit")
    assert "q quit" in terminal.text.splitlines()[-1]


def test_with_no_color_and_low_bandwidth_phases_differ_and_keys_are_answered(box, recorded):
    terminal = box.terminal(recorded, "--low-bandwidth", NO_COLOR="1")
    terminal.wait_for("low bandwidth", "■ data", "▓ forward", "▒ backward")
    terminal.press("?")
    terminal.wait_for("Keys")
    terminal.press("\x1b")  # alone, it is known from the start of a sequence only by a timeout
    terminal.wait_for("■ data")
    assert styles(terminal) <= {0, 1, 2, 3, 4, 7, 39, 49}


@pytest.mark.parametrize(
    ("flags", "variables"),
    [(["--ascii"], {}), ([], {"LC_ALL": "C"}), ([], {"PYTHONIOENCODING": "latin-1"})],
)
def test_ascii_keeps_its_columns_and_survives_keys_that_are_not_utf8(
    box, recorded, flags, variables
):
    terminal = box.terminal(recorded, *flags, **variables)
    lines = terminal.wait_for("???? r?sum?", "# data", "quit").splitlines()
    assert "?" not in "".join(lines[1:-1])
    terminal.press("\udce9\udcff?")
    assert "?" not in "".join(terminal.wait_for("Keys", "v more").splitlines()[1:-1])
    assert terminal.output.isascii()


def test_a_dumb_terminal_and_a_pipe_get_plain_lines(box, recorded):
    terminal = box.terminal(recorded, TERM="dumb")
    assert terminal.wait_for_exit() == 0
    for output in (terminal.output.decode(), box.gpuwatch(recorded).stdout):
        assert "Waiting for data" in output and "\x1b" not in output
    assert box.gpuwatch(recorded, "--once", "--ascii").stdout.isascii()


def test_sixteen_colours_are_used_and_sigterm_restores_the_terminal(box, recorded):
    terminal = box.terminal(recorded, TERM="xterm", COLORTERM="")
    terminal.wait_for("Waiting for data", "quit")
    assert 33 in styles(terminal) and not styles(terminal) & {38, 48}
    assert terminal.modes != terminal.first_modes
    terminal.process.terminate()
    terminal.wait_for_exit()
    assert terminal.modes == terminal.first_modes
    for mode, last in ((b"1049", b"l"), (b"25", b"h"), (b"1000", b"l"), (b"1006", b"l")):
        assert re.findall(rb"\x1b\[\?%b([hl])" % mode, terminal.output)[-1] == last


def test_after_a_stalled_link_the_view_shows_the_present(box, driver):
    log = box.folder / "calls"
    driver(GPUS=1, UTIL=17)
    terminal = box.terminal("--interval", "0.5")
    terminal.wait_for("17%")
    terminal.stall()
    driver(GPUS=1, UTIL=83, LOG=log)
    wait_for(lambda: log.exists() and log.read_text().count("GetUtilizationRates") > 2)
    terminal.stall(False)
    terminal.wait_for("83%")


@pytest.mark.system
def test_sigterm_ends_a_view_whose_link_never_comes_back(box, recorded):
    terminal = box.terminal(recorded)
    terminal.wait_for("quit")
    terminal.stall()
    terminal.process.terminate()
    assert terminal.process.wait() == 128 + signal.SIGTERM
    assert terminal.modes == terminal.first_modes


@pytest.mark.skipif(shutil.which("tmux") is None, reason="tmux is not installed")
def test_keys_and_clicks_pass_through_tmux(box, recorded, tmp_path_factory):
    tmux = ["tmux", "-u", "-f", "/dev/null", "-S", str(tmp_path_factory.mktemp("t") / "s")]
    command = [*tmux, "new", *GPUWATCH, recorded, ";", "set", "status", "off"]
    terminal = Terminal(command, box.environment(TERM="xterm", TMUX=""), (80, 24), True)
    try:
        terminal.wait_for("Waiting for data")
        terminal.click("5 Events")
        terminal.wait_for("No stall or pause")
        terminal.press("q")
        assert terminal.wait_for_exit() == 0
    finally:
        box.run(*tmux, "kill-server")
        terminal.process.wait()
