"""The garbage collector is run by hand on every step."""

import gc

from torch.utils.data import DataLoader

import gpuwatch
from gpuwatch_demo import common


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    loader = DataLoader(common.images(4096), options.batch_size or 64, shuffle=True)
    for pixels, labels in common.epochs(loader, options.seconds):
        classifier.train_on(pixels, labels)
        if not options.fixed:
            gc.collect()


if __name__ == "__main__":
    main()
