"""The whole validation set is run every few steps."""

import torch
from torch.utils.data import DataLoader

import gpuwatch
from gpuwatch_demo import common


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    loader = DataLoader(common.images(4096), options.batch_size or 64, shuffle=True)
    held_out = DataLoader(common.images(4096), batch_size=64)
    validate_every = 1000 if options.fixed else 20
    for step, (pixels, labels) in enumerate(common.epochs(loader, options.seconds), 1):
        classifier.train_on(pixels, labels)
        if step % validate_every == 0:
            classifier.model.eval()
            with torch.no_grad():
                losses = [classifier.loss(*batch) for batch in held_out]
            classifier.model.train()
            gpuwatch.log(val_loss=torch.stack(losses).mean())


if __name__ == "__main__":
    main()
