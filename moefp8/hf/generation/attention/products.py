"""Attention of one token by plain products, over the whole of a fixed cache."""

import torch
from torch import Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """A group's heads are the rows of one product.

    It rounds as the model would have: as fused attention does, or with sinks or a soft cap as
    transformers' eager attention does. FP8 and routing magnify any other last bit.
    """
    hidden = ~visible[:, None, None]
    if sinks is None and softcap is None:
        scores = (_wide_product(query, key.mT) * scale).masked_fill(hidden, -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        out = _wide_product(weights.to(value.dtype), value) / weights.sum(-1, keepdim=True)
        return out.to(value.dtype)
    scores = query @ key.mT * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is None:
        return scores.softmax(-1).to(value.dtype) @ value
    sinks = sinks.view(*query.shape[1:3], 1)
    top = torch.maximum(scores.amax(-1, keepdim=True), sinks)
    weights, sunk = ((logits - top).float().exp() for logits in (scores, sinks))
    return (weights / (weights.sum(-1, keepdim=True) + sunk)).to(value.dtype) @ value


@torch.library.custom_op("moefp8::wide_product", mutates_args=())
def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in float32, with no wide copy of the cache on a GPU."""
    if a.is_cuda and a.dtype == b.dtype != torch.float32:
        out = torch.bmm(a.flatten(0, 1), b.flatten(0, 1), out_dtype=torch.float32)
        return out.unflatten(0, a.shape[:2])
    return a.float() @ b.float()


_wide_product.register_fake(
    lambda a, b: a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)
)
