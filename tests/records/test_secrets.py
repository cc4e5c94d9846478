import pytest

from gpuwatch.records.redaction import redact_command, redact_text
from gpuwatch.session import ending


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--api-key abc --lr 3", "--api-key *** --lr 3"),
        ("--hub_token=abc", "--hub_token=***"),
        ("--apiKey -abc", "--apiKey ***"),
        ("+wandb.api_key=abc", "+wandb.api_key=***"),
        ("DB_PASSWORD=abc", "DB_PASSWORD=***"),
        ("--data s3://me:abc@bucket/x", "--data s3://***@bucket/x"),
        ("https://host/x?token=abc&page=2", "https://host/x?token=***&page=2"),
        ("hf_" + "a" * 30, "***"),
        ("--use-auth-token --epochs 3", "--use-auth-token --epochs 3"),
        ("--tokenizer gpt2 --max-tokens 5 --eos-token end", None),
        ("--keypoints 17 --author me", None),
    ],
)
def test_commands(given, stored):
    assert " ".join(redact_command(given.split())) == (stored or given)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ('{"api_key": "a b", "lr": 3}', '{"api_key": ***, "lr": 3}'),
        ("python x.py --secret abc --lr 3", "python x.py --secret *** --lr 3"),
        ("KeyError: 'labels'", "KeyError: 'labels'"),
    ],
)
def test_text(given, stored):
    assert redact_text(given) == stored


def test_no_secret_reaches_the_recording(box):
    script = """
        import gpuwatch, os, sys
        gpuwatch.watch()
        gpuwatch.step()
        raise RuntimeError(f"refused {sys.argv[2]} and {os.environ['HF_TOKEN']}")
    """
    variables = {"HF_TOKEN": "swordfish1", "NCCL_SECRET": "swordfish2", "NCCL_DEBUG": "INFO"}
    box.python(script, "--api-key", "swordfish3", OTHER="swordfish4", **variables)
    assert not [file for file in box.runs.glob("*/*") if b"swordfish" in file.read_bytes()]
    report = box.report()
    assert report["run"]["error"] == "RuntimeError: refused *** and ***"
    assert report["environment"]["command"][-2:] == ["--api-key", "***"]
    assert report["environment"]["variables"]["NCCL_DEBUG"] == "INFO"


def test_cutting_a_long_error_leaves_no_half_of_a_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "open-sesame-swordfish")
    end = ending.describe(ValueError("open-sesame-swordfish" + "." * 15_990))
    assert "swordfish" not in end.error + end.traceback
