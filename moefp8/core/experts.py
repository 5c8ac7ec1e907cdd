"""A layer's experts as a value, apart from any module that holds them, and its checks."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moefp8.core import checks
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


def check_weights(
    gate_up: Weight, down: Weight, activation: GateFunction | None, held: Format | None = None
) -> tuple[int, int, int]:
    """Return (E, H, I)."""
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, tuple) or not hasattr(type(weight), "format"):
            raise TypeError(
                f"{name} must be a weight record, such as an FP8Tensor, got {type(weight).__name__}"
            )
    held, parts = held or down.format, parts_of(activation)
    experts, hidden, inter = held.checked("down", down, ("E", "H", "I"))
    check_sizes(held, experts, hidden, inter)
    if type(gate_up) is not type(down):
        raise TypeError(f"gate_up must be in {held.title} like down, got {gate_up.format.title}")
    held.checked("gate_up", gate_up, (experts, parts * inter, hidden), down.data.device, parts)
    return experts, hidden, inter


def check_sizes(held: Format, *sizes: int) -> None:
    if 0 in sizes or sizes[1] % held.multiple or sizes[2] % held.multiple:
        multiples = f" and with H and I multiples of {held.multiple}" * (held.multiple > 1)
        verb = "stand for" if multiples else "have shape"
        raise ValueError(f"down must {verb} [E, H, I], all above 0{multiples}, got {list(sizes)}")


def check_vectors(
    experts: int,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    norm_weight: Tensor | None,
) -> None:
    """The kernels read these by address alone."""
    inner, outer = (experts, gate_up.shape[1]), (experts, down.shape[1])
    if gate_up_bias is not None:
        checks.tensor("gate_up_bias", gate_up_bias, checks.FLOATS, inner, down.device)
    if down_bias is not None:
        checks.tensor("down_bias", down_bias, checks.FLOATS, outer, down.device)
    if norm_weight is not None:
        shape = outer[1:] if getattr(norm_weight, "ndim", None) == 1 else outer
        checks.tensor("norm_weight", norm_weight, checks.FLOATS, shape, down.device)
