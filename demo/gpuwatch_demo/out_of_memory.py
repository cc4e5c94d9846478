"""A second loss is added up for the log with its graph attached, until no memory is left."""

import resource

import psutil
import torch
from torch.utils.data import DataLoader

import gpuwatch
from gpuwatch_demo import common

_ALLOWANCE_BYTES = 1 << 30


def limit_memory() -> None:
    """Makes this process alone run out, since a demo must not really fill the machine."""
    if common.DEVICE.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(_ALLOWANCE_BYTES / torch.cuda.mem_get_info()[1])
    else:
        limit = psutil.Process().memory_info().vms + _ALLOWANCE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    classifier = common.Classifier()
    loader = DataLoader(common.images(4096), options.batch_size or 64, shuffle=True)
    held_out = common.images(32).tensors
    limit_memory()
    total = torch.zeros((), device=common.DEVICE)
    for pixels, labels in common.epochs(loader, options.seconds):
        classifier.train_on(pixels, labels)
        with torch.set_grad_enabled(not options.fixed):
            total += classifier.loss(*held_out)
    print("The held-out losses add up to", total.item())


if __name__ == "__main__":
    main()
