"""One item of the dataset takes a lock and does not give it back, so a later one waits for ever."""

import threading

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import gpuwatch
from gpuwatch_demo import common


class Shards(Dataset[tuple[Tensor, ...]]):
    def __init__(self, fixed: bool) -> None:
        self.items = common.images(4096)
        self.cache_lock = threading.Lock()
        self.reads = 0
        self.fixed = fixed

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        self.cache_lock.acquire()
        self.reads += 1
        if self.fixed or self.reads != 10_000:
            self.cache_lock.release()
        return tuple(self.items[index])


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    loader = DataLoader(Shards(options.fixed), options.batch_size or 64, shuffle=True)
    for pixels, labels in common.epochs(loader, options.seconds):
        classifier.train_on(pixels, labels)


if __name__ == "__main__":
    main()
