"""How a layer's weights are held on a device."""

import warnings
from collections.abc import Sequence

import torch

from moefp8 import kernels
from moefp8.core.formats import BLOCK_FP8, Format, Weight


def laid_out(weight: Weight) -> Weight:
    """As the kernels read it, if they run where it is."""
    device = weight.data.device
    runs = device.type == "cuda" and not kernels.why_not(device)
    return kernels.addressable_weight(weight) if runs else weight


def has_fp8(device: torch.device) -> bool:
    """The meta device stands for a Hopper GPU."""
    return device.type == "meta" or not kernels.why_not(device)


def why_widened(own: Format, precision: str, fused: bool, device: torch.device) -> str | None:
    """The reason that weights of this format must be converted to FP8 there, if there is one."""
    if own == BLOCK_FP8 or precision == "bf16":
        return None
    if not fused:
        return "its activation is no moefp8.Activation"
    if device.type == "cuda" and not kernels.why_not(device) and not kernels.expands(device):
        return f"only Hopper's main loop has a kernel for {own.title}"
    return None


def widened(
    owner: str, reason: str, weights: Sequence[Weight], parts: Sequence[int], labels: Sequence[str]
) -> list[Weight]:
    """Weights [E, parts * N, K] in FP8, with a warning."""
    warnings.warn(
        f"{owner} holds its weights in FP8, in twice the memory, because {reason}",
        stacklevel=1,  # so that a model's layers warn once
    )
    return [in_fp8(*each) for each in zip(weights, parts, labels, strict=True)]


def in_fp8(weight: Weight, parts: int, label: str) -> Weight:
    own = weight.format
    matrices = own.record(*(t.unflatten(1, (parts, -1)).flatten(0, 1) for t in own.tensors(weight)))
    tensors = own.to_fp8(matrices, label)
    return BLOCK_FP8.record(*(t.unflatten(0, (-1, parts)).flatten(1, 2) for t in tensors))
