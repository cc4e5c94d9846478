import pytest

from support.wandb_server import WandbServer


@pytest.fixture(autouse=True)
def keep_wandb_here(box, monkeypatch):
    """Left alone, the SDK reports errors home and probes a cloud's metadata address."""
    for name in [name for name in box.environment() if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_DIR": str(box.folder),
        "NETRC": str(box.folder / "netrc"),
    }
    for kind in ("CONFIG", "CACHE", "DATA", "ARTIFACT"):
        variables[f"WANDB_{kind}_DIR"] = str(box.folder / f"wandb-{kind.lower()}")
    box.variables |= variables
    for name, value in variables.items():  # the tests import it too, to read its files
        monkeypatch.setenv(name, value)


@pytest.fixture
def server(box):
    server = WandbServer()
    box.variables |= {
        "WANDB_MODE": "online",
        "WANDB_BASE_URL": server.url,
        "WANDB_API_KEY": "0123456789" * 4,
        "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1",
        "NO_PROXY": "127.0.0.1",
    }
    yield server
    box.close()
    server.close()
