"""One image is blank, so scaling it by its own spread divides by zero."""

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import gpuwatch
from gpuwatch_demo import common

_IMAGES = 16_384
_BLANK_IMAGE = 12_345


class ScaledImages(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, least_spread: float) -> None:
        self._images = common.images(4096)
        self._least_spread = least_spread

    def __len__(self) -> int:
        return _IMAGES

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pixels, label = self._images[index % len(self._images)]
        if index == _BLANK_IMAGE:
            pixels = torch.zeros_like(pixels)
        return pixels / max(pixels.std().item(), self._least_spread), label


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    images = ScaledImages(least_spread=1e-6 if options.fixed else 0.0)
    loader = DataLoader(images, options.batch_size or 64)
    for pixels, labels in common.epochs(loader, options.seconds):
        classifier.train_on(pixels, labels)


if __name__ == "__main__":
    main()
