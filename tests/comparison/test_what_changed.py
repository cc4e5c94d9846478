"""Real runs that differ in ways that their commands do not show."""

import json
import subprocess

from gpuwatch_tui.cli import main
from gpuwatch_tui.comparison.setups import describe
from gpuwatch_tui.sources.journal.catalog import Catalog

SCRIPT = """
    import json
    from support.watched import session
    config = json.load(open(os.path.join(os.path.dirname(sys.argv[0]), "config.json")))
    net = nn.Sequential(nn.Linear(4, config["hidden"]), nn.Linear(config["hidden"], 1))
    optimizer = torch.optim.AdamW(net.parameters(), lr=config["lr"])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
    torch.set_float32_matmul_precision("high" if config["fast"] else "highest")
    for x, y in DataLoader(rows(40), batch_size=2):
        with torch.autocast("cpu", torch.bfloat16, enabled=config["fast"]):
            loss = net(x).sum()
        loss.backward(); optimizer.step(); schedule.step()
        gpuwatch.log(loss=config["loss"], accuracy=0.5)
    session()._describing.join()
"""


def git(box, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *words], cwd=box.folder, check=True, capture_output=True)


def test_a_changed_config_shows_in_the_model_the_optimizer_the_files_and_the_loss(
    box, capsys, monkeypatch
):
    box.write(json.dumps({"hidden": 8, "lr": 0.5, "fast": False, "loss": 0.25}), "config.json")
    box.write("", "gone.txt")
    git(box, "init")
    git(box, "add", ".")
    git(box, "commit", "-m", "First")
    before = box.train(SCRIPT)["run"]["id"]
    changed = {"hidden": 16, "lr": 0.005, "fast": True, "loss": float("nan")}
    box.write(json.dumps(changed), "config.json")
    git(box, "rm", "gone.txt")
    after = box.train(SCRIPT)["run"]["id"]
    files = Catalog(box.runs).open(None).lead.setup["files"]
    assert {name: text.split()[0] for name, text in files.items()} == {
        "config.json": "edited",
        "gone.txt": "deleted",
        "train.py": "untracked",
    }

    monkeypatch.setenv("GPUWATCH_DIR", str(box.runs))
    assert main(["compare", before, "--vs", after, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {each["name"]: each["values"] for each in found["differences"]} == {
        "parameters": ["49", "97"],
        "trainable parameters": ["49", "97"],
        "lr": ["0.5", "0.005"],
        "TF32 in products": ["False", "True"],
        "autocast": ["off", "bfloat16"],
        "config.json": [None, files["config.json"]],
        "gone.txt": [None, "deleted"],
    }
    assert [run["final_metrics"]["loss"] for run in found["runs"]] == [0.25, None]
    assert main(["compare", before, "--vs", after]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "What differs: parameters, from 49 to 97" in text
    assert "The final loss went from 0.25 to nan, after 20 steps." in text
    assert "loss 0.25 nan accuracy 0.5 0.5" in text


def test_a_trackers_config_is_recorded_without_its_secrets(box):
    box.variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    box.variables |= {"WANDB_DIR": str(box.folder), "MY_API_KEY": "swordfish-77"}
    box.train("""
        import wandb
        config = {"data": {"root": "s3://me:hunter22@bucket", "sizes": [1, 2]}, "hf_token": "abcdef"}
        with wandb.init(config=config | {"note": "uses swordfish-77", "eos_token": "</s>"}) as run:
            train_on(*rows(2).tensors, sgd())
            run.config.late = 3
            run.config.update({"later": True})
    """)
    setup = describe(Catalog(box.runs).open(None))
    assert {name: value for (kind, name), value in setup.items() if kind == "config"} == {
        "data.root": "s3://***@bucket",
        "data.sizes": "[1, 2]",
        "hf_token": "***",
        "note": "uses ***",
        "eos_token": "</s>",
        "late": "3",
        "later": "True",
    }
    assert (setup["optimizer", "class"], setup["torch", "compile"]) == ("SGD", "off")
