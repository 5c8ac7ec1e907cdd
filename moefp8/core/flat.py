"""An `Experts` record as plain arguments and back, for `torch.library`, which takes no records."""

import functools
from typing import Any

import torch

from moefp8.core.activation import Activation
from moefp8.core.experts import Experts, Norm
from moefp8.core.mxfp4 import MXFP4Tensor
from moefp8.core.tensors import FP8Tensor


def weights_of(layer: Experts) -> tuple:
    return *layer.gate_up, *layer.down, layer.batch_invariant


def extras_of(layer: Experts) -> tuple:
    """What a layer may have beyond plain SwiGLU."""
    a: Any = layer.activation
    curve: tuple = None, None
    if a is not None:
        numbers = a.limit, a.alpha, a.up_offset, a.gated, a.limit_after, a.gate_cap, a.up_cap
        curve = a.function, [float(number or 0) for number in numbers]
    return layer.gate_up_bias, layer.down_bias, *(layer.norm or (None, 0.0, False)), *curve


@functools.cache
def _activation(function: str, *numbers: float) -> Activation:
    limit, alpha, up_offset, gated, limit_after, gate_cap, up_cap = numbers
    return Activation(
        function,
        limit=limit or None,
        alpha=alpha,
        up_offset=up_offset,
        gated=bool(gated),
        limit_after=bool(limit_after),
        gate_cap=gate_cap or None,
        up_cap=up_cap or None,
    )


def layer_of(weights: tuple, extras: tuple) -> Experts:
    """The record that `weights_of` and `extras_of` came from."""
    gate_up, gate_up_scale, down, down_scale, batch_invariant = weights
    gate_up_bias, down_bias, norm_weight, norm_eps, norm_first, function, numbers = extras
    kind = MXFP4Tensor if down.dtype == torch.uint8 else FP8Tensor
    return Experts(
        kind(gate_up, gate_up_scale),
        kind(down, down_scale),
        None if function is None else _activation(function, *numbers),
        gate_up_bias,
        down_bias,
        batch_invariant,
        None if norm_weight is None else Norm(norm_weight, norm_eps, norm_first),
    )
