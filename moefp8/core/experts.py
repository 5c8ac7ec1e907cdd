"""A layer's experts as a value, apart from any module that holds them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moefp8.core.tensors import FP8Tensor

GateFunction = Callable[[Tensor, Tensor], Tensor]  # of gate and up


class Experts(NamedTuple):
    gate_up: FP8Tensor  # [E, 2I, H], gate rows first
    down: FP8Tensor  # [E, H, I]
    activation: GateFunction | None = None  # None is plain SwiGLU
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    batch_invariant: bool = False  # for the twins: the kernels always give a row the same bits
