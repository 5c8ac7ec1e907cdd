"""Attention of one new token over a cache at fixed addresses. The model's mask becomes a `Span`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from moefp8.hf.generation.attention import products, shares
from moefp8.hf.generation.attention.span import Span
from moefp8.hf.generation.obstacles import Obstacle

NAME = "moefp8_decoding"
_spans: contextvars.ContextVar[dict[int | None, Span]] = contextvars.ContextVar("spans")


@contextlib.contextmanager
def masks_from(spans: dict[int | None, Span]) -> Iterator[None]:
    """Within this, a model that asks for the mask of a window, or of none, gets its span."""
    token = _spans.set(spans)
    try:
        yield
    finally:
        _spans.reset(token)


def refuse_tensors(arguments: dict[str, Any]) -> None:
    """Among the arguments that an attention function of ours does not read."""
    for name, other in arguments.items():
        if isinstance(other, Tensor) and name != "position_ids" and "token_type" not in name:
            raise Obstacle(f"its attention takes {name}")


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **unused: Any) -> Any:
    if use_vmap:
        raise Obstacle("the model adds rules of its own to the attention mask")
    return _spans.get().get(local_size)  # some models make masks that none of their layers uses


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    moefp8_span: Span | None = None,
    moefp8_latents: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query is [B, heads, 1, D], and key and value are [B, key heads, size, D].

    `indices` are an indexer's choice of keys, the best first. A model that makes its mask from them
    passes the span beside it. The latents come from a module that has absorbed their expansion.
    """
    span = attention_mask if moefp8_span is None or indices is None else moefp8_span
    if not isinstance(span, Span) or span.visible.shape[1] != key.shape[2]:
        raise Obstacle("a layer's attention mask does not match its cache")
    refuse_tensors(others)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    stored = [key, value] if moefp8_latents is None else [moefp8_latents]
    if indices is not None:
        span, stored = _chosen(span, stored, indices)
    if moefp8_latents is None:
        key, value = stored
    else:
        query, key, value = module.to_latent(query), stored[0], stored[0][..., : key.shape[3]]
    batch, heads, _, width = key.shape
    grouped = query.reshape(batch, heads, -1, width)
    if (heads, width) in span.shares and shares.takes(query, key, value):
        out = shares.attend(grouped, key, value, span.shares[heads, width], scale, softcap, s_aux)
    else:
        out = products.attend(grouped, key, value, span.visible, scale, softcap, s_aux)
    out = out.reshape(batch, 1, -1, value.shape[3])
    return out if moefp8_latents is None else module.from_latent(out), None


def _chosen(span: Span, stored: list[Tensor], indices: Tensor) -> tuple[Span, list[Tensor]]:
    if span.chosen is None or indices.dim() != 3:
        raise Obstacle("its attention takes indices")
    if span.visible.shape[1] <= span.chosen.size:  # all are chosen, and no score is computed
        return span, stored
    places = indices.long().clamp(min=0).minimum(span.slots[:, None, None])[..., None]
    return span.chosen, [t.gather(2, places.expand(-1, t.shape[1], -1, t.shape[3])) for t in stored]


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, _mask)
