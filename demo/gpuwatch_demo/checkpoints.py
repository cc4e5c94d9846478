"""A large checkpoint is saved every few steps."""

import tempfile

import torch
from torch.utils.data import DataLoader

import gpuwatch
from gpuwatch_demo import common


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    loader = DataLoader(common.images(4096), options.batch_size or 64, shuffle=True)
    embeddings = torch.randn(200_000, 128)  # 100 MB that never change, and are saved all the same
    with tempfile.TemporaryFile() as file:
        for step, (pixels, labels) in enumerate(common.epochs(loader, options.seconds), 1):
            classifier.train_on(pixels, labels)
            if step % 10 == 0:
                state = {"model": classifier.model.state_dict()}
                file.seek(0)
                torch.save(state if options.fixed else state | {"embeddings": embeddings}, file)


if __name__ == "__main__":
    main()
