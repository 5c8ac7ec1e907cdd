"""What the modules with FP8 weights have in common."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moefp8 import kernels
from moefp8.reference import FP8

_SAME_WIDTH = {FP8: torch.uint8, torch.float32: torch.int32}


def frozen(tensor: Tensor | None) -> Any:
    """A parameter on the same memory, unless it is an FP8 weight that the kernels cannot read."""
    if tensor is None:
        return None
    return nn.Parameter(_readable(tensor.detach()), requires_grad=False)


def _readable(tensor: Tensor) -> Tensor:
    return kernels.addressable(tensor) if tensor.is_cuda and tensor.dtype == FP8 else tensor


class FP8Module(nn.Module):
    """Follows `.to(device)`, but keeps the tensors named in `exact` out of `.to(dtype)`."""

    exact: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {id(getattr(self, name)) for name in self.exact}

        def keep_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact or tensor.dtype not in _SAME_WIDTH:
                return fn(tensor)
            # Casts leave integers alone.
            bits = tensor.detach().view(_SAME_WIDTH[tensor.dtype])
            moved = fn(bits)
            if moved.dtype != bits.dtype:
                moved = bits.to(moved.device)
            return _readable(moved.view(tensor.dtype))

        return super()._apply(keep_dtype, recurse)
