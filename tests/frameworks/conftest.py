import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.box import wait_for

QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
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


@pytest.fixture
def mlflow_server(box, fit):
    """MLflow's own server, on loopback. Gives a client of it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    box.variables |= {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}
    os.environ.update({name: QUIET[name] for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK")})
    mlflow = pytest.importorskip("mlflow")
    log = box.folder / "mlflow.log"
    command = (
        f"server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///m.db"
    )
    server = box.start(
        *("sh", "-c", f'exec "$0" -m mlflow {command} >{log} 2>&1', sys.executable),
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )

    def is_up():
        assert server.poll() is None, log.read_text()
        return log.exists() and "Application startup complete" in log.read_text()

    wait_for(is_up, "MLflow's server", 200)
    return mlflow.MlflowClient(box.variables["MLFLOW_TRACKING_URI"])
