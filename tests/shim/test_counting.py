"""Counts where batches are skipped or fetched ahead, and where threads train at once."""

import pytest


@pytest.mark.system
@pytest.mark.parametrize(
    ("source", "lengths"),
    [
        ("islice(loader, 20, None)", range(21, 41)),
        ("islice(loader, 20, 30)", range(21, 31)),
        ("islice(loader, 2, None)", range(3, 41)),
        ("chain(islice(loader, 2, None), loader)", [*range(3, 41), *range(1, 41)]),
        ("islice(loader, 0, None, 40)", [1]),
        ("(b for b in loader if b['input_ids'].numel() % 5)", [n for n in range(41) if n % 5]),
        ("islice(ahead(loader, 2), 10)", range(1, 11)),
        ("islice(ahead(loader, 2), 39)", range(1, 40)),
        ("ahead(loader, 12)", range(1, 41)),
    ],
)
def test_tokens_are_those_of_the_batches_that_were_trained_on(box, source, lengths):
    report = box.train(f"""
        from itertools import chain, islice
        def ahead(loader, depth):
            waiting = []
            for batch in loader:
                waiting.append(batch)
                if len(waiting) > depth: yield waiting.pop(0)
            yield from waiting
        loader = DataLoader([dict(input_ids=torch.ones(1, n)) for n in range(1, 41)], batch_size=None)
        optimizer = sgd()
        for batch in {source}: train_on(*rows(1).tensors, optimizer)
    """)
    assert (report["tokens"], report["notes"]) == (sum(lengths), [])


@pytest.mark.parametrize("end_of_step", ["pass", "gpuwatch.step(samples=8)"])
def test_threads_that_train_at_once_have_all_their_steps_counted(box, end_of_step):
    report = box.train(f"""
        together = threading.Barrier(3)
        def fit():
            own = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(own.parameters(), lr=0.01)
            for number, (x, y) in enumerate(DataLoader(rows(1600), batch_size=8)):
                if number % 50 == 0: together.wait()
                own(x).sum().backward(); optimizer.step(); {end_of_step}
        threads = [threading.Thread(target=fit) for _ in range(3)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
    """)
    assert (report["steps"], report["samples"]) == (600, None if end_of_step == "pass" else 4800)
    assert "several train at once" in report["notes"][0]
