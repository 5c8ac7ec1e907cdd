"""Attention of one new token over a cache at fixed addresses, registered with transformers.

The model's mask becomes a `Span`, which says on the device how much of each row's cache is in use.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface

from moefp8.hf.generation.obstacles import Obstacle

NAME = "moefp8_decoding"
_FLASH_WIDTH = 256  # the widest head that torch's FlashAttention takes
_spans: contextvars.ContextVar[dict[int | None, "Span"]] = contextvars.ContextVar("spans")


class Span:
    """Where this step's token goes in the caches of one length, and how much of them it sees.

    A row's tokens lie at the start of its cache with no padding, so those in use are a prefix.
    A window wraps round. A chunk wraps too, and then sees only what it has written since.
    """

    def __init__(self, batch: int, size: int, chunked: bool, device: torch.device) -> None:
        self.size, self.chunked = size, chunked
        self.places = torch.arange(size, device=device)
        self.slots = torch.zeros(batch, dtype=torch.long, device=device)
        self.visible = torch.zeros(batch, size, dtype=torch.bool, device=device)
        self.queries: dict[int, Tensor] = {}
        self.starts: dict[int, Tensor] = {}
        self.lengths: dict[int, Tensor] = {}

    def serve(self, heads: int) -> None:
        """FlashAttention takes each key head of each row as a sequence of its own."""
        batch, device = len(self.slots), self.slots.device
        self.queries[heads] = torch.arange(batch * heads + 1, dtype=torch.int32, device=device)
        self.starts[heads] = self.queries[heads] * self.size
        self.lengths[heads] = self.queries[heads].new_zeros(batch, heads)

    def varying(self) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
        yield self.visible, (0, 1)
        for tensor in tree_leaves([self.slots, self.queries, self.starts, self.lengths]):
            yield tensor, (0,)

    def move_to(self, counts: Tensor) -> None:
        """Each row has `counts` tokens before this step's."""
        torch.remainder(counts, self.size, out=self.slots)
        last = (self.slots if self.chunked else counts.clamp(max=self.size - 1))[:, None]
        torch.le(self.places, last, out=self.visible)
        for lengths in self.lengths.values():
            lengths.copy_(last + 1)


@contextlib.contextmanager
def masks_from(spans: dict[int | None, Span]) -> Iterator[None]:
    """Within this, a model that asks for the mask of a window, or of none, gets its span."""
    token = _spans.set(spans)
    try:
        yield
    finally:
        _spans.reset(token)


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **unused: Any) -> Any:
    if use_vmap:
        raise Obstacle("the model adds rules of its own to the attention mask")
    return _spans.get().get(local_size)  # some models make masks that none of their layers uses


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Span | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query is [B, heads, 1, D], and key and value are [B, key heads, size, D]."""
    span = attention_mask
    if not isinstance(span, Span) or span.visible.shape[1] != key.shape[2]:
        raise Obstacle("a layer's attention mask does not match its cache")
    for name, other in others.items():
        if isinstance(other, Tensor) and name != "position_ids" and "token_type" not in name:
            raise Obstacle(f"its attention takes {name}")
    batch, heads, _, width = key.shape
    scale = width**-0.5 if scaling is None else scaling
    grouped = query.reshape(batch, heads, -1, width)
    if (
        s_aux is None
        and softcap is None
        and heads in span.starts
        and _fits_flash(query, key, value)
    ):
        sequences = span.queries[heads], span.starts[heads], span.lengths[heads]
        out = _flash(grouped.contiguous(), key, value, *sequences, scale)
    else:
        out = _masked(grouped, key, value, span.visible, scale, softcap, s_aux)
    return out.reshape(batch, 1, -1, value.shape[-1]), None


def _fits_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    width = key.shape[-1]
    return (
        key.is_cuda
        and query.dtype == key.dtype == value.dtype != torch.float32
        and width == value.shape[-1] <= _FLASH_WIDTH
        and width % 8 == 0
    )


@torch.library.custom_op("moefp8::decoding_attention", mutates_args=())
def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
) -> Tensor:
    """torch's FlashAttention, which reads only `lengths` keys and shares them out over the GPU."""
    group, width = query.shape[2:]
    rows = query.reshape(-1, group, width)
    if group == 1:  # it shares out the keys only for grouped heads
        rows = rows.repeat(1, 2, 1)
    keys, values = key.reshape(-1, 1, width), value.reshape(-1, 1, width)
    out = torch.ops.aten._flash_attention_forward(
        *(rows, keys, values, queries, starts),
        max_q=1,
        max_k=key.shape[2],
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        seqused_k=lengths.view(-1),
    )[0]
    return out[:, :group].contiguous().view(query.shape)


_flash.register_fake(lambda query, *rest: query.new_empty(query.shape))


def _masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Any attention, over the whole cache. A group's heads are the rows of one product.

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

AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
