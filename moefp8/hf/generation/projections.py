"""One product for queries, keys and values. Alone, the last two are too small to fill a GPU."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAMES = ("q_proj", "k_proj", "v_proj")


def lay_side_by_side(model: nn.Module) -> None:
    """Move each layer's three weights into one allocation. They stay the model's own parameters."""
    for module in model.modules():
        for parts in _parameters(module):
            if _joined(parts) is None:
                pieces = torch.cat([p.data for p in parts]).split([len(p) for p in parts])
                for part, piece in zip(parts, pieces, strict=True):
                    part.data = piece


def joined_projections(module: nn.Module) -> dict[str, nn.Module]:
    """Stand-ins for the module's projections that share a product, if they lie side by side."""
    tensors: list[Any] = [_joined(parts) for parts in _parameters(module)]
    if not tensors or any(tensor is None for tensor in tensors):
        return {}
    product = _Product([getattr(module, name).out_features for name in NAMES], *tensors)
    return {name: _Part(product, i, getattr(module, name)) for i, name in enumerate(NAMES)}


class _Product(nn.Module):
    def __init__(self, sizes: list[int], weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.sizes = sizes
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.latest: list[Any] = []  # the input and its three results, until the last is taken


class _Part(nn.Module):
    def __init__(self, product: _Product, index: int, linear: nn.Linear) -> None:
        super().__init__()
        self.product, self.index, self.weight = product, index, linear.weight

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


def _joined(parts: list[Tensor]) -> Tensor | None:
    """The parts as one tensor, if they already are one."""
    first = parts[0].data
    if len({p.untyped_storage().data_ptr() for p in parts}) > 1:
        return None
    if any(a.data_ptr() + a.nbytes != b.data_ptr() for a, b in itertools.pairwise(parts)):
        return None
    if not all(p.is_contiguous() for p in parts):
        return None
    return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride()).detach()
