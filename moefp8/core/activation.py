"""What an expert computes between its two GEMMs."""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core import checks

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


@dataclasses.dataclass(frozen=True)
class Activation:
    """`function(gate) * (up + up_offset)`, or without a gate `function(up)`. The kernels fuse it.

    "silu" is `gate * sigmoid(alpha * gate)`, and "relu2" the square of "relu". `limit` clamps gate
    from above, and up on both sides. With `limit_after`, it clamps `function(gate)` and not gate.
    A soft cap c turns v into `c * tanh(v / c)`: `up_cap` for up, and `gate_cap` for the factor of
    "silu" that is outside the sigmoid.
    """

    function: str = "silu"
    _: dataclasses.KW_ONLY
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    gated: bool = True
    limit_after: bool = False
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        checks.choice("function", self.function, FUNCTIONS)
        checks.flag("gated", self.gated)
        checks.flag("limit_after", self.limit_after)
        for name in ("alpha", "up_offset"):
            checks.number(name, value := getattr(self, name))
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite, got {value}")
        for name in ("limit", "gate_cap", "up_cap"):
            if (value := getattr(self, name)) is not None:
                checks.number(name, value)
                if not 0 < value < math.inf:
                    raise ValueError(f"{name} must be finite and above 0, or None, got {value}")
        for names, applies, needed in (
            (("alpha", "gate_cap"), self.function == "silu", "function='silu'"),
            (("up_offset", "limit_after", "gate_cap", "up_cap"), self.gated, "a gate"),
            (("limit_after",), self.limit is not None, "a limit"),
        ):
            for name in names:
                if not applies and getattr(self, name) != getattr(Activation, name):
                    raise ValueError(f"{name} would have no effect: it needs {needed}")

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        """Without a gate, `gate` is not read."""
        limit = self.limit
        if limit is not None:
            up = up.clamp(-limit, limit)
        if not self.gated:
            return self._function(up)
        if limit is None:
            gate = self._function(gate)
        elif self.limit_after:
            gate = self._function(gate).clamp_max(limit)
        else:
            gate = self._function(gate.clamp_max(limit))
        up = _soft_capped(up, self.up_cap)
        return gate * (up + self.up_offset if self.up_offset else up)

    def _function(self, x: Tensor) -> Tensor:
        if self.function == "silu":
            if self.alpha == 1 and self.gate_cap is None:
                return F.silu(x)
            return _soft_capped(x, self.gate_cap) * torch.sigmoid(self.alpha * x)
        if self.function in ("gelu", "gelu_tanh"):
            return F.gelu(x, approximate="none" if self.function == "gelu" else "tanh")
        return x.relu() if self.function == "relu" else x.relu().square()

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self)[1:]]
        changed = [name for name in names if getattr(self, name) != getattr(Activation, name)]
        options = "".join(f", {name}={getattr(self, name)}" for name in changed)
        return f"Activation({self.function!r}{options})"


def _soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)
