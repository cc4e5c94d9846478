"""What the two diffusion demos share: a U-Net that learns to denoise an autoencoder's latents."""

import argparse

import torch
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import gpuwatch
from gpuwatch_demo.common import DEVICE, epochs

ON_GPU = DEVICE.type == "cuda"
WIDTH = 128 if ON_GPU else 32
BATCH_SIZE = 32 if ON_GPU else 8
LATENT_CHANNELS = 4
TIMESTEPS = 1000


def frozen_autoencoder(channels: int) -> nn.Module:
    """Its weights are random, which costs the same as trained ones and needs no download."""
    autoencoder: nn.Module = AutoencoderKL(
        in_channels=channels,
        out_channels=channels,
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(WIDTH // 4, WIDTH // 2, WIDTH),
        latent_channels=LATENT_CHANNELS,
        norm_num_groups=8,
    )
    return autoencoder.to(DEVICE).eval().requires_grad_(False)


class Denoiser(nn.Module):
    """Attends to a prompt, which is a few tokens that describe the sample."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, WIDTH)
        self.unet: nn.Module = UNet2DConditionModel(
            in_channels=LATENT_CHANNELS,
            out_channels=LATENT_CHANNELS,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            block_out_channels=(WIDTH, 2 * WIDTH),
            layers_per_block=2 if ON_GPU else 1,
            cross_attention_dim=WIDTH,
            attention_head_dim=2,
            norm_num_groups=8,
        )

    def forward(self, noisy: Tensor, timesteps: Tensor, prompts: Tensor) -> Tensor:
        noise: Tensor = self.unet(noisy, timesteps, self.words(prompts)).sample
        return noise


def train(samples: Tensor, prompts: Tensor, options: argparse.Namespace) -> None:
    autoencoder = frozen_autoencoder(samples.shape[1])
    model = Denoiser(int(prompts.max()) + 1).to(DEVICE)
    schedule = DDPMScheduler(TIMESTEPS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    loader = DataLoader(
        TensorDataset(samples, prompts),
        options.batch_size or BATCH_SIZE,
        shuffle=True,
        pin_memory=ON_GPU,
    )
    scale = None
    for batch in epochs(loader, options.seconds):
        clean, prompt = (tensor.to(DEVICE, non_blocking=True) for tensor in batch)
        # The fault is fp32 throughout. It is one only on a GPU with tensor cores.
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=options.fixed and ON_GPU):
            latents = autoencoder.encode(clean).latent_dist.mean.float()  # type: ignore[operator]
            scale = 1 / latents.std() if scale is None else scale
            noise = torch.randn_like(latents)
            timesteps = torch.randint(TIMESTEPS, (len(latents),), device=DEVICE)
            noisy = schedule.add_noise(scale * latents, noise, timesteps)
            loss = nn.functional.mse_loss(model(noisy, timesteps, prompt).float(), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        gpuwatch.log(loss=loss)
