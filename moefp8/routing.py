"""Choosing each token's experts."""

from torch import Tensor

from moefp8 import ops
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.routing import RoutingRule


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return int32 ids and float32 gates [..., top_k] for logits [..., E], best expert first.

    Scores are the "softmax", "sigmoid" or "sqrt_softplus" of the logits, in float32.
    `bias` [E] moves the choice only: gates come from the unbiased scores.
    With `groups`, only the experts of the `top_groups` best groups can be chosen; a group scores
    the sum of its two best ("top2") or its best ("max").
    Ties go to the lower id. Gates are divided by their sum if `normalize`, then times `scale`.
    """
    checks.tensor("logits", logits, checks.FLOATS, ("...", "E"))
    *lead, experts = logits.shape
    rule = RoutingRule(top_k, scoring, groups, top_groups, group_score, normalize, scale)
    rule.check(logits, bias)
    ids, gates = inference_only(ops.route, logits.reshape(-1, experts), bias, rule)
    return ids.view(*lead, top_k), gates.view(*lead, top_k)
