"""Every weight is written to a log on every step."""

import json
import tempfile

from torch.utils.data import DataLoader

import gpuwatch
from gpuwatch_demo import common


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    loader = DataLoader(common.images(4096), options.batch_size or 64, shuffle=True)
    log_every = 1000 if options.fixed else 1
    with tempfile.TemporaryFile("w") as log:
        for step, (pixels, labels) in enumerate(common.epochs(loader, options.seconds), 1):
            classifier.train_on(pixels, labels)
            if step % log_every == 0:
                log.seek(0)
                log.write(json.dumps([weight.tolist() for weight in classifier.model.parameters()]))


if __name__ == "__main__":
    main()
