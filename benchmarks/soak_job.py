"""The job of soak.py: it trains until its input closes, and prints how many steps it made."""

import select
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpuwatch

gpuwatch.watch()
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
rows = TensorDataset(torch.randn(4000, 16), torch.randn(4000, 1))
loader = DataLoader(rows, batch_size=8, num_workers=1)


def epochs():
    while True:
        yield from loader


for steps, (x, y) in enumerate(epochs(), 1):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    gpuwatch.log(loss=loss)
    if select.select([sys.stdin], [], [], 0.02)[0]:  # the wait stands for a GPU's work
        print(steps)
        break
