"""A whole mixture-of-experts block as a value, and its run.

For a few tokens it takes three launches, or four with a shared expert:

    norm + logits + shared gate/up -> shared down + residual -> choice + gate/up -> down + sum
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moefp8 import ops, reference
from moefp8.core.activation import Activation
from moefp8.core.experts import Experts
from moefp8.core.projection import Fused, Linear, RMSNorm
from moefp8.core.routing import RoutingRule


class Shared(NamedTuple):
    """`down(activation(gate(x), up(x)))`, times `sigmoid(share(x))` if there is that."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation | None = None  # with a gate. None is plain SwiGLU
    share: Linear | None = None  # of one row


class Block(NamedTuple):
    """`x + experts(n) + shared(n)`, for `n = norm(x)`."""

    router: Linear | Callable[[Tensor], Tensor]  # for the logits
    bias: Tensor | None  # that moves the choice
    rule: RoutingRule
    experts: Experts  # with a fusable activation
    shared: Shared | Callable[[Tensor], Tensor] | None = None
    norm: RMSNorm | None = None
    residual: bool = False


def run(block: Block, x: Tensor) -> Tensor:
    """For checked x [T, H]."""
    router, shared, norm = block.router, block.shared, block.norm
    linears = []
    if isinstance(shared, Shared):
        linears += [shared.gate, shared.up] + ([] if shared.share is None else [shared.share])
    if isinstance(router, Linear):
        linears.append(router)
    results = ops.project(x, linears, Fused(norm)) if linears else []
    tokens = x if norm is None else results[-1] if linears else reference.normed(x, norm)
    logits = results[len(linears) - 1] if isinstance(router, Linear) else router(tokens)
    added = x if block.residual else None
    if isinstance(shared, Shared):
        share = None if shared.share is None else results[2]
        after = Fused(None, results[1], shared.activation, share, added)
        added = ops.project(results[0], [shared.down], after)[0]
    elif shared is not None:
        added = shared(tokens) if added is None else added + shared(tokens)
    return ops.routed_experts(tokens, logits, block.bias, block.rule, block.experts, added)
