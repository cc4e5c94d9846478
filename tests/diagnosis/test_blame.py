"""Real scripts with a planted fault: the cause, and the line marked `# here`.

A busy test machine is a true cause of slowness too, so findings about that are set aside.
"""

import pytest

from support.box import TORCH_PRELUDE

LOOP = """
        optimizer = sgd()
        def train(batches, after=lambda step: None):
            for step, (x, y) in enumerate(batches, 1):
                train_on(x, y, optimizer)
                after(step)
        class Items(Dataset):
            def __init__(self, count, load): self.count, self.load = count, load
            def __len__(self): return self.count
            def __getitem__(self, index):
                self.load()
                return torch.randn(4), torch.randn(1)
        class Heavy(nn.Linear):
            def forward(self, x):
                time.sleep(0.1)
                return super().forward(x)
"""

FAULTS = {
    "a slow dataset": ("input_bound", """
        def read():
            time.sleep(0.02)  # here
        train(DataLoader(Items(100, read)))
    """),
    "short stretches of Python between calls that release the GIL": ("input_bound", """
        def decode():
            sum([value * value for value in range(20_000)])  # here
            torch.zeros(1)
        train(DataLoader(Items(3200, decode), batch_size=32))
    """),
    "a fetch function, with no loader": ("input_bound", """
        def get_batch():
            time.sleep(0.02)  # here
            return rows(8).tensors
        for _ in range(100): train_on(*get_batch(), optimizer)
    """),
    "an unnamed wait above the model's call, with no loader": ("input_bound", """
        for _ in range(100):
            time.sleep(0.02)  # here
            train_on(*rows(8).tensors, optimizer)
    """),
    "a wait below the model's call, with no loader": ("host_code", """
        for _ in range(100):
            train_on(*rows(8).tensors, optimizer)
            time.sleep(0.02)  # here
    """),
    "a fetch after the model's call, for the next step": ("input_bound", """
        def draw():
            time.sleep(0.02)  # here
            return rows(8).tensors
        x, y = draw()
        for _ in range(100):
            loss = loss_on(x, y)
            x, y = draw()
            loss.backward()
            optimizer.step()
    """),
    "a helper that is only named like a fetch": ("host_code", """
        def load_data(loss):
            time.sleep(0.02)  # here
        for _ in range(100):
            load_data(train_on(*rows(8).tensors, optimizer))
    """),
    "a pause every 50 steps": ("host_code", """
        def upload(step):
            if step % 50 == 0:
                time.sleep(0.5)  # here
        train(DataLoader(rows(200)), upload)
    """),
    "validation, with a slow loader": ("eval", """
        def read():
            time.sleep(0.02)  # here
        @torch.no_grad()
        def validate(step):
            for x, y in DataLoader(Items(10, read)): loss_on(x, y)
        train(DataLoader(rows(10)), validate)
    """),
    "validation, with no loader": ("eval", """
        def wait(module, inputs):
            if not module.training:
                time.sleep(0.4)  # here
        model.register_forward_pre_hook(wait)
        def validate(step):
            if step % 20 == 0:
                with torch.no_grad(): model.eval()(torch.ones(4))
                model.train()
        train(DataLoader(rows(100)), validate)
    """),
    "torch.save": ("checkpoint", """
        class Slow:
            def __reduce__(self):
                time.sleep(0.1)  # here
                return int, ()
        train(DataLoader(rows(20)), lambda step: torch.save(Slow(), "saved"))
    """),
    "gc.collect()": ("gc", """
        def tidy(step):
            gc.collect()  # here
        train(DataLoader(rows(15)), tidy)
    """),
    "shapes that keep recompiling": ("recompile", """
        compiled = torch.compile(model, backend="aot_eager", dynamic=False)
        for length in range(1, 8):
            compiled(torch.ones(length, 4)).sum().backward()  # here
            optimizer.step()
    """),
}  # fmt: skip


def causes(report):
    return [f for f in report["findings"] if f["kind"] not in ("cpu_contention", "slowdown")]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_cause_and_the_line(box, fault):
    kind, script = FAULTS[fault]
    report = box.train(LOOP + script)
    first = causes(report)[0]
    assert (first["kind"], first["line"]) == (kind, box.line("# here"))
    assert first["file"] == str(box.folder / "train.py")
    assert sum(report["time_s"].values()) == pytest.approx(report["wall_s"], rel=1e-6)


@pytest.mark.parametrize(
    "method",
    ["fork", *(pytest.param(m, marks=pytest.mark.system) for m in ("spawn", "forkserver"))],
)
def test_the_workers_line_is_named_and_a_sleep_is_not_called_storage(box, method):
    script = f"""
        def read():
            time.sleep(0.04)  # here
        if __name__ == "__main__":
            train(DataLoader(Items(100, read), num_workers=2, multiprocessing_context="{method}"))
    """
    assert box.python(LOOP + script, prelude=TORCH_PRELUDE).returncode == 0
    finding = next(f for f in box.report()["findings"] if f["kind"] == "input_bound")
    assert (finding["line"], finding["call"]) == (box.line("# here"), "time.sleep")
    assert "storage" not in finding["advice"]  # A sleep reads nothing.


