"""Blocks that do not call their experts as FP8Experts expects."""

import enum
from typing import Any

import torch
from torch import Tensor, nn

from moefp8.hf.experts.shell import forward_slot


class Call(enum.Enum):
    """What a block passes to its experts."""

    ROUTED = enum.auto()  # tokens [..., H], with ids and gates [..., top_k]
    FLAT_ROUTING = enum.auto()  # DBRX: tokens [B, S, H], with ids and gates [B * S, top_k]
    DENSE = enum.auto()  # Llama 4: each token for each expert, times a score that is mostly 0


def adapt(call: Call, block: nn.Module, experts: nn.Module) -> None:
    if call is Call.DENSE:
        vars(block)[forward_slot(block)] = ScaledInputs(block).forward
    elif call is Call.FLAT_ROUTING and _unflatten not in experts._forward_pre_hooks.values():
        experts.register_forward_pre_hook(_unflatten)


def _unflatten(experts: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    x, ids, gates = args
    shape = (*x.shape[:-1], ids.shape[-1])
    return x, ids.reshape(shape), gates.reshape(shape)


class ScaledInputs:
    """Its bound method is the forward of a Llama 4 block, and runs only the chosen experts.

    A score scales the expert's input, so each choice of a token is a row of its own.
    """

    PARTS = frozenset(("router", "experts", "shared_expert"))

    def __init__(self, block: nn.Module) -> None:
        # Not the block itself: that circle would keep a deleted model's experts in memory.
        self.parts: dict[str, Any] = block._modules

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        router, x = self.parts["router"], hidden_states.flatten(0, -2)
        scores, logits = router(x)
        # A replaced router passes on its choice, where the model's own spreads it over the experts.
        gates, ids = scores if isinstance(scores, tuple) else scores.topk(router.top_k)
        rows = x[:, None] * gates[..., None].to(x.dtype)
        ids = ids[..., None]
        routed = self.parts["experts"](rows, ids, torch.ones_like(ids, dtype=torch.float32))
        routed = routed[:, 0] if routed.shape[1] == 1 else routed.sum(1)
        return self.parts["shared_expert"](x) + routed, logits
