"""Counts a call of one of torch's layers from its input, for when autograd's graph cannot tell."""

from math import prod
from typing import Any

from gpuwatch.probes.torch.arithmetic.nodes import shards_of
from gpuwatch.probes.torch.arithmetic.tally import Cost, precision_of
from gpuwatch.probes.torch.line_trace.layers import multiplying_weights


def cost_of(torch: Any, module: Any, given: Any) -> Cost | None:
    """Returns None for any other module, or for an input whose shape cannot be read."""
    if type(given) is torch.nn.utils.rnn.PackedSequence:
        given = given.data
    if not issubclass(type(given), torch.Tensor) or given.is_nested:
        return None
    forward = _forward_flops(torch, module, given.shape)
    if not forward or type(forward) is not int:
        return None
    weights = [each for each in module._parameters.values() if each is not None]
    forward //= shards_of(weights[0]) if weights else 1
    is_trained = any(each.requires_grad for each in weights)
    is_recurrent = issubclass(type(module), torch.nn.RNNBase)  # Its state needs a gradient.
    gradients = int(is_trained) + int(given.requires_grad or is_recurrent)
    device = "cuda" if given.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else given.dtype
    uses_cudnn = not issubclass(type(module), torch.nn.Linear)
    return Cost(forward, forward * gradients, precision_of(dtype, given.is_cuda, uses_cudnn))


def _forward_flops(torch: Any, module: Any, shape: Any) -> Any:
    nn, kind = torch.nn, type(module)
    if issubclass(kind, (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)):
        for_each_input = module.out_channels // module.groups * prod(module.kernel_size)
        return 2 * prod(shape) * int(for_each_input)
    if (sizes := multiplying_weights(torch, module)) is None:
        return None
    if issubclass(kind, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        sides = len(module.kernel_size)
        return 2 * prod(shape[: -sides - 1]) * _places(module, shape[-sides:]) * sizes[0]
    return 2 * prod(shape[:-1]) * sizes[0]


def _places(convolution: Any, sides: Any) -> int:
    """Returns how many places a convolution's result has."""
    if convolution.padding == "same":
        return int(prod(sides))
    padding = [0] * len(sides) if convolution.padding == "valid" else convolution.padding
    settings = (convolution.kernel_size, convolution.stride, padding, convolution.dilation)
    return int(
        prod(
            (size + 2 * pad - spread * (kernel - 1) - 1) // step + 1
            for size, kernel, step, pad, spread in zip(sides, *settings, strict=False)
        )
    )
