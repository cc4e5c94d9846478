"""Steps and samples are exact for each shape of training loop, through real torch."""

import csv

import pytest

from support.box import TORCH_PRELUDE
from support.forks import WATCH_NOW

LOOPS = {
    "ragged last batch, with validation between epochs": (12, 300, """
        optimizer = sgd()
        for epoch in range(3):
            model.train()
            for x, y in DataLoader(rows(100), batch_size=32): train_on(x, y, optimizer)
            model.eval()
            with torch.no_grad():
                for x, y in DataLoader(rows(50), batch_size=16): loss_on(x, y)
    """),
    "validation with neither eval() nor no_grad()": (8, 200, """
        optimizer = sgd()
        for epoch in range(2):
            for x, y in DataLoader(rows(100), batch_size=32): train_on(x, y, optimizer)
            for x, y in DataLoader(rows(50), batch_size=16): loss_on(x, y)
    """),
    "validation on the training loader, in mid-epoch, cut short": (10, 100, """
        optimizer, loader = sgd(), DataLoader(rows(100), batch_size=10)
        for step, (x, y) in enumerate(loader):
            train_on(x, y, optimizer)
            if step % 3 == 0:
                with torch.no_grad():
                    for _, batch in zip(range(step // 3 + 1), loader): loss_on(*batch)
    """),
    "accumulation": (5, 160, """
        optimizer = sgd()
        for index, (x, y) in enumerate(DataLoader(rows(160), batch_size=8), 1):
            loss_on(x, y).backward()
            if index % 4 == 0: optimizer.step(); optimizer.zero_grad()
    """),
    "accumulation, with a collate function and a ragged last batch": (19, 1210, """
        def collate(items): return [torch.stack(column, 1) for column in zip(*items)]
        optimizer = sgd()
        for index, (x, y) in enumerate(DataLoader(rows(1210), 16, collate_fn=collate), 1):
            loss_on(x.T, y.T).backward()
            if index % 4 == 0: optimizer.step()
    """),
    "accumulation across the end of an epoch": (5, 120, """
        optimizer, loader = sgd(), DataLoader(rows(40), batch_size=8)
        for index, (x, y) in enumerate((b for _ in range(3) for b in loader), 1):
            loss_on(x, y).backward()
            if index % 3 == 0: optimizer.step(); optimizer.zero_grad()
    """),
    "micro-batches fetched ahead, and one never reached": (3, 96, """
        optimizer, source = sgd(), iter(DataLoader(rows(800), batch_size=8))
        ahead = [next(source)]
        for _ in range(3):
            ahead += [next(source) for _ in range(4)]
            for _ in range(4): loss_on(*ahead.pop(0)).backward()
            optimizer.step()
    """),
    "two batches joined in each step": (5, 80, """
        optimizer, source = sgd(), iter(DataLoader(rows(80), batch_size=8))
        for first, second in zip(source, source):
            (loss_on(*first) + loss_on(*second)).backward(); optimizer.step()
    """),
    "the losses of many batches summed before each backward pass": (6, 288, """
        optimizer = sgd()
        for epoch in range(3):
            losses = []
            for x, y in DataLoader(rows(96), batch_size=8):
                losses.append(loss_on(x, y))
                if len(losses) == 6: sum(losses).backward(); optimizer.step(); losses = []
    """),
    "a validation batch after each step": (20, 200, """
        optimizer, held_out = sgd(), iter(DataLoader(rows(200), batch_size=10))
        for x, y in DataLoader(rows(200), batch_size=10):
            train_on(x, y, optimizer)
            with torch.no_grad(): loss_on(*next(held_out))
    """),
    "a validation batch before each update": (20, 200, """
        optimizer, held_out = sgd(), iter(DataLoader(rows(200), batch_size=10))
        for x, y in DataLoader(rows(200), batch_size=10):
            loss_on(x, y).backward()
            with torch.no_grad(): model.eval(); loss_on(*next(held_out)); model.train()
            optimizer.step()
    """),
    "validation on batches from the training iterator": (20, 200, """
        optimizer, source = sgd(), iter(DataLoader(rows(2000), batch_size=10))
        for step in range(20):
            train_on(*next(source), optimizer)
            if step % 5 == 0:
                model.eval()
                with torch.no_grad():
                    for _ in range(4): loss_on(*next(source))
                model.train()
    """),
    "validation under attack": (8, 80, """
        optimizer = sgd()
        for epoch in range(2):
            model.train()
            for x, y in DataLoader(rows(40), batch_size=10): train_on(x, y, optimizer)
            model.eval()
            for x, y in DataLoader(rows(40), batch_size=10):
                torch.autograd.grad(loss_on(x.requires_grad_(), y), x)
    """),
    "batches skipped now and then": (30, 300, """
        optimizer = sgd()
        for index, (x, y) in enumerate(DataLoader(rows(400), batch_size=10)):
            if index % 4 != 3: train_on(x, y, optimizer)
    """),
    "resuming by skipping batches": (45, 450, """
        optimizer, loader = sgd(), DataLoader(rows(200), batch_size=10)
        for epoch in range(3):
            for index, (x, y) in enumerate(loader):
                if epoch or index >= 15: train_on(x, y, optimizer)
    """),
    "two loaders of different lengths": (15, 300, """
        optimizer, long, short = sgd(), DataLoader(rows(90), 10), DataLoader(rows(50), 10)
        for epoch in range(3):
            for a, b in zip(long, short): (loss_on(*a) + loss_on(*b)).backward(); optimizer.step()
    """),
    "trial passes, and a checkpoint's empty update, before training": (5, 40, """
        from torch.distributed.checkpoint.state_dict import get_state_dict
        for _ in range(3): loss_on(*rows(2).tensors).backward()
        model.zero_grad()
        optimizer = torch.optim.Adam(model.parameters())
        get_state_dict(model, optimizer)
        for x, y in DataLoader(rows(40), batch_size=8): train_on(x, y, optimizer)
    """),
    "two loaders": (5, 60, """
        optimizer = sgd()
        for a, b in zip(DataLoader(rows(40), batch_size=8), DataLoader(rows(20), batch_size=4)):
            (loss_on(*a) + loss_on(*b)).backward(); optimizer.step()
    """),
    "a peek before training": (4, 100, """
        loader = DataLoader(rows(100), batch_size=32)
        peek = iter(loader); model(next(peek)[0])
        optimizer = sgd()
        for x, y in loader: train_on(x, y, optimizer)
    """),
    "two optimizers": (10, 80, """
        first, second = sgd(), torch.optim.Adam(model.parameters())
        for x, y in DataLoader(rows(80), batch_size=8):
            train_on(x, y, first); train_on(x, y, second)
    """),
    "two optimizers and no loader": (10, None, """
        first, second = sgd(), sgd()
        for _ in range(10):
            train_on(*rows(8).tensors, first); train_on(*rows(8).tensors, second)
    """),
    "ten loaders, zipped": (5, 400, """
        optimizer = sgd()
        for batches in zip(*[DataLoader(rows(40), batch_size=8) for _ in range(10)]):
            optimizer.zero_grad(); sum(loss_on(*batch) for batch in batches).backward(); optimizer.step()
    """),
    "LBFGS": (5, 40, """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5)
        for x, y in DataLoader(rows(40), batch_size=8):
            def closure():
                optimizer.zero_grad(); loss = loss_on(x, y); loss.backward(); return loss
            optimizer.step(closure)
    """),
    "an optimizer whose step calls its parent's": (5, 40, """
        sgd()
        class Mine(torch.optim.SGD):
            def step(self): super().step()
        optimizer = Mine(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for x, y in DataLoader(rows(40), batch_size=8): train_on(x, y, optimizer); schedule.step()
    """),
    "an optimizer that raises once": (4, 40, """
        optimizer = sgd()
        for index, (x, y) in enumerate(DataLoader(rows(40), batch_size=8)):
            loss_on(x, y).backward()
            try: optimizer.step(lambda: 1 / (index - 2))
            except ZeroDivisionError: pass
    """),
    "optimizers that step inside backward": (5, 40, """
        for weight in model.parameters():
            optimizer = torch.optim.SGD([weight], lr=0.1)
            weight.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step())
        for x, y in DataLoader(rows(40), batch_size=8): loss_on(x, y).backward()
    """),
    "no optimizer": (7, 50, """
        for x, y in DataLoader(rows(50), batch_size=8):
            loss_on(x, y).backward()
            with torch.no_grad():
                for weight in model.parameters(): weight -= 0.01 * weight.grad
    """),
    "no optimizer, with a gradient penalty and reentrant checkpoints": (5, 40, """
        from torch.utils.checkpoint import checkpoint
        for x, y in DataLoader(rows(40), batch_size=8):
            (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
            (checkpoint(model, x, use_reentrant=True).sum() + slope.sum()).backward()
    """),
    "autograd.grad": (5, 40, """
        for x, y in DataLoader(rows(40), batch_size=8):
            torch.autograd.grad(loss_on(x, y), list(model.parameters()))
    """),
    "a loader whose batches itertools.cycle has cached": (20, 160, """
        from itertools import cycle, islice
        optimizer = sgd()
        for x, y in islice(cycle(DataLoader(rows(40), batch_size=8)), 20): train_on(x, y, optimizer)
    """),
    "a loader in a prefetch thread, for validation too": (14, 100, """
        import queue
        def prefetch(loader):
            ready = queue.Queue(3)
            def fill():
                for batch in loader: ready.put(batch)
                ready.put(None)
            threading.Thread(target=fill).start()
            return iter(ready.get, None)
        optimizer = sgd()
        for _ in range(2):
            for x, y in prefetch(DataLoader(rows(50), batch_size=8)): train_on(x, y, optimizer)
            with torch.no_grad():
                for x, y in prefetch(DataLoader(rows(30), batch_size=5)): loss_on(x, y)
    """),
    "a loader inside a dataset": (3, 12, """
        class Outer(Dataset):
            def __len__(self): return 12
            def __getitem__(self, index): return next(iter(DataLoader(rows(9), batch_size=None)))
        optimizer = sgd()
        for x, y in DataLoader(Outer(), batch_size=4): train_on(x, y, optimizer)
    """),
    "persistent forked workers, and a collate function that puts time first": (8, 200, """
        def collate(items): return [torch.stack(column, 1) for column in zip(*items)]
        loader = DataLoader(rows(100), 32, num_workers=2, persistent_workers=True, collate_fn=collate, multiprocessing_context="fork")
        optimizer = sgd()
        for _ in range(2):
            for x, y in loader: train_on(x.T, y.T, optimizer)
    """),
    "training on another thread": (5, 40, """
        def fit():
            optimizer = sgd()
            for x, y in DataLoader(rows(40), batch_size=8): train_on(x, y, optimizer)
        thread = threading.Thread(target=fit); thread.start(); thread.join()
    """),
    "a smoke test, and then training on another thread": (43, 344, """
        def fit(count):
            optimizer = sgd()
            for x, y in DataLoader(rows(8 * count), batch_size=8): train_on(x, y, optimizer)
        fit(3)
        thread = threading.Thread(target=fit, args=(40,)); thread.start(); thread.join()
    """),
    "folds on a pool's thread, with steps on the main thread between them": (60, 480, """
        from concurrent.futures import ThreadPoolExecutor
        from support.box import wait_for
        def is_waiting(thread): return sys._current_frames()[thread].f_code.co_name in ("wait", "_worker")
        def fit(other=None):
            wait_for(lambda: other is None or is_waiting(other))
            optimizer = sgd()
            for x, y in DataLoader(rows(80), batch_size=8): train_on(x, y, optimizer)
            return threading.get_ident()
        worker = None
        with ThreadPoolExecutor(1) as pool:
            for _ in range(3): worker = pool.submit(fit, fit(worker)).result()
    """),
    "training on another thread, while the first polls for its end": (43, 344, """
        optimizer = sgd()
        def fit(count):
            for x, y in DataLoader(rows(8 * count), batch_size=8):
                train_on(x, y, optimizer); time.sleep(0.01)
        fit(3)
        thread = threading.Thread(target=fit, args=(40,)); thread.start()
        while thread.is_alive(): time.sleep(0.05)
    """),
    "a helper thread that updates part of the model": (10, 80, """
        from concurrent.futures import ThreadPoolExecutor
        first, second = sgd(), sgd()
        with ThreadPoolExecutor(1) as pool:
            for x, y in DataLoader(rows(80), batch_size=8):
                train_on(x, y, first); pool.submit(second.step).result()
    """),
    "a sweep with no loader": (30, 240, """
        kept = []
        for trial in range(10):
            kept.append(sgd())
            for _ in range(3): train_on(*rows(8).tensors, kept[-1])
    """),
    "a sweep with no loader, whose pairs of optimizers are all made first": (30, None, """
        for pair in [(sgd(), sgd()) for _ in range(10)]:
            for optimizer in pair * 3: train_on(*rows(8).tensors, optimizer)
    """),
    "a new optimizer for each step": (10, 80, """
        for _ in range(10): optimizer = sgd(); train_on(*rows(8).tensors, optimizer)
    """),
    "func.grad, beside an optimizer that is never used": (5, 40, """
        sgd()
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        for x, y in DataLoader(rows(40), batch_size=8):
            slopes = torch.func.grad(lambda w: torch.func.functional_call(model, w, x).sum())(weights)
            weights = {name: weights[name] - 0.01 * slopes[name] for name in weights}
    """),
    "func.grad of the model's own parameters": (5, 40, """
        weights = dict(model.named_parameters())
        for x, y in DataLoader(rows(40), batch_size=8):
            torch.func.grad(lambda w: torch.func.functional_call(model, w, x).sum())(weights)
    """),
    "gradients for each sample, accumulated for an optimizer": (3, 48, """
        optimizer = sgd()
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        slopes_of = torch.func.grad(lambda w, x: torch.func.functional_call(model, w, x).sum())
        for index, (x, y) in enumerate(DataLoader(rows(48), batch_size=8), 1):
            torch.vmap(slopes_of, (None, 0))(weights, x)
            if index % 2 == 0: optimizer.step()
    """),
    "func.grad as a term of the loss": (5, 40, """
        for x, y in DataLoader(rows(40), batch_size=8):
            torch.func.grad(lambda x: model(x).sum())(x).pow(2).sum().backward()
    """),
    "steps ended by hand, each of several updates": (3, 96, """
        optimizer = sgd()
        for index, (x, y) in enumerate(DataLoader(rows(96), batch_size=8), 1):
            train_on(x, y, optimizer)
            if index % 4 == 0: gpuwatch.step()
    """),
    "batches() around a list and around a loader": (8, 64, """
        optimizer, loader = sgd(), DataLoader(rows(32), batch_size=8)
        for source in (list(loader), loader):
            assert len(gpuwatch.batches(source)) == 4
            for x, y in gpuwatch.batches(source): train_on(x, y, optimizer)
    """),
}  # fmt: skip


