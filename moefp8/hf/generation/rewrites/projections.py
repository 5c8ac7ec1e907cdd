"""One product for queries, keys and values. Alone, the last two are too small to fill a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moefp8.hf.generation import replica

NAMES = ("q_proj", "k_proj", "v_proj")
_WHOLE = "_moefp8_whole"  # on a part's storage, and so for as long as the part lies there


def rewrite(module: nn.Module) -> nn.Module | None:
    """The three weights move into one allocation. They stay the model's own parameters."""
    tensors: list[Any] = [_side_by_side(parts) for parts in _parameters(module)]
    if not tensors or any(tensor is None for tensor in tensors):
        return None
    product = _Product([getattr(module, name).out_features for name in NAMES], *tensors)
    parts = {name: Part(product, i, getattr(module, name)) for i, name in enumerate(NAMES)}
    return replica.shallow_copy(module, **parts)


class _Product(nn.Module):
    def __init__(self, sizes: list[int], weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.sizes = sizes
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.latest: list[Any] = []  # the input and its three results, until the last is taken


class Part(nn.Module):
    def __init__(self, product: _Product, index: int, linear: nn.Linear) -> None:
        super().__init__()
        self.product, self.index, self.own, self.weight = product, index, linear, linear.weight

    def forward(self, x: Tensor) -> Tensor:
        product: Any = self.product
        latest = product.latest
        if not latest or latest[0] is not x:
            latest[:] = x, F.linear(x, product.weight, product.bias).split(product.sizes, -1)
        result = latest[1][self.index].contiguous()
        if self.index == len(NAMES) - 1:
            latest.clear()
        return result


def _parameters(module: nn.Module) -> list[list[Tensor]]:
    """The three weights, and the three biases if there are any. Nothing, if they do not match."""
    linears: list[Any] = [module._modules.get(name) for name in NAMES]
    if any(type(linear) is not nn.Linear for linear in linears):
        return []
    groups = [[linear.weight for linear in linears]]
    if any(linear.bias is not None for linear in linears):
        groups.append([linear.bias for linear in linears])
    for parts in groups:
        if any(type(p) is not nn.Parameter or p.is_inference() for p in parts):
            return []
        if len({(p.dtype, p.shape[1:]) for p in parts}) > 1 or len(set(parts)) < len(parts):
            return []
    return groups


def _side_by_side(parts: list[Tensor]) -> Tensor | None:
    """The parts as one tensor. None moves twice, since another layer may share it."""
    wholes = [getattr(part.untyped_storage(), _WHOLE, None) for part in parts]
    if all(whole is None for whole in wholes):
        return _moved(parts)
    whole, rows = wholes[0], [len(part) for part in parts]
    if whole is None or len(whole) != sum(rows) or _places(whole.split(rows)) != _places(parts):
        return None
    return whole


def _places(parts: Sequence[Tensor]) -> list[Any]:
    return [(p.data_ptr(), p.dtype, p.shape, p.stride()) for p in parts]


def _moved(parts: list[Tensor]) -> Tensor:
    """The parts as one tensor, whose memory they now use."""
    whole, start = torch.cat([p.data for p in parts]).contiguous(), 0
    for part, piece in zip(parts, whole.split([len(p) for p in parts]), strict=True):
        # Not a view: accelerate takes weights of one storage for tied, and saves only the first.
        storage: Any = whole.untyped_storage()[start : start + part.nbytes]
        setattr(storage, _WHOLE, whole)
        part.data = whole.new_empty(0).set_(storage, 0, piece.shape, piece.stride())
        start += part.nbytes
    return whole
