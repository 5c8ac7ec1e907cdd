"""The operations in float64, written apart from the PyTorch twins so that they can check them."""

import torch
from helpers import LAYER_BOUND, row_error

from moefp8 import reference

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


def experts(layer, x, ids, gates):
    """Every token through every expert in use, times the sum of its gates for that expert."""
    tokens = rounded(x)
    total = torch.zeros_like(tokens)
    for e in set(ids.flatten().tolist()) & set(range(layer.num_experts)):
        halves = layer.gate_up_proj[e].chunk(2), layer.gate_up_proj_scale_inv[e].chunk(2)
        both = tokens @ torch.cat([weight_values(*half) for half in zip(*halves, strict=True)]).T
        if layer.gate_up_proj_bias is not None:
            both += layer.gate_up_proj_bias[e]
        gate, up = both.chunk(2, -1)
        h = layer.activation(gate, up) if layer.activation else gate * gate.sigmoid() * up
        y = rounded(h) @ weight_values(layer.down_proj[e], layer.down_proj_scale_inv[e]).T
        if layer.down_proj_bias is not None:
            y += layer.down_proj_bias[e]
        total += y * gates.double().masked_fill(ids != e, 0).sum(-1, keepdim=True)
    return total


def assert_layer_close(got, expected):
    """Flipped FP8 roundings move a few rows, in any direction.

    A wrong scale would move the middle row too, and along itself, which shows even in one row.
    """
    assert row_error(got, expected) < LAYER_BOUND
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
    assert_layer_close(y, experts(layer, x, ids, gates))
    return y
