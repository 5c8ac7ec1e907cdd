"""How a token's logits become its experts and gates."""

from typing import NamedTuple

from torch import Tensor

from moefp8.core import checks

SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")


class RoutingRule(NamedTuple):
    """The options of `moefp8.route`, which explains them."""

    top_k: int
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"
    normalize: bool = True
    scale: float = 1.0

    def check(self, logits: Tensor, bias: Tensor | None) -> None:
        experts = logits.shape[-1]
        checks.choice("scoring", self.scoring, SCORINGS)
        checks.choice("group_score", self.group_score, ("top2", "max"))
        checks.integer("groups", self.groups, 1)
        if experts % self.groups:
            raise ValueError(f"groups must divide the {experts} experts, got {self.groups}")
        checks.integer("top_groups", self.top_groups, 1, self.groups)
        checks.integer("top_k", self.top_k, 1, experts // self.groups * self.top_groups)
        checks.flag("normalize", self.normalize)
        checks.number("scale", self.scale)
        if bias is not None:
            checks.tensor("bias", bias, checks.FLOATS, (experts,), logits.device)
