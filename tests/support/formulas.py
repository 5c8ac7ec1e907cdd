"""The operations in float64, written apart from the PyTorch twins so that they can check them."""

import functools
import math

import torch
from helpers import BF16_BOUND, LAYER_BOUND, row_error

from moefp8 import Activation, reference

GAIN_BOUND = 0.02  # on how much too large or too small the rows are, on average


def activation_values(data, scale):
    column = torch.arange(data.shape[-1], device=data.device) // 128
    return data.float().double() * scale.double()[..., column]


def weight_values(data, scale):
    row = torch.arange(data.shape[-2], device=data.device) // 128
    return activation_values(data, scale[..., row, :])


def product(a, b):
    """[M, K] by [N, K], or expert by expert if both have a leading axis."""
    return activation_values(*a) @ weight_values(*b).mT


def grouped_product(a, b, sizes):
    rows = activation_values(*a)[: sum(sizes)].split(sizes)
    return torch.cat([x @ w.T for x, w in zip(rows, weight_values(*b), strict=True)])


def rounded(x):
    """x after a trip through FP8. test_quant.py checks the rounding itself."""
    return activation_values(*reference.quantize(x.float()))


def mxfp4_values(data, scale):
    codes = torch.stack((data % 16, data // 16), -1).flatten(-2).double()
    sign, exponent, mantissa = 1 - codes // 8 * 2, codes % 8 // 2, codes % 2
    size = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2 ** (exponent - 1))
    powers = torch.tensor(
        [2.0**e for e in range(-127, 129)], dtype=torch.float64, device=data.device
    )
    return sign * size * powers[scale.long()].repeat_interleave(32, -1)


def activation(form, gate, up):
    """What `Activation`'s documentation says."""
    limit = form.limit or math.inf

    def cap(x, size):
        return x if size is None else size * (x / size).tanh()

    function = {
        "silu": lambda x: cap(x, form.gate_cap) / (1 + (-form.alpha * x).exp()),
        "gelu": lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()),
        "gelu_tanh": lambda x: x / 2 * (1 + ((x + 0.044715 * x**3) * (2 / math.pi) ** 0.5).tanh()),
        "relu": lambda x: x.clamp(min=0),
        "relu2": lambda x: x.clamp(min=0) ** 2,
    }[form.function]
    up = up.clamp(-limit, limit)
    if not form.gated:
        return function(up)
    gate = function(gate).clamp(max=limit) if form.limit_after else function(gate.clamp(max=limit))
    return gate * (cap(up, form.up_cap) + form.up_offset)


def experts(layer, x, ids, gates):
    """Every token through every expert in use, times the sum of its gates for that expert."""
    precision, form = layer.as_record().precision, layer.activation or Activation()
    operand = rounded if precision == "fp8" else torch.Tensor.double
    tokens, weights = operand(x), layer.weights()
    if layer.format.name != "mxfp4" and layer.down_proj.dtype != weights[1].data.dtype:
        weights = layer.as_record()[:2]  # converted to FP8, which rounds them
    act = functools.partial(activation, form) if isinstance(form, Activation) else form

    def matrices(which, e, parts):
        own = type(weights[which])(*(t.to(x.device) for t in weights[which].at(e) if t is not None))
        values = {"fp8": weight_values, "mxfp4": mxfp4_values}.get(own.format.name)
        if values is None:  # tests/core holds these to their definitions
            return (own.format.fp8_values if precision == "fp8" else own.format.expand)(
                own
            ).double()
        return torch.cat(list(map(values, own.data.chunk(parts), own.scale.chunk(parts))))

    total, parts = torch.zeros_like(tokens), 1 + getattr(form, "gated", True)
    for e in set(ids.flatten().tolist()) & set(range(layer.num_experts)):
        both = tokens @ matrices(0, e, parts).T
        if layer.gate_up_proj_bias is not None:
            both += layer.gate_up_proj_bias[e]
        halves = both.chunk(parts, -1)
        y = operand(act(halves[0], halves[-1])) @ matrices(1, e, 1).T
        if layer.down_proj_bias is not None:
            y += layer.down_proj_bias[e]
        if layer.norm_weight is not None:
            weight = layer.norm_weight.expand(layer.num_experts, -1)[e].double()
            y = y * (1 + weight) if layer.norm_first else y
            y = y / (y.square().mean(-1, keepdim=True) + layer.norm_eps).sqrt()
            y = y if layer.norm_first else y * weight
        total += y * gates.double().masked_fill(ids != e, 0).sum(-1, keepdim=True)
    return total


def assert_layer_close(got, expected, precision="fp8"):
    """Flipped FP8 roundings move a few rows, in any direction.

    A wrong scale would move the middle row too, and along itself, which shows even in one row.
    """
    assert row_error(got, expected) < (LAYER_BOUND if precision == "fp8" else BF16_BOUND)
    got, expected = (t.double().flatten(0, -2) for t in (torch.atleast_2d(got, expected)))
    sizes = expected.norm(dim=-1)
    misses, along = ((t / sizes[:, None])[sizes > 0] for t in (got - expected, expected))
    if len(misses):
        assert (misses * along).sum(-1).mean().abs() < GAIN_BOUND
    if len(got) >= 16:
        assert ((got - expected).norm(dim=-1) / sizes).nan_to_num().median() < 1e-2


def assert_right(layer, x, ids, gates):
    """Call the layer, check it against `experts`, and return its result."""
    y = layer(x, ids, gates)
    assert (y.dtype, y.shape, y.device) == (x.dtype, x.shape, x.device)
    assert_layer_close(y, experts(layer, x, ids, gates), layer.as_record().precision)
    return y
