"""Faults between the steps."""

import gc
import json
import time

import torch
from safetensors.torch import save_file
from torch import nn

from cases import case
from cases.workload import Trainer, loader


@case("host_code")
def logging_every_weight(fixed):
    trainer = Trainer()
    with open("log.jsonl", "w") as log:
        for _ in trainer.steps(loader(80)):
            if not fixed:
                weights = [weight.tolist() for weight in trainer.model.parameters()]
                log.write(json.dumps(weights))  # to blame


@case("host_code")
def a_pause_every_50_steps(fixed):
    for step in Trainer().steps(loader(100)):
        if step % 50 == 0 and not fixed:
            time.sleep(0.7)  # to blame


@case("host_code")
def a_metric_over_all_predictions(fixed):
    scores = torch.rand(60_000).tolist()
    for _ in Trainer().steps(loader(80)):
        if not fixed:
            sorted(scores)  # to blame


@case("eval")
def validation_takes_most_of_the_time(fixed):
    trainer, held_out = Trainer(), loader(60)
    for step in trainer.steps(loader(80)):
        if step % 10 == 0 and not fixed:
            trainer.validate(held_out)


@case("eval")
def validation_with_no_loader(fixed):
    trainer, pixels = Trainer(), torch.randn(512, 3, 32, 32)
    for step in trainer.steps(loader(80)):
        if step % 20 == 0 and not fixed:
            with torch.no_grad():
                trainer.model(pixels)  # to blame


@case("checkpoint")
def saving_200_mb_every_20_steps(fixed):
    state = torch.randn(50_000_000)
    for step in Trainer().steps(loader(80)):
        if step % 20 == 0 and not fixed:
            torch.save(state, "checkpoint.pt")  # to blame


@case("checkpoint")
def saving_safetensors(fixed):
    state = {"table": torch.randn(25_000_000)}
    for step in Trainer().steps(loader(80)):
        if step % 10 == 0 and not fixed:
            save_file(state, "checkpoint.safetensors")  # to blame


@case("gc")
def automatic_garbage_collection(fixed):
    index = [[number] for number in range(1_000_000)]
    gc.collect()
    if fixed:
        gc.disable()
    recent = []
    for _ in Trainer().steps(loader(100)):
        recent = [*recent[-7:], [[] for _ in range(15_000)]]
    return index


@case("gc")
def collecting_every_step(fixed):
    for step in Trainer().steps(loader(100)):
        if step % 5 == 0 and not fixed:
            gc.collect()  # to blame


@case("recompile")
def shapes_that_keep_recompiling(fixed):
    trainer = Trainer()
    compiled = torch.compile(trainer.model, backend="aot_eager", dynamic=fixed)
    for step, (pixels, labels) in enumerate(loader(100)):
        trainer.begin_forward()
        size = 26 + step % 7
        scores = compiled(pixels[:size])  # to blame
        nn.functional.cross_entropy(scores, labels[:size]).backward()
        trainer.optimizer.step()


@case("debug_setting", sampled=True)
def anomaly_detection_left_on(fixed):
    torch.autograd.set_detect_anomaly(not fixed)
    trainer = Trainer(paced=False)  # the fault is inside the step
    trainer.model.extend(nn.Sequential(*(nn.Linear(10, 10) for _ in range(20))))
    trainer.fit(loader(100))


@case("slowdown")
def a_second_loss_switches_on(fixed):
    trainer = Trainer()
    for step, batch in enumerate(loader(150)):
        loss = trainer.loss(*batch)
        if step >= 100 and not fixed:
            loss = loss + trainer.loss(batch[0].flip(3), batch[1])
        loss.backward()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
