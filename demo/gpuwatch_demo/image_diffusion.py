"""Latent diffusion on pictures of coloured shapes, conditioned on the shape and its colour."""

import torch
from torch import Tensor

import gpuwatch
from gpuwatch_demo import common, latent_diffusion

SIDE = 128 if latent_diffusion.ON_GPU else 48
NORMS = torch.tensor([1.0, 2.0, 16.0])  # whose unit balls are a diamond, a disc and a square
COLOURS = torch.tensor([[1.0, -1, -1], [-1, 1, -1], [-1, -1, 1], [1, 1, -1], [1, -1, 1]])


def pictures(count: int) -> tuple[Tensor, Tensor]:
    shapes, colours = torch.randint(len(NORMS), (count,)), torch.randint(len(COLOURS), (count,))
    x, y, size = torch.rand(3, count, 1, 1)
    steps, power = torch.linspace(-0.5, 1.5, SIDE), NORMS[shapes].view(-1, 1, 1)
    distance = ((steps - x).abs() ** power + (steps[:, None] - y).abs() ** power) ** (1 / power)
    inside = distance < 0.25 + 0.25 * size
    pixels = inside[:, None] * COLOURS[colours][:, :, None, None]
    return pixels, torch.stack([shapes, len(NORMS) + colours], dim=1)


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    latent_diffusion.train(*pictures(1024), options)


if __name__ == "__main__":
    main()
