"""What the scenarios share: a small image classifier, its data, and the command line."""

import argparse
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import gpuwatch

T = TypeVar("T")

SIDE = 32
CLASSES = 10
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def start() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true", help="run with the fault mended")
    parser.add_argument("--batch-size", type=int, help="default: the scenario's own")
    parser.add_argument("--seconds", type=float, default=600, help="how long to train")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is small, and the viewer needs a core too
    return parser.parse_args()


def images(count: int) -> TensorDataset:
    """Each class is a faint pattern under noise, so there is something to learn."""
    patterns = torch.randn(CLASSES, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(1))
    labels = torch.randint(CLASSES, (count,))
    return TensorDataset(0.08 * patterns[labels] + torch.randn(count, 3, SIDE, SIDE), labels)


def epochs(loader: Iterable[T], seconds: float) -> Iterator[T]:
    """The loader's batches, over and over, until the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        for batch in loader:
            yield batch
            if time.monotonic() > deadline:
                return


class Classifier:
    def __init__(self) -> None:
        self.model = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * (SIDE // 2) ** 2, CLASSES),
        ).to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.model(pixels.to(DEVICE)), labels.to(DEVICE))

    def train_on(self, pixels: Tensor, labels: Tensor) -> Tensor:
        loss = self.loss(pixels, labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        gpuwatch.log(loss=loss)
        return loss
