"""The example in CONTRIBUTING.md, applied to a copy of the source."""

import json
import re
import shutil
import sys
from pathlib import Path

from support.contributing import examples

ROOT = Path(__file__).parents[2]
SCRIPT = """
import gpuwatch, pruner
gpuwatch.watch()
for _ in range(4): gpuwatch.step(); pruner.Pruner().prune()
gpuwatch.step()
"""
PRUNER = "import time\nclass Pruner:\n    def prune(self): time.sleep(0.05)"


def test_a_phase_is_one_declaration_and_its_probe(box):
    declaration, probe, listing = examples("Add a phase")
    shim = shutil.copytree(ROOT / "instrument/gpuwatch", box.folder / "source/gpuwatch")
    phases, frameworks = shim / "records/phases.py", shim / "probes/frameworks/__init__.py"
    phases.write_text(re.sub(r'(?=Phase\(\s*"other")', declaration, phases.read_text()))
    frameworks.write_text(re.sub('(?="keras":)', listing, frameworks.read_text()))
    frameworks.with_name("pruning.py").write_text(probe)
    box.write(PRUNER, "pruner.py")

    def output(*words):
        result = box.run(sys.executable, *words, PYTHONPATH=str(shim.parent))
        assert result.returncode == 0 and " is off" not in result.stderr, result.stderr
        return result.stdout

    output(str(box.write(SCRIPT)))
    report = json.loads(output("-m", "gpuwatch_tui", "report", "--json"))
    assert report["steps"] == 5 and report["time_s"]["pruning"] >= 0.2
    assert "pruning" in output("-m", "gpuwatch_tui", "report")
    output("-m", "gpuwatch_tui", "report", "--html", "page.html")
    assert "#ff87d7" in (box.folder / "page.html").read_text()
