"""Faults in how batches are loaded. Sleeps imitate the timing of slow storage."""

import time

import numpy as np
import torch

from cases import case
from cases.workload import BATCH, Trainer, loader, prefetched


@case("input_bound")
def no_workers(fixed):
    def decode(index):
        return [byte * 0.5 + 1 for byte in range(16_000)]  # to blame

    Trainer().fit(loader(60, None if fixed else decode))


@case("input_bound")
def numpy_augmentation(fixed):
    image = np.random.rand(160, 160)

    def augment(index):
        crop = image[:150, :150]
        return np.fft.fft2(crop)  # to blame

    Trainer().fit(loader(70, None if fixed else augment))


@case("input_bound")
def slow_collate(fixed):
    def collate(items):
        if not fixed:
            np.sort(np.random.rand(1_200_000))  # to blame
        return items

    Trainer().fit(loader(70, collate_fn=collate))


@case("input_bound")
def slow_storage(fixed):
    def read(index):
        time.sleep(0.003)  # to blame

    Trainer().fit(loader(70, None if fixed else read, num_workers=2))


@case("input_bound")
def a_pause_every_num_workers_steps(fixed):
    def read(index):
        if index % BATCH == 0 and not fixed:
            time.sleep(0.4)  # to blame

    Trainer().fit(loader(44, read, num_workers=4))


@case("input_bound", wrong_advice="Raise num_workers")
def busy_workers_on_full_cores(fixed):
    def decode(index):
        return sum(byte * byte for byte in range(150_000))  # to blame

    Trainer().fit(loader(30, None if fixed else decode, num_workers=2))


@case("input_bound", sampled=True)
def a_fetch_function_with_no_loader(fixed):
    pixels, labels = next(iter(loader(1)))

    def get_batch():
        if not fixed:
            torch.randperm(1_500_000)  # to blame
        return pixels, labels

    trainer = Trainer()
    for _ in range(70):
        trainer.step(*get_batch())


@case("input_bound", sampled=True)
def a_prefetch_thread_that_falls_behind(fixed):
    def read(index):
        time.sleep(0.0012)  # to blame

    Trainer().fit(prefetched(loader(60, None if fixed else read)))


@case("worker_startup")
def spawned_workers_restart_each_epoch(fixed):
    trainer = Trainer()
    batches = loader(30, num_workers=1, multiprocessing_context="spawn", persistent_workers=fixed)
    for _ in range(3):
        trainer.fit(batches)
    return batches  # kept workers end with the process, and not within the timed part


@case("worker_startup")
def workers_open_an_index_each_epoch(fixed):
    trainer = Trainer()
    batches = loader(
        20,
        num_workers=1,
        worker_init_fn=lambda worker: time.sleep(0.3),
        persistent_workers=fixed,
    )
    for _ in range(5):
        trainer.fit(batches)
    return batches
