"""The length of a run, as worked out a fifth of the way through from what its script declares."""

import json

# Each case is a loop in a function of its own. `look` notes the plan, as the job would once a second.
PRELUDE = """
import functools, json, math
from torch.optim import lr_scheduler as schedulers
import tqdm as library
from gpuwatch.probes.plans.planner import Planner
from support.watched import session

tqdm = functools.partial(library.tqdm, file=open(os.devnull, "w"), mininterval=0, miniters=1)
loader = DataLoader(rows(40), batch_size=2)
x, y = rows(2).tensors
optimizer, found, began, seen = None, {}, 0, []

def step(x=x, y=y):
    loss_on(x, y).backward()
    seen.append(session().state(Planner)._plan(session().counter.steps))
    optimizer.step()

def case(loop):
    global optimizer, began
    session()._states.pop(Planner, None)
    optimizer, began = torch.optim.SGD(model.parameters(), lr=0.0), session().counter.steps
    seen.clear()
    loop()
    plan = seen[len(seen) // 5]
    totals = {each.last_step - began for each in seen if each.last_step}
    found[loop.__name__] = dict(
        steps=len(seen), total=plan.last_step and plan.last_step - began, totals=sorted(totals),
        epoch=plan.epoch_steps, epochs=plan.epochs, source=plan.source)
atexit.register(lambda: print(json.dumps(found)))
"""


def plans(box, cases):
    result = box.fork(PRELUDE + cases)
    assert result.returncode == 0 and " is off" not in result.stderr, result.stderr
    return json.loads(result.stdout)


def test_a_declared_length_is_found_exactly_and_is_never_wrong(box):
    found = plans(
        box,
        """
@case
def bar_of_steps():
    for _ in tqdm(range(50)): step()
@case
def bar_of_epochs():
    for _ in tqdm(range(3)):
        for batch in tqdm(loader): step(*batch)
        with torch.no_grad():
            for batch in tqdm(DataLoader(rows(4))): loss_on(*batch)
@case
def bar_of_epochs_with_no_loader():
    for _ in tqdm(range(10)):
        for _ in range(7): step()
@case
def bar_of_a_single_pass():
    for batch in tqdm(loader): step(*batch)
@case
def bar_moved_by_hand_before_the_step():
    with tqdm(total=60) as bar:
        for _ in range(3):
            for batch in loader: bar.update(); step(*batch)
@case
def bar_of_tokens():
    bar = tqdm(total=50 * 512)
    for _ in range(50): step(); bar.update(512)
@case
def bar_moved_now_and_then():
    bar = tqdm(total=100)
    for _ in range(5):
        for at, batch in enumerate(loader, 1):
            step(*batch)
            if at % 10 == 0: bar.update(10)
@case
def bar_with_accumulation():
    for at in tqdm(range(1, 201)):
        step() if at % 4 == 0 else loss_on(x, y).backward()
@case
def resumed_bar():
    bar = tqdm(total=100); bar.update(60)
    for _ in range(40): step(); bar.update()
@case
def one_cycle():
    schedule = schedulers.OneCycleLR(optimizer, 0.0, epochs=3, steps_per_epoch=len(loader))
    for _ in range(3):
        for batch in loader: step(*batch); schedule.step()
@case
def cosine_by_epoch():
    schedule = schedulers.CosineAnnealingLR(optimizer, 3)
    for _ in range(3):
        for batch in tqdm(loader): step(*batch)
        schedule.step()
@case
def warm_up_and_then_cosine():
    parts = [schedulers.LinearLR(optimizer, total_iters=2), schedulers.CosineAnnealingLR(optimizer, 2)]
    schedule = schedulers.SequentialLR(optimizer, parts, [2])
    for _ in range(4):
        for batch in loader: step(*batch)
        schedule.step()
@case
def as_transformers_makes_it():
    factor = functools.partial(lambda step, num_training_steps: 1.0, num_training_steps=100)
    schedule = schedulers.LambdaLR(optimizer, factor)
    for _ in range(50): step(); schedule.step(); schedule.step()
@case
def resumed_scheduler():
    schedule = schedulers.CosineAnnealingLR(optimizer, 100)
    schedule.load_state_dict(schedule.state_dict() | {"last_epoch": 60})
    for _ in range(40): step(); schedule.step()
""",
    )
    assert {name: (each["total"], each["totals"]) for name, each in found.items()} == {
        name: (each["steps"], [each["steps"]]) for name, each in found.items()
    }
    assert (found["bar_of_epochs"]["epochs"], found["one_cycle"]["source"]) == (3, "scheduler")


def test_a_loop_that_declares_no_length_gets_its_epoch_at_most(box):
    found = plans(
        box,
        """
@case
def plain():
    schedule = schedulers.StepLR(optimizer, 1)
    for _ in range(3):
        for batch in loader: step(*batch)
        schedule.step()
@case
def bar_for_each_epoch():
    for _ in range(3):
        for _ in tqdm(range(20)): step()
@case
def bar_used_again():
    bar = tqdm(total=len(loader))
    for _ in range(3):
        for batch in loader: step(*batch); bar.update()
        bar.reset()
@case
def folds():
    for _ in range(3):
        schedule = schedulers.CosineAnnealingLR(optimizer, 2)
        for _ in tqdm(range(2)):
            for batch in loader: step(*batch)
            schedule.step()
@case
def accumulating():
    for _ in range(2):
        for at, batch in enumerate(DataLoader(rows(80)), 1):
            step(*batch) if at % 4 == 0 else loss_on(*batch).backward()
@case
def cut_short():
    for _ in range(10):
        for _, batch in zip(range(20), DataLoader(rows(99))): step(*batch)
@case
def only_a_warm_up_and_a_bar_of_something_else():
    for _ in tqdm(range(500)): pass
    schedule = schedulers.LinearLR(optimizer, total_iters=30)
    for _ in range(50): step(); schedule.step()
@case
def growing_episodes():
    for episode in tqdm(range(20)):
        for _ in range(2 + 2 * episode): step()
""",
    )
    assert found.pop("growing_episodes")["total"] is None
    assert {name: each["totals"] for name, each in found.items() if each["totals"]} == {}
    assert [each["epoch"] for each in found.values()] == [20] * 6 + [None]


def test_the_report_has_the_total_and_the_bar_is_drawn_as_ever(box):
    report = box.train("""
        from tqdm import trange
        optimizer = sgd()
        for epoch in trange(3, mininterval=0, file=sys.stdout, bar_format="{n}/{total}"):
            for x, y in DataLoader(rows(10)):
                train_on(x, y, optimizer)
    """)
    assert (report["total_steps"], report["epoch"], report["estimated_left_s"]) == (30, 3, None)
    assert box.stdout.split() == ["0/3", "1/3", "2/3", "3/3", "3/3"]
