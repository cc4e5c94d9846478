"""Input-bound: each image is decoded one pixel at a time, in the training process."""

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import gpuwatch
from gpuwatch_demo import common


class Photos(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, fixed: bool) -> None:
        pixels, self.labels = common.images(8192).tensors
        self.files = (pixels * 32 + 128).clamp(0, 255).to(torch.uint8).flatten(1)
        self.fixed = fixed

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        file = self.files[index]
        pixels = (file - 128.0) / 32 if self.fixed else decode(file)
        return pixels.view(3, common.SIDE, common.SIDE), self.labels[index]


def decode(file: Tensor) -> Tensor:
    return torch.tensor([(min(max(byte, 0), 255) - 128) / 32 for byte in file.tolist()])


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    workers = 1 if options.fixed else 0
    loader = DataLoader(
        Photos(options.fixed),
        options.batch_size or 64,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    for pixels, labels in common.epochs(loader, options.seconds):
        classifier.train_on(pixels, labels)


if __name__ == "__main__":
    main()
