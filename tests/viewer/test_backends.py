"""A second make of GPU, added as CONTRIBUTING.md says: one module, and its place in the list."""

import json

import pytest

from support.box import wait_for
from support.contributing import examples

BACKEND = examples("Add a GPU backend")[0]
LISTING = """
from acme_backend import AcmeBackend
from gpuwatch.sampling.gpu import BACKENDS
BACKENDS.append(AcmeBackend())
"""
DRIVER_CHECKS = """
    import itertools, json
    from gpuwatch_tui.sources import checks
    print(json.dumps(list(itertools.takewhile(lambda c: c.name == "driver", checks.run_all()))))
"""


@pytest.fixture(autouse=True)
def listed(box):
    box.write(BACKEND, "site/acme_backend.py")
    box.write(LISTING, "site/sitecustomize.py")
    box.variables["PYTHONPATH"] = str(box.folder / "site")


def plug_in(box):
    (box.folder / "acme").mkdir()
    box.write("42", "acme/card0/busy")
    box.write("", "acme/card0/pids")


def shown(snapshot):
    return [(gpu["index"], gpu["name"], gpu["utilization_pct"]) for gpu in snapshot["gpus"]]


def driver_checks(box):
    return [(state, detail) for _, state, detail, _ in json.loads(box.python(DRIVER_CHECKS).stdout)]


def test_its_card_is_numbered_after_those_of_a_slower_backend(box, driver):
    driver(GPUS=2, DELAY_MS="nvmlInit*=300")
    plug_in(box)
    cards = [(0, "Stand-in GPU", 11), (1, "Stand-in GPU", 22), (2, "Acme 1", 42)]
    assert shown(box.json("--once")) == cards
    assert driver_checks(box) == [("ok", "2 GPUs: Stand-in GPU"), ("ok", "1 GPU: Acme 1")]


def test_an_absent_make_is_named_only_where_there_is_no_card_at_all(box, driver):
    driver(INIT_ERROR=12)
    absent = "No NVIDIA driver found; No AMD GPU found; No Acme card found"
    assert box.json("--once")["gpu_error"] == absent
    plug_in(box)
    snapshot = box.json("--once")
    assert (shown(snapshot), snapshot["gpu_error"]) == ([(0, "Acme 1", 42)], None)


@pytest.mark.system
def test_a_driver_that_hangs_at_start_hides_no_other_make(box, driver):
    driver(DELAY_MS="hang")
    plug_in(box)
    assert shown(box.json("--once")) == [(0, "Acme 1", 42)]


def test_a_job_records_its_card_under_the_viewers_index(box, driver):
    driver(GPUS=2)
    plug_in(box)
    job = box.start_python("import gpuwatch; gpuwatch.watch(); gpuwatch.step(); input()")
    box.write(str(job.pid), "acme/card0/pids")
    box.wait_for_steps(1)
    gpus = wait_for(lambda: box.report()["gpus"])
    assert [(gpu["index"], gpu["name"]) for gpu in gpus] == [(2, "Acme 1")]
