"""What is said of a job that dies on the host, and of its memory while it lives."""

import json

import pytest

from support.box import GPUWATCH, TORCH_PRELUDE, wait_for

LIMITED = """
import resource
for x, y in DataLoader(rows(16), 8): train_on(x, y, sgd())
used = int(open("/proc/self/statm").read().split()[0]) * 4096
resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
optimizer = sgd()
"""


def words_of(box):
    return " ".join(box.gpuwatch("report").stdout.split())


def test_the_kinds_of_memory_match_an_independent_count(box):
    script = """
        model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
        model[0].requires_grad_(False)
        optimizer, saved = torch.optim.AdamW(model.parameters()), {}
        x, y = torch.randn(256, 64), torch.randn(256, 1)
        for _ in range(4): train_on(x, y, optimizer)
        weights = {each.data_ptr() for each in model.parameters()}
        def note(tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights: saved[storage.data_ptr()] = storage.nbytes()
            return tensor
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor): loss = loss_on(x, y)
        print(
            sum(each.nbytes for each in model.parameters()),
            sum(each.nbytes for each in model.parameters() if each.requires_grad),
            sum(each.nbytes for state in optimizer.state.values() for each in state.values()),
            sum(saved.values()),
        )
    """
    memory = box.train(script)["memory"]
    *counted, other = memory["by_kind_bytes"].values()
    assert counted == pytest.approx(list(map(int, box.stdout.split())), rel=0.001)
    assert other is None and memory["peak_bytes"] > sum(counted)


@pytest.mark.parametrize(
    ("keeping", "name"),
    [
        ("kept.append(torch.ones(1 << 20))", "kept"),
        ("notes.by_step[step] = numpy.ones(1 << 19)", "notes.by_step"),
        ("total += model(torch.ones(1 << 17, 4)).sum()", "total"),
    ],
)
def test_running_out_of_host_memory_names_the_line_that_kept_it(box, keeping, name):
    script = f"""
import numpy, types
kept, notes, total = [], types.SimpleNamespace(by_step={{}}), 0
for step, (x, y) in enumerate(DataLoader(rows(8000), 8)):
    train_on(x, y, optimizer)
    {keeping}  # keeps
"""
    first = box.train(LIMITED + script, code=1)["findings"][0]
    assert (first["kind"], first["line"]) == ("out_of_memory", box.line("# keeps"))
    assert f"`{name}` holds" in first["summary"]
    assert ("graphs" in first["summary"]) == (name == "total")
    words = words_of(box)
    assert words.index("Out of memory") < 100 and "at this rate" not in words


def test_one_huge_request_blames_its_own_line_and_a_caught_one_is_no_death(box):
    asking = "torch.empty(1 << 40)  # asks\n"
    [found] = box.train(LIMITED + asking, code=1)["findings"]
    assert (found["kind"], found["line"]) == ("out_of_memory", box.line("# asks"))
    assert "4.0 TiB" in found["summary"]
    caught = box.train(f"{LIMITED}try: {asking}except RuntimeError: pass")
    assert "out_of_memory" not in str(caught["findings"])


def test_a_worker_that_runs_out_is_named_with_its_own_line(box):
    script = """
        class Huge(Dataset):
            def __len__(self): return 100
            def __getitem__(self, index):
                return torch.empty(1 << 48 if index == 50 else 4), torch.zeros(1)  # loads
        optimizer = sgd()
        for x, y in DataLoader(Huge(), 4, num_workers=1): train_on(x, y, optimizer)
    """
    first = box.train(script, code=1)["findings"][0]
    assert (first["kind"], first["line"]) == ("out_of_memory", box.line("# loads"))
    assert "worker" in first["summary"]


@pytest.mark.system
def test_a_full_dev_shm_is_named_with_its_size(box):
    script = """
        data = TensorDataset(torch.randn(4, 4).expand(1 << 18, 4, 4), torch.randn(1, 4, 1).expand(1 << 18, 4, 1))
        for x, y in DataLoader(data, 1 << 15, num_workers=1, timeout=30): train_on(x, y, sgd())
    """
    path = box.write(script, prelude=TORCH_PRELUDE)
    shell = 'mount -t tmpfs -o size=1m none /dev/shm && echo mounted && exec "$0" "$1"'
    if "mounted" not in box.run("unshare", "--mount", "sh", "-c", shell, GPUWATCH[0], path).stdout:
        pytest.skip("it needs a mount namespace")
    first = box.report()["findings"][0]
    assert first["kind"] == "out_of_memory" and "/dev/shm has only 1.0 MiB" in first["summary"]


def test_descriptors_that_run_out_are_traced_to_the_line_that_keeps_a_workers_tensors(box):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        optimizer, labels = sgd(), []
        for x, y in DataLoader(rows(4000), 8, num_workers=1, timeout=30):
            train_on(x, y, optimizer)
            labels.append(y)  # keeps
    """
    first = box.train(script, code=1)["findings"][0]
    assert (first["kind"], first["line"]) == ("resource_growth", box.line("# keeps"))


def test_any_death_leads_with_the_scripts_own_line_and_the_work_lost(box):
    script = """
        deep = nn.Linear(3, 1)
        for _ in range(40): deep = nn.Sequential(deep)
        def validate(x):
            return deep(x)  # fails
        optimizer = sgd()
        for step, (x, y) in enumerate(DataLoader(rows(800), 8), 1):
            train_on(x, y, optimizer)
            if step == 20: torch.save(model, os.path.join(os.path.dirname(__file__), "20.pt"))
            if step == 27: validate(x)
    """
    bare = box.fork(script, GPUWATCH="0")
    box.train(script, code=1)
    assert box.stderr.count("  File ") >= bare.stderr.count("  File ")
    words, line = words_of(box), box.line("# fails")
    assert (
        f"cannot be multiplied (8x4 and 3x1) It happened at train.py:{line} in validate." in words
    )
    assert "Lost: 7 steps and" in words and "20.pt was saved, at step 20." in words
    assert "return deep(x) # fails" in words and "gpuwatch/probes" not in words
    assert "Healthy" not in words and "No bottleneck" not in words


@pytest.mark.system
def test_growth_names_its_holder_and_runs_the_alert_once_as_does_a_nan(box):
    script = """
        optimizer, kept, files = sgd(), [], []
        began, step = time.monotonic(), 0
        while True:
            step += 1
            train_on(torch.randn(8, 4) / (step < 30), torch.randn(8, 1), optimizer)
            while len(files) < min(900, 40 * (time.monotonic() - began)):
                files.append(os.dup(1))
                kept.append(torch.ones(1 << 18))  # keeps
            time.sleep(0.01)
    """
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))\n"
    box.start_python(script, prelude=limit + TORCH_PRELUDE)
    box.wait_for_steps(1)
    alerts = box.folder / "alerts"
    alerts.touch()
    box.start(*GPUWATCH, "--plain", "--on-alert", f"cat >> {alerts}")

    def kinds():
        return sorted(json.loads(line)["kind"] for line in alerts.read_text().splitlines())

    wait_for(lambda: {"non_finite", "resource_growth"} <= set(kinds()))
    wait_for(lambda: box.wait_for_finding("memory_growth")["line"] == box.line("# keeps"))
    assert len(kinds()) == len(set(kinds()))
