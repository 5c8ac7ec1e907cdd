"""A layer's experts as a value, apart from any module that holds them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moefp8.core.activation import Activation
from moefp8.core.formats import Format, Weight

GateFunction = Callable[[Tensor, Tensor], Tensor]  # of gate and up


class Norm(NamedTuple):
    """An RMS norm of an expert's result y: `rms(y) * weight`, or `rms(y * (1 + weight))`."""

    weight: Tensor  # [E, H], or [H] for all experts
    eps: float
    first: bool  # the second of those


class Experts(NamedTuple):
    gate_up: Weight  # [E, 2I, H], gate rows first; without a gate, [E, I, H]
    down: Weight  # [E, H, I], in the same format
    activation: GateFunction | None = None  # None is plain SwiGLU
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    batch_invariant: bool = False  # for the twins: the kernels always give a row the same bits
    norm: Norm | None = None
    precision: str = "fp8"  # with "bf16", the input of each GEMM is not quantised
    offloaded: int = 0  # E, if the weights are just the slots of an `offload.Cache`

    @property
    def parts(self) -> int:
        """The matrices that `gate_up` has for each expert."""
        return parts_of(self.activation)

    @property
    def format(self) -> Format:
        return self.down.format

    @property
    def sizes(self) -> tuple[int, ...]:
        """E, H and I."""
        held, hidden, inter = self.format.shape(self.down)
        return self.offloaded or held, hidden, inter


def parts_of(activation: GateFunction | None) -> int:
    """Any callable may say that it has no gate. It is then given up for both arguments."""
    return 2 if getattr(activation, "gated", True) else 1


def is_fusable(activation: GateFunction | None) -> bool:
    """A subclass may compute anything."""
    return activation is None or type(activation) is Activation
