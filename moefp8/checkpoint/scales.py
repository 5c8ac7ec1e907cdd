"""Finding a quantised weight's scales, whatever they are called, and what each one covers."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from moefp8.checkpoint.formats import BLOCK, CHANNEL, GROUP, TENSOR
from moefp8.checkpoint.weights import Packing
from moefp8.core.constants import MX_GROUP, SCALE_BLOCK, blocks, ceil_div
from moefp8.core.formats import SCALE_SUFFIX

E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_BIAS, _NAN = 127, 255  # of such a byte

# After the weight's whole name, and in place of its last word, "weight".
_AFTER = (SCALE_SUFFIX, "_scale", "_weight_scale", ".weight_scale", ".weight_scale_inv")
_BESIDE = ("scale", "qscale_weight", "scale_weight", "weight_quantizer.scale")

# Scales of activations and caches. moefp8 measures activations on each call, and keeps the cache.
UNUSED = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "act_scale"),
    "input_global_scale",
    *("qscale_act", "output_scale", "output_zero_point", "input_quantizer.scale"),
    *("kv_scale", "k_scale", "v_scale", "q_scale", "prob_scale", "k_zero_point", "v_zero_point"),
)


def names_of(weight: str, tensors: Container[str]) -> list[str]:
    """The tensors that are named as scales of `weight`."""
    names = [weight + suffix for suffix in _AFTER]
    if weight.endswith("weight"):
        names += [weight.removesuffix("weight") + word for word in _BESIDE]
    return [name for name in names if name in tensors]


def decode(name: str, scale: Tensor) -> Tensor:
    """Float32 values, all finite and none negative."""
    if scale.dtype in E8M0_DTYPES:
        scale = scale.view(torch.uint8).double().sub_(_BIAS).exp2_()
    elif not scale.is_floating_point():
        raise ValueError(f"the scale {name} must be floating-point, got {scale.dtype}")
    scale = scale.float()
    if not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"the scale {name} holds a negative, NaN or infinite value")
    return scale


def as_e8m0(scale: Tensor) -> Tensor | None:
    """Scales as exponent bytes, or None unless all are powers of two."""
    if scale.dtype in E8M0_DTYPES:
        return scale.view(torch.uint8)
    mantissa, exponent = torch.frexp(scale.double())
    byte = exponent + (_BIAS - 1)
    exact = (mantissa == 0.5) & (byte >= 0) & (byte < _NAN)
    return byte.to(torch.uint8) if exact.all() else None


def encode(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 scales in this type, or as they are if it cannot hold them."""
    if dtype in E8M0_DTYPES:
        return scale if (exponents := as_e8m0(scale)) is None else exponents.view(dtype)
    return scale.to(dtype) if scale.to(dtype).float().equal(scale) else scale


class Grid(NamedTuple):
    """The scales over one matrix."""

    kind: str
    shape: tuple[int, int]


def grids(
    shape: tuple[int, ...], count: int, packing: Packing, apart: bool
) -> dict[tuple[int, ...], Grid]:
    """What scales of each shape would cover, on a tensor of `count` matrices.

    `apart` is moefp8's own layout, in which gate and up never share a block.
    """
    flat = len(shape) == 2 and count > 1  # the matrices lie one below the other
    *lead, n, k = (count, shape[0] // count, shape[1]) if flat else shape
    parts = packing.parts if apart else 1
    block = Grid(BLOCK, (parts * blocks(n // parts), blocks(k)))
    rows, columns, whole = Grid(CHANNEL, (n, 1)), Grid(CHANNEL, (1, k)), Grid(TENSOR, (1, 1))
    outputs, inputs = (columns, rows) if packing.transposed else (rows, columns)
    # On a square weight, the scales of its inputs could also be those of its outputs, turned round.
    found = {(*lead, *inputs.shape): inputs} if n != k else {}
    groups = (ceil_div(n, MX_GROUP), k) if packing.transposed else (n, ceil_div(k, MX_GROUP))
    found[*lead, *groups] = Grid(GROUP, groups)
    # Where two agree in shape, as on a weight of one block, they agree in meaning: the last stays.
    found |= {(*lead, *outputs.shape): outputs, (*lead, max(outputs.shape)): outputs}
    found |= {(*lead, *ones): whole for ones in ((), (1,), (1, 1), (1, 1, 1, 1))}
    r, c = block.shape
    found |= {(*lead, r, c): block, (*lead, r, 1, c, 1): block}
    if flat:
        found[count * n, 1] = rows
        if n % SCALE_BLOCK == 0:
            found[count * r, c] = block
    return found
