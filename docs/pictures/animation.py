"""Records the README's animation: a real demo in a real pty, from its finding to its fix.

The GPUs are those of the tests' NVML stand-in, so that it looks the same on any machine.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import painting
import pyte
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests"))

from support import standins  # noqa: E402
from support.terminal import Terminal  # noqa: E402

SIZE = (104, 30)
GPUWATCH = [sys.executable, "-m", "gpuwatch_tui"]
FRAME_MS = 500


def screen_of(output: bytes, size: tuple[int, int] = SIZE) -> pyte.Screen:
    screen = pyte.Screen(*size)
    pyte.ByteStream(screen).feed(painting.for_pyte(output))
    return screen


class Film:
    def __init__(self) -> None:
        self.pictures: list[Image.Image] = []
        self.lengths_ms: list[int] = []

    def add(self, terminal: Terminal, caption: str, length_ms: int = FRAME_MS) -> None:
        terminal.receive()
        heading = screen_of(f"\x1b[1;7m {caption:{SIZE[0] - 1}}".encode(), (SIZE[0], 2))
        parts = [painting.paint(heading), painting.paint(screen_of(terminal.output))]
        picture = Image.new("RGB", (parts[0].width, sum(part.height for part in parts)))
        picture.paste(parts[0])
        picture.paste(parts[1], (0, parts[0].height))
        self.pictures.append(picture)
        self.lengths_ms.append(length_ms)

    def watch(self, terminal: Terminal, caption: str, seconds: int) -> None:
        """Takes a picture each second, and plays them twice as fast."""
        for _ in range(seconds):
            time.sleep(1)
            self.add(terminal, caption)

    def save(self, path: Path) -> None:
        first, *rest = self.pictures
        first.save(path, save_all=True, append_images=rest, duration=self.lengths_ms, loop=0)


def record(environment: dict[str, str]) -> Film:
    film = Film()

    def start(*arguments: str) -> Terminal:
        return Terminal([*GPUWATCH, *arguments], environment, SIZE, controlling=True)

    def read_to_the_end(terminal: Terminal) -> None:
        while terminal.process.poll() is None:
            terminal.receive()
        terminal.receive()

    def leave(terminal: Terminal) -> None:
        terminal.press("q")
        read_to_the_end(terminal)

    slow = start("demo")
    slow.wait_for("Waiting for data")
    time.sleep(5)
    film.watch(slow, "$ gpuwatch demo", 8)
    slow.press("\r")
    slow.wait_for("Judged on")
    film.add(slow, "Enter shows the evidence, and the line", 4000)
    leave(slow)

    fixed = start("demo", "--fixed")
    fixed.wait_for("Healthy")
    time.sleep(5)
    film.watch(fixed, "$ gpuwatch demo --fixed", 8)
    leave(fixed)

    sides = ["demo-slow-data", "--vs", "demo-slow-data-fixed"]
    compared = start("compare", *sides)
    read_to_the_end(compared)
    compared.output = b"\n".join(compared.output.split(b"\n")[: SIZE[1]])
    film.add(compared, f"$ gpuwatch compare {' '.join(sides)}", 4000)
    return film


def main() -> None:
    with tempfile.TemporaryDirectory() as runs:
        environment = os.environ | {
            "GPUWATCH_DIR": runs,
            "TERM": "xterm-256color",
            "LC_ALL": "C.UTF-8",
            "LD_LIBRARY_PATH": str(standins.build_nvml().parent),
            "NVML_STANDIN_GPUS": "2",
        }
        record(environment).save(ROOT / "docs/pictures/demo.gif")


if __name__ == "__main__":
    main()
