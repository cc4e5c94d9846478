import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
# Ray looks for its address and for cloud metadata, so it gets a network with no way out.
ISOLATED = ["unshare", "--net", "--", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture
def no_torch():
    python = Path(__file__).parents[2] / ".venv-no-torch/bin/python"
    if not python.exists():
        pytest.skip("make test-all builds the environment with TensorFlow and JAX")
    return str(python)


@pytest.fixture
def isolated():
    if (
        not shutil.which("ip")
        or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode
    ):
        pytest.skip("it needs iproute2, and the right to make a network namespace")
    return ISOLATED


@pytest.fixture
def fit(box):
    """Runs a script under `gpuwatch run`. Gives the report, and the JSON that the script saved."""
    box.variables |= QUIET | {"KERAS_HOME": str(box.folder), "HF_HOME": str(box.folder)}
    box.variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def fit(source, needs=None, python=sys.executable, within=(), watched=True, **variables):
        if needs and importlib.util.find_spec(needs) is None:
            pytest.skip(f"{needs} is not installed")
        launcher = [python, "-m", "gpuwatch_tui", "run", "--"] * watched
        result = box.run(*within, *launcher, python, box.write(source), **variables)
        assert result.returncode == 0, result.stderr[-4000:]
        assert " is off" not in result.stderr, result.stderr[-4000:]
        return box.report() if watched else None, json.loads((box.folder / "own.json").read_text())

    return fit


@pytest.fixture
def short_folder():
    """Ray's sockets go in it, and a socket's path has 107 bytes at most."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield folder
