"""Readings of the GPUs, for the shim and the viewer alike."""

from gpuwatch.sampling.gpu.amd.driver import AmdBackend
from gpuwatch.sampling.gpu.backend import Backend
from gpuwatch.sampling.gpu.nvidia.driver import NvidiaBackend

# Cards are numbered in this order, so add a backend at the end.
BACKENDS: list[Backend] = [NvidiaBackend(), AmdBackend()]
