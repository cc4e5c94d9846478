"""Latent diffusion on the mel spectrograms of four-note tunes, conditioned on the notes."""

import torch
from torch import Tensor

import gpuwatch
from gpuwatch_demo import common, latent_diffusion

RATE_HZ = 16_000
WINDOW, HOP = 512, 128
BANDS, FRAMES = (64, 512) if latent_diffusion.ON_GPU else (32, 128)
NOTES_IN_A_TUNE, PITCHES = 4, 24


def tunes(count: int) -> tuple[Tensor, Tensor]:
    """Plucked notes, each with three overtones."""
    notes = torch.randint(PITCHES, (count, NOTES_IN_A_TUNE))
    seconds = torch.arange(FRAMES * HOP // NOTES_IN_A_TUNE) / RATE_HZ
    hertz = 220 * 2 ** (torch.arange(PITCHES) / 12)
    angles = 2 * torch.pi * hertz[:, None] * seconds
    plucks = torch.stack([torch.sin(n * angles) / n for n in range(1, 5)]).sum(0)
    waves = (plucks * torch.exp(-8 * seconds))[notes].flatten(1)
    return waves + 0.01 * torch.randn_like(waves), notes


def mel_spectrograms(waves: Tensor) -> Tensor:
    window = torch.hann_window(WINDOW)
    power = torch.stft(waves, WINDOW, HOP, window=window, return_complex=True).abs() ** 2
    mels = 2595 * torch.log10(1 + torch.linspace(0, RATE_HZ / 2, WINDOW // 2 + 1) / 700)
    centres = torch.linspace(0, float(mels[-1]), BANDS + 2)
    triangles = (1 - (mels - centres[1:-1, None]).abs() / centres[1]).clamp(min=0)
    levels = torch.log(triangles @ power[..., :FRAMES] + 1e-5)
    return ((levels - levels.mean()) / levels.std())[:, None]


def main() -> None:
    gpuwatch.watch()
    options = common.start()
    waves, notes = tunes(256)
    latent_diffusion.train(mel_spectrograms(waves), notes, options)


if __name__ == "__main__":
    main()
