"""Products of a few tokens with float weights, and what can be done on their way in and out."""

from typing import NamedTuple

from torch import Tensor

from moefp8.core.activation import Activation


class Linear(NamedTuple):
    weight: Tensor  # [N, K], of the tokens' dtype
    bias: Tensor | None = None
    wide: bool = False  # the result stays in float32


class RMSNorm(NamedTuple):
    """`rms(x) * (offset + weight)`, in float32."""

    weight: Tensor  # [K]
    eps: float
    offset: float = 0.0
    rounded: bool = False  # `rms(x)` passes through the tokens' dtype, as in Llama


class Fused(NamedTuple):
    """Each step rounds to the tokens' dtype. The first two come before the products."""

    norm: RMSNorm | None = None
    up: Tensor | None = None  # [T, K]: the input is `activation(x, up)`. It excludes a norm
    activation: Activation | None = None  # None is plain SwiGLU
    gate: Tensor | None = None  # [T, 1]: the first result is multiplied by its sigmoid,
    residual: Tensor | None = None  # and then this, of its shape, is added
