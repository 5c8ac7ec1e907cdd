"""Modules as the records that the fused operations take. Each function gives None for another."""

import contextlib
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from moefp8 import reference
from moefp8.core.activation import Activation
from moefp8.core.projection import Linear, RMSNorm
from moefp8.hf.experts.activations import recognize
from moefp8.hf.experts.shell import Unsupported, draw, fill, shell_of, tensors_of, trial_run
from moefp8.hf.generation.rewrites import projections
from moefp8.hf.generation.rewrites.fusing.flow import Call
from moefp8.layers.block import Shared
from moefp8.layers.moe import is_plain


def linear(module: Any) -> Linear | None:
    own = module.own if isinstance(module, projections.Part) else module
    plain = type(own) is nn.Linear and is_plain(own, nn.Linear)
    return Linear(own.weight, own.bias) if plain else None


def norm(module: Any) -> RMSNorm | None:
    """Tried on tokens from far below any epsilon to far above 1, and for its rounding in BF16."""
    if not is_plain(module, type(module)) or list(tensors_of(module)) != ["weight"]:
        return None
    if module.weight.dim() != 1:
        return None
    with contextlib.suppress(Unsupported), trial_run():
        shell, weight = shell_of(module), draw(len(module.weight))
        x = (draw(1, 12, len(weight)) + 0.5) * torch.logspace(-7, 4, 12, dtype=weight.dtype)[
            :, None
        ]

        def both(candidate: RMSNorm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
            fill(shell, {"weight": weight.to(dtype)})
            candidate = candidate._replace(weight=weight.to(dtype))
            return reference.normed(x.to(dtype), candidate), shell.forward(x.to(dtype, copy=True))

        numbers = [value for value in vars(module).values() if type(value) is float]
        for eps, offset in itertools.product(numbers, (0.0, 1.0)):
            forms = [RMSNorm(module.weight, eps, offset, rounded) for rounded in (False, True)]
            got, own = both(forms[0], torch.float32)
            if ((got - own).norm(dim=-1) <= 1e-5 * own.norm(dim=-1)).all():
                return max(forms, key=lambda form: int(torch.eq(*both(form, torch.bfloat16)).sum()))
    return None


def feed_forward(call: Call) -> Shared | None:
    """`down(activation(gate(x), up(x)))`. Gate and up may be the halves of one linear."""
    products = [child for child in call.children if linear(child.module)]
    if len(products) not in (2, 3) or len(call.arguments) != 1 or not call.is_replaceable():
        return None
    *firsts, down = products
    if down.y is not call.y or any(first.x is not call.x for first in firsts):
        return None
    if not is_plain(call.module, type(call.module)):
        return None
    parts: Any = [linear(first.module) for first in firsts]
    if len(parts) == 1:
        halves = [(None, None) if t is None else t.detach().chunk(2) for t in parts[0][:2]]
        parts = list(map(Linear, *halves))
    names = [product.name.removeprefix(f"{call.name}.") for product in products]
    for order in (1, -1):
        with contextlib.suppress(Unsupported), trial_run():
            found = recognize(_Between(call.module, names, order))  # type: ignore[arg-type]
            if found is None or isinstance(found, Activation):
                gate, up = parts[::order]
                return Shared(gate, up, linear(down.module), found)  # type: ignore[arg-type]
    return None


class _Between:
    """What a module computes between its products. It has no weights, and its input is NaN."""

    gated = True

    def __init__(self, module: nn.Module, names: list[str], order: int) -> None:
        self.shell, self.order = shell_of(module), order
        *self.firsts, down = map(self.shell.get_submodule, names)
        down.forward = lambda x: x

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        results = [gate, up][:: self.order]
        if len(self.firsts) == 1:
            results = [torch.cat(results, -1)]
        for first, result in zip(self.firsts, results, strict=True):
            first.forward = lambda x, result=result: result[None]
        return self.shell.forward(torch.full_like(gate, torch.nan)[None])[0]
