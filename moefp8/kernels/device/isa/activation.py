"""An activation's arithmetic, on all of a thread's values.

Its steps are passes over those values, and each is behind a branch that all threads take alike. So
one kernel serves every `Activation`, and none pays for a step that it lacks.
"""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, cute

from moefp8.kernels.config.arguments import (
    CAPPED_SILU,
    GELU,
    LIMIT_AFTER,
    LIMIT_BEFORE,
    NO_LIMIT,
    SILU,
    Curve,
)
from moefp8.kernels.device.isa import numerics
from moefp8.kernels.device.isa.numerics import fma, larger, plus, reciprocal, smaller, tanh, times

SATURATED = 49.0  # from this x^2 on, GELU's tanh is 1 and its polynomial must stop


def activate(kind: str | None, curve: Any, parts: list[list[Float32]]) -> list[Float32]:
    """From gate and up, or from up alone. Zeros give zero."""
    if kind == "swiglu":
        return list(map(numerics.swiglu, *parts))
    registers = list(map(in_registers, parts))
    _apply(curve, registers[0], registers[-1], kind == "gated")
    return values_of(registers[0])


def in_registers(values: list[Float32]) -> Any:
    """A tensor, which unlike a list can be changed inside a branch."""
    tensor = cute.make_rmem_tensor(len(values), Float32)
    assign(tensor, values)
    return tensor


def assign(tensor: Any, values: list[Float32]) -> None:
    for i, value in enumerate(values):
        tensor[i] = value


def values_of(tensor: Any) -> list[Float32]:
    return [tensor[i] for i in range(cute.size(tensor))]


@cute.jit
def _apply(curve: Curve, x: Any, up: Any, gated: Constexpr[bool]) -> None:
    """The result takes the place of x. Without a gate, x is up."""
    if curve.limited != NO_LIMIT:
        _each(up, _clamp, curve.limit)
    if cutlass.const_expr(gated):  # noqa: SIM102
        if curve.limited == LIMIT_BEFORE:
            _each(x, smaller, curve.limit)
    if curve.function == SILU:
        _each(x, _silu, curve)
    elif curve.function == GELU:
        _each(x, _gelu, curve)
    elif curve.function != CAPPED_SILU:
        _each(x, _relu, curve)
    elif cutlass.const_expr(gated):
        _each(x, _capped_silu, curve, reciprocal(curve.c1))
    if cutlass.const_expr(gated):
        if curve.limited == LIMIT_AFTER:
            _each(x, smaller, curve.limit)
        if curve.up_cap != 0:
            _each(up, _soft_cap, curve.up_cap, reciprocal(curve.up_cap))
        for i in cutlass.range_constexpr(cute.size(x)):
            x[i] = times(x[i], plus(up[i], curve.up_offset))


def _each(tensor: Any, function: Callable[..., Float32], *arguments: Any) -> None:
    for i in range(cute.size(tensor)):
        tensor[i] = function(tensor[i], *arguments)


def _clamp(x: Float32, limit: Float32) -> Float32:
    return larger(smaller(x, limit), -limit)


def _gated(factor: Float32, argument: Float32) -> Float32:
    """factor * sigmoid(2 * argument)"""
    half = times(factor, 0.5)
    return fma(half, tanh(argument), half)


def _silu(x: Float32, curve: Any) -> Float32:
    return _gated(x, times(x, curve.c0))


def _gelu(x: Float32, curve: Any) -> Float32:
    square = smaller(times(x, x), SATURATED)
    return _gated(x, times(x, fma(fma(curve.c2, square, curve.c1), square, curve.c0)))


def _relu(x: Float32, curve: Any) -> Float32:
    positive = larger(x, 0.0)
    return times(positive, fma(curve.c1, positive, curve.c0))


def _soft_cap(x: Float32, cap: Float32, inverse: Float32) -> Float32:
    return times(tanh(times(x, inverse)), cap)


def _capped_silu(x: Float32, curve: Any, inverse: Float32) -> Float32:
    return _gated(_soft_cap(x, curve.c1, inverse), times(x, curve.c0))
