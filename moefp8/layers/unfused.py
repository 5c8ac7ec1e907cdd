"""The expert layer from its separate operations, with any function between them.

A slot is one of a token's `top_k` choices. Nothing here reads a tensor on the host.
"""

import warnings

import torch
from torch import Tensor

from moefp8 import offload, ops, reference
from moefp8.core import checks
from moefp8.core.checks import FP8
from moefp8.core.experts import Experts
from moefp8.core.formats import BLOCK_FP8, FP8Tensor, Weight

# No operation of torch.library can take a function.
_offloaded = torch._disable_dynamo(offload.experts)


def experts(x: Tensor, ids: Tensor, gates: Tensor, layer: Experts, *tracked: Tensor) -> Tensor:
    """`tracked` has the activation's own parameters, which a backward pass would ask about."""
    if layer.offloaded:
        return _offloaded(x, ids, gates, layer, experts)
    if x.is_meta and (layer.format != BLOCK_FP8 or layer.precision == "bf16"):
        return torch.empty_like(x)  # weights without values are not yet in FP8
    if layer.precision == "bf16":
        if x.is_cuda:
            warnings.warn(
                'moefp8 takes its slow PyTorch path: with precision="bf16", the kernels need an '
                "activation that is a moefp8.Activation",
                stacklevel=1,
            )
        return reference.experts(x, ids, gates, layer)
    if layer.format != BLOCK_FP8:
        raise TypeError(
            f"activation {layer.activation!r} is no moefp8.Activation, and so needs the "
            f"{layer.format.title} weights in FP8: call settle() after assigning it"
        )
    return contiguous(layer, FP8Tensor(*ops.quantize(x)), ids, gates).to(x.dtype)


def contiguous(layer: Experts, x: FP8Tensor, ids: Tensor, gates: Tensor) -> Tensor:
    """The float32 result for quantised tokens [T, H], with the slots sorted by expert."""
    experts = len(layer.down.data)
    known = (ids >= 0) & (ids < experts)
    owner, order = torch.where(known, ids.long(), experts).flatten().sort()
    every_expert = torch.arange(experts, device=ids.device)
    ends = torch.searchsorted(owner, every_expert, right=True, out_int32=True)

    def multiply(a: FP8Tensor, b: Weight, dtype: torch.dtype) -> Tensor:
        """The rows of unknown experts come last, are skipped, and hold anything."""
        out = a.data.new_empty((a.data.shape[0], b.data.shape[1]), dtype=dtype)
        ops.grouped_gemm(*a, *b, ends, out, layer.batch_invariant)
        return out

    token, owner = order // max(1, ids.shape[1]), owner.clamp_max(experts - 1)
    slots = FP8Tensor(x.data.view(torch.uint8)[token].view(FP8), x.scale[token])
    parts = [multiply(slots, b, torch.float32) for b in layer.gate_up.split(layer.parts, 1)]
    h = reference.activated(layer, parts, owner)
    checks.tensor("activation's result", h, checks.FLOATS, parts[0].shape)
    y = multiply(FP8Tensor(*ops.quantize(h)), layer.down, torch.bfloat16)
    y = reference.finished(layer, y, owner)
    rows = torch.empty_like(y).index_copy_(0, order, y).view(*ids.shape, y.shape[1])
    return reference.weighted_sum(rows, gates, known)
