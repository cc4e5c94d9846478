"""Short epochs, and a loader whose worker is spawned anew for each."""

from torch.utils.data import DataLoader

import gpuwatch
from gpuwatch_demo import common


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    loader = DataLoader(
        common.images(4096),
        batch_size=options.batch_size or 64,
        num_workers=1,
        multiprocessing_context="spawn",
        persistent_workers=options.fixed,
    )
    for pixels, labels in common.epochs(loader, options.seconds):
        classifier.train_on(pixels, labels)


if __name__ == "__main__":
    main()
