"""Finding the `Activation` that gives the same values as a model's own code."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moefp8.core.activation import FUNCTIONS, Activation
from moefp8.hf.experts.shell import Unsupported, shell_of

_FAR = 1e18  # beyond any clamp, and its square still fits a float32
_STEP = 2.0**-10  # inside any clamp, and where a soft cap is still a straight line


class Gate:
    """A model's own activation, called on a copy of its experts module that has no weights."""

    gated, function = True, "act_fn"  # older pickles hold neither

    def __init__(self, module: nn.Module, function: str = "act_fn") -> None:
        """`function` is what the module applies to the gate, unless it has `_apply_gate`."""
        self.shell, self.function = shell_of(module), function
        self.gated = getattr(module, "has_gate", True)
        self.interleaved = not getattr(module, "is_concatenated", True)
        if not hasattr(module, "_apply_gate") and self._function() is None:
            raise Unsupported(f"it names its activation neither {function} nor _apply_gate")

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if not self.gated:
            return self._function()(up)
        if not hasattr(self.shell, "_apply_gate"):
            return self._function()(gate) * up
        if self.interleaved:
            return self.shell._apply_gate(torch.stack((gate, up), -1).flatten(-2))
        return self.shell._apply_gate(torch.cat((gate, up), -1))

    def _function(self) -> Any:
        found = self.shell
        for name in self.function.split("."):
            found = getattr(found, name, None)
        return found


def recognize(own: Gate) -> Activation | Gate | None:
    """What FP8Experts takes as `activation`: None for plain SwiGLU, and `own` if nothing fits."""
    wide = torch.logspace(-4, 18, 45, dtype=torch.float32)  # the default type may be FP16
    sizes = torch.cat([wide, torch.arange(1, 25).float() / 2])
    gate, up = torch.cartesian_prod(*[torch.cat((sizes, -sizes))] * 2).T.reshape(2, -1, 2)
    expected = own(gate.clone(), up.clone())
    # GELU's tail is a difference of two numbers near 1, which each way of writing it rounds apart.
    near = [t.abs().clamp_max(8) for t in (gate, up)]
    noise = 1e-6 * own(near[0], up.abs() if own.gated else near[1]).abs()
    for candidate in _candidates(own):
        got = candidate(gate, up)
        close = (got - expected).abs() <= 2e-5 * expected.abs() + noise
        if ((got == expected) | (close & expected.isfinite())).all():
            return None if candidate == Activation() else candidate
    return own


def _candidates(own: Gate) -> Iterator[Activation]:
    """Activations with the constants that a few of its values imply, the simplest first."""

    def value(gate: float, up: float) -> Tensor:
        gates, ups = (torch.full((1, 2), v, dtype=torch.float64) for v in (gate, up))
        return own(gates, ups)[0, 0].double()

    shapes: list[dict[str, Any]] = [{}]
    if own.gated:
        # At a fixed gate, the result is a factor times (bounded up + offset).
        factor = (value(1, _STEP) - value(1, -_STEP)) / (2 * _STEP)
        offset = _short(value(1, 0) / factor)
        up_bound = _short((value(1, _FAR) - value(1, 0)) / factor)
        gate_bound = _short(value(_FAR, _STEP) / (_STEP + offset))
        alpha = _short(8 * (-value(1 / 8, _STEP) / value(-1 / 8, _STEP)).log())
        bounds = {"gate_cap": gate_bound, "up_cap": up_bound}
        caps = {name: bound for name, bound in bounds.items() if bound < _FAR / 2}
        limits: list[dict[str, Any]] = [{}, caps] if caps else [{}]
        if "up_cap" in caps:
            limits += [{"limit": up_bound}, {"limit": up_bound, "limit_after": True}]
        shapes = [limit | {"up_offset": offset} for limit in limits]
    else:
        alpha = _short(8 * (-value(0, 1 / 8) / value(0, -1 / 8)).log())
    for function, steepness in [*((name, 1.0) for name in FUNCTIONS), ("silu", alpha)]:
        for shape in shapes:
            try:
                yield Activation(function, alpha=steepness, gated=own.gated, **shape)
            except ValueError:  # the values imply constants that no Activation has
                continue


def _short(measured: Tensor) -> float:
    """The shortest decimal within a float32's error of it: 1.702, and not 1.7020001."""
    number = measured.item()
    rounded = (float(f"{number:.{digits}g}") for digits in range(1, 8))
    return next((r for r in rounded if math.isclose(r, number, rel_tol=4e-6)), number)
