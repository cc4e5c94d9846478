"""Every step's batch is kept, for a metric that needs only its loss."""

from torch import Tensor
from torch.utils.data import DataLoader

import gpuwatch
from gpuwatch_demo import common

_MOST_KEPT = 1300  # about 1 GiB: a demo must not really fill the machine


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    loader = DataLoader(common.images(4096), options.batch_size or 64, shuffle=True)
    history: list[tuple[Tensor, Tensor] | float] = []
    for pixels, labels in common.epochs(loader, options.seconds):
        loss = classifier.train_on(pixels, labels)
        if len(history) == _MOST_KEPT and not options.fixed:
            break
        history.append(loss.item() if options.fixed else (loss, pixels))


if __name__ == "__main__":
    main()
