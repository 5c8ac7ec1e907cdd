"""What a layer has beyond plain SwiGLU, as the kernels' run-time arguments."""

import functools
import math
from typing import Any, NamedTuple

from torch import Tensor

from moefp8.core.activation import Activation
from moefp8.core.experts import Experts
from moefp8.kernels.config import arguments
from moefp8.kernels.config.arguments import Curve, Vectors
from moefp8.kernels.runtime import launch, memory

_ROOT = math.sqrt(2 / math.pi)
_FUNCTIONS = {
    # A minimax fit of the tanh's argument, within 2.6e-5 of x * Phi(x) for every x.
    "gelu": Curve(arguments.GELU, 0.79750788, 0.037005647, -0.00035151687),
    "gelu_tanh": Curve(arguments.GELU, _ROOT, 0.044715 * _ROOT),
    "relu": Curve(arguments.RELU, 1.0, 0.0),
    "relu2": Curve(arguments.RELU, 0.0, 1.0),
}


class Extras(NamedTuple):
    curve: Curve = Curve(arguments.SILU, 0.5)  # plain SwiGLU, for a kernel that takes any curve
    gate_up_bias: Vectors = Vectors()
    down_bias: Vectors = Vectors()
    norm: Vectors = Vectors()
    norm_first: bool = False
    norm_eps: float = 0.0


NO_EXTRAS = Extras()


def extras_of(layer: Experts) -> tuple[Extras, list]:
    """And the tensors that it points to, which must be kept until the launch."""
    norm = layer.norm
    small = layer.gate_up_bias, layer.down_bias, None if norm is None else norm.weight
    kept = [None if t is None else memory.addressable(t) for t in small]
    activation: Any = layer.activation
    gate_up_bias, down_bias, weight = map(_vectors, kept)
    extras = Extras(curve_of(activation), gate_up_bias, down_bias, weight)
    return extras if norm is None else extras._replace(
        norm_first=norm.first, norm_eps=norm.eps
    ), kept


def _vectors(t: Tensor | None) -> Vectors:
    if t is None:
        return NO_EXTRAS.norm
    stride = t.stride(0) * t.element_size() if t.dim() > 1 else 0
    return Vectors(t.data_ptr(), stride, launch.FLOAT_CODES[t.dtype])


@functools.lru_cache(maxsize=256)
def curve_of(activation: Activation | None) -> Curve:
    a = activation or Activation()
    silu = arguments.CAPPED_SILU if a.gate_cap else arguments.SILU
    curve = _FUNCTIONS.get(a.function) or Curve(silu, a.alpha / 2, float(a.gate_cap or 0))
    where = arguments.LIMIT_AFTER if a.limit_after else arguments.LIMIT_BEFORE
    return curve._replace(
        limited=where if a.limit else arguments.NO_LIMIT,
        limit=float(a.limit or 0),
        up_cap=float(a.up_cap or 0),
        up_offset=float(a.up_offset),
    )