@pytest.mark.parametrize("shape", LOOPS)
def test_counts(box, shape):
    steps, samples, script = LOOPS[shape]
    report = box.train(script)
    # A step that is only recognised later shares a row with the next.
    late = ("while the first polls", "all made first")
    notes = [n for n in report["notes"] if not ("in groups" in n and any(k in shape for k in late))]
    if samples is None:
        notes.remove(
            "Samples are unknown: a step calls the model several times, maybe on the same batch"
        )
    assert (report["steps"], report["samples"], notes) == (steps, samples, [])
    assert report["time_s"]["forward"] > 0 < report["time_s"]["backward"]
    assert sum(report["time_s"].values()) == pytest.approx(report["wall_s"], rel=1e-6)


def test_every_one_of_10000_steps_is_recorded(box):
    report = box.train("""
        optimizer = sgd()
        for x, y in DataLoader(rows(20_000), batch_size=2): train_on(x, y, optimizer)
    """)
    assert (report["steps"], report["samples"], report["notes"]) == (10_000, 20_000, [])
    assert sum(report["time_s"].values()) == pytest.approx(report["wall_s"], rel=1e-6)
    rows = list(csv.DictReader(box.gpuwatch("export").stdout.splitlines()))
    assert [(row["steps"], row["samples"]) for row in rows] == [("1", "2")] * 10_000


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.system)])
def test_workers_that_import_the_script_again_are_not_runs(box, method):
    script = f"""
        next(iter(DataLoader(rows(1))))  # which would wake any other child
        if __name__ == "__main__":
            loader = DataLoader(rows(100), 32, num_workers=1, multiprocessing_context="{method}")
            for x, y in loader: loss_on(x, y).backward()
    """
    result = box.python(script, prelude=TORCH_PRELUDE)
    assert result.stderr.count("gpuwatch:") == 2
    assert [run["steps"] for run in box.json("runs")["runs"]] == [4]
    assert box.report()["samples"] == 100


