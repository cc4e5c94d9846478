"""One contender of overhead.py: trains for as many steps as it is told, and gives its CPU time."""

import contextlib
import os
import time
from itertools import islice
from multiprocessing.connection import Client

import torch
from torch import nn
from torch.utils.data import DataLoader

contender = os.environ["CONTENDER"]
trace_step = contextlib.nullcontext
if contender == "gpuwatch":
    import gpuwatch

    gpuwatch.watch()
elif contender == "traceml":
    import traceml_ai

    traceml_ai.init(mode="auto")
    trace_step = traceml_ai.trace_step

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = [(torch.randn(8, 16), torch.randn(8, 1))] * 1_000_000
source = iter(DataLoader(batches, batch_size=None))

turns = Client(os.environ["TURNS"])
while steps := turns.recv():
    began = time.process_time()
    for x, y in islice(source, steps):
        with trace_step(model):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    turns.send(time.process_time() - began)
