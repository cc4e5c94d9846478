"""Runs the commands that only read a recording in the test's own process, which is far quicker."""

import subprocess

from gpuwatch_tui.cli import main

_ONLY_READ = ("compare", "export", "report", "runs", "trace")


def run_commands_inside(box, capfd, monkeypatch):
    outside = box.gpuwatch

    def gpuwatch(*words, **variables):
        if variables or words[0] not in _ONLY_READ:
            return outside(*words, **variables)
        capfd.readouterr()
        with monkeypatch.context() as patch:
            patch.setenv("GPUWATCH_DIR", box.variables["GPUWATCH_DIR"])
            patch.setenv("LC_ALL", "C.UTF-8")
            patch.chdir(box.folder)
            code = main(list(words))
        return subprocess.CompletedProcess(words, code, *capfd.readouterr())

    box.gpuwatch = gpuwatch