def test_tokens(box):
    report = box.train("""
        texts = [{"input_ids": torch.ones(4), "attention_mask": torch.arange(4) < n % 4 + 1} for n in range(10)]
        for batch in DataLoader(texts, batch_size=4): model(batch["input_ids"]).sum().backward()
    """)
    assert (report["samples"], report["tokens"]) == (10, 23)


def test_an_optimizer_made_before_watch_is_seen(box):
    box.variables["GPUWATCH"] = "0"
    script = f"""
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        {WATCH_NOW}
        for _ in range(3):
            weight.sum().backward(); weight.sum().backward(); optimizer.step()
    """
    assert box.train(script)["steps"] == 3


def test_a_save_on_another_thread_that_begins_in_a_backward_pass_is_no_pause(box):
    report = box.train("""
        began, may_end = threading.Event(), threading.Event()
        class Slow:
            def __reduce__(self): began.set(); may_end.wait(); return int, ()
        saver = threading.Thread(target=torch.save, args=(Slow(), "saved"))
        optimizer = sgd()
        for number, (x, y) in enumerate(DataLoader(rows(4))):
            loss = loss_on(x, y)
            if number == 1: loss.register_hook(lambda _: (saver.start(), began.wait(), None)[-1])
            loss.backward(); optimizer.step()
        may_end.set(); saver.join()
    """)
    assert report["steps"] == 4 and not report["time_s"].get("checkpoint")


def test_a_backward_pass_from_no_tensor_turns_nothing_off(box):
    assert box.train("sgd(); torch.autograd.backward([])")["notes"] == []
