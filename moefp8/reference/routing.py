"""Routing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.routing import RoutingRule

_SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}


def _best(values: Tensor, count: int) -> Tensor:
    """Indices of the largest values along the last axis. Ties go to the lower index."""
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def route(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    logits = logits.float().contiguous()  # a CPU's strided loops round differently
    scores = _SCORES[rule.scoring](logits)
    # NaN ranks with the lowest finite number, and so above the experts of dropped groups.
    lowest = torch.finfo(torch.float32).min
    choice = (scores if bias is None else scores + bias.float()).nan_to_num(nan=lowest)
    if rule.top_groups < rule.groups:
        grouped = choice.unflatten(-1, (rule.groups, choice.shape[-1] // rule.groups))
        summed = min(2 if rule.group_score == "top2" else 1, grouped.shape[-1])
        kept = _best(grouped.topk(summed).values.sum(-1), rule.top_groups)
        dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(-1, kept, False)
        choice = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
    ids = _best(choice, rule.top_k)
    gates = scores.gather(-1, ids)
    if rule.normalize:
        gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
    return ids.int().contiguous(), (gates * rule.scale).contiguous()
