"""Records as plain arguments and back, for `torch.library`, which takes no others."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moefp8.core.activation import Activation
from moefp8.core.experts import Experts, Norm
from moefp8.core.formats import FORMATS
from moefp8.core.projection import Fused, Linear, RMSNorm


def flattened(layer: Experts) -> tuple[list[Tensor | None], str, list[float]]:
    """Its tensors, its words with spaces between them, and its numbers."""
    norm, own = layer.norm or (None, 0.0, False), layer.format
    tensors = [layer.gate_up_bias, layer.down_bias, norm[0]]
    tensors += [*own.tensors(layer.gate_up), *own.tensors(layer.down)]
    numbers = [layer.offloaded, layer.batch_invariant, *norm[1:]]
    return tensors, *_with_activation(own.name + " " + layer.precision, numbers, layer.activation)


def _with_activation(words: str, numbers: list[Any], a: Any) -> tuple[str, list[float]]:
    if a is not None:
        words += " " + a.function
        numbers += [a.limit, a.alpha, a.up_offset, a.gated, a.limit_after, a.gate_cap, a.up_cap]
    return words, [float(number or 0) for number in numbers]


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


def layer_of(tensors: Sequence[Any], words: str, numbers: Sequence[float]) -> Experts:
    """The record that `flattened` was given."""
    gate_up_bias, down_bias, norm_weight, *weights = tensors
    name, precision, *function = words.split()
    offloaded, batch_invariant, norm_eps, norm_first, *curve = numbers
    record, half = FORMATS[name].record, len(weights) // 2
    return Experts(
        record(*weights[:half]),
        record(*weights[half:]),
        _activation(*function, *curve) if function else None,
        gate_up_bias,
        down_bias,
        bool(batch_invariant),
        None if norm_weight is None else Norm(norm_weight, norm_eps, bool(norm_first)),
        precision,
        int(offloaded),
    )


def flattened_projection(
    linears: Sequence[Linear], fused: Fused
) -> tuple[list[Tensor | None], str, list[float]]:
    weight, eps, offset, rounded = fused.norm or (None, 0.0, 0.0, False)
    tensors = [weight, fused.up, fused.gate, fused.residual]
    tensors += [t for linear in linears for t in (linear.weight, linear.bias)]
    widths = "".join(["w" if linear.wide else "n" for linear in linears])
    return tensors, *_with_activation(widths, [eps, offset, rounded], fused.activation)


def projection_of(
    tensors: Sequence[Any], words: str, numbers: Sequence[float]
) -> tuple[list[Linear], Fused]:
    (weight, up, gate, residual, *rest), (widths, *function) = tensors, words.split()
    linears = list(map(Linear, rest[::2], rest[1::2], [width == "w" for width in widths]))
    norm = None if weight is None else RMSNorm(weight, numbers[0], numbers[1], bool(numbers[2]))
    activation = _activation(*function, *numbers[3:]) if function else None
    return linears, Fused(norm, up, activation, gate, residual)