def test_the_costly_call_inside_a_librarys_dataset_is_named(box):
    report = box.train(LOOP + """
        gc.disable()
        data = TensorDataset(*[torch.ones(4096, 4)] * 40)
        for _ in range(6):
            for batch in DataLoader(data, 512):  # here
                train_on(batch[0], batch[1][:, :1], optimizer)
    """)  # fmt: skip
    first = next(found for found in report["findings"] if found["kind"] == "input_bound")
    assert first["line"] == box.line("# here")
    assert first["call"].endswith(("__getitem__", "collate"))
    loading = [line for line in report["lines"] if line["phase"] == "data"]
    assert "/torch/utils/data/" in loading[0]["file"]
    assert sum(line["seconds"] for line in loading) == pytest.approx(report["time_s"]["data"])


def test_a_line_is_in_the_phase_that_its_time_ends_in(box):
    report = box.train(LOOP + """
        def read():
            time.sleep(0.1)  # reading
        @torch.no_grad()
        def validate(step):
            for x, y in DataLoader(Items(2, read)):
                loss_on(x, y)
        train(DataLoader(rows(6)), validate)
    """)  # fmt: skip
    reading = [line for line in report["lines"] if line["line"] == box.line("# reading")]
    assert [line["phase"] for line in reading] == ["eval"]


def test_busy_workers_are_not_called_blocked(box):
    report = box.train(LOOP + """
        def decode():
            sum(value * value for value in range(400_000))  # here
        train(DataLoader(Items(80, decode), num_workers=1, multiprocessing_context="fork"))
    """)  # fmt: skip
    assert causes(report)[0]["line"] == box.line("# here")
    assert "storage" not in causes(report)[0]["advice"]


HIDDEN = {
    "workers": "train(DataLoader(Items(30, lambda: time.sleep(0.06)), num_workers=3, multiprocessing_context='fork'))",
    "a prefetch thread": """
        import queue
        ready = queue.Queue(8)
        def fill():
            for batch in DataLoader(Items(30, lambda: time.sleep(0.06))): ready.put(batch)
            ready.put(None)
        threading.Thread(target=fill).start()
        train(iter(ready.get, None))
    """,
    "nothing, as there is no loader": "train(rows(8).tensors for _ in range(30))",
}


@pytest.mark.system
@pytest.mark.parametrize("by", HIDDEN)
def test_slow_reads_that_are_hidden_are_not_blamed(box, by):
    report = box.train(f"{LOOP}        model = Heavy(4, 1)\n        {HIDDEN[by].lstrip()}")
    assert report["time_s"]["data"] < 0.9  # of the 1.8 s that the reads took
    # A sampled step may be booked whole as `profiling`.
    forward_s, sampled_s = report["time_s"]["forward"], report["time_s"]["profiling"]
    assert forward_s + sampled_s >= 3 and forward_s >= 2


@pytest.mark.parametrize(
    "save",
    [
        "from safetensors.torch import save_file; save_file(state, 'saved')",
        "import torch.distributed.checkpoint as dcp; dcp.save(state, checkpoint_id='saved')",
    ],
)
def test_other_ways_of_saving_are_checkpoints_and_pickling_is_not(box, save):
    script = """
        import pickle
        state = model.state_dict()
        loss_on(*rows(2).tensors).backward()
        pickle.dumps(state)
    """
    assert box.train(script)["time_s"]["checkpoint"] == 0
    assert box.train(f"{script}    {save}")["time_s"]["checkpoint"] > 0


@pytest.mark.system
def test_anomaly_detection_is_noticed(box):
    report = box.train(LOOP + """
        torch.autograd.set_detect_anomaly(True)
        train(DataLoader(rows(2000)))
    """)  # fmt: skip
    assert "debug_setting" in [finding["kind"] for finding in report["findings"]]


@pytest.mark.parametrize("busy_thread", [False, True])
def test_the_switch_interval_is_left_alone_while_other_threads_work(box, busy_thread):
    box.train(f"""
        done = threading.Event()
        def spin():
            while not done.is_set(): pass
        if {busy_thread}: threading.Thread(target=spin).start()
        seen, deadline = set(), time.monotonic() + ({busy_thread} and 2 or 60)
        while time.monotonic() < deadline and len(seen) < 2:
            sum([value for value in range(200_000)])
            gpuwatch.step()
            seen.add(sys.getswitchinterval())
        done.set()
        print(len(seen))
    """)
    assert int(box.stdout) == (1 if busy_thread else 2)
