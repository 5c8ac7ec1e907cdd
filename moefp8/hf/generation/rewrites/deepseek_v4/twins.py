"""The operations of a step in plain PyTorch, which is their specification and runs on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the last channels of x [B, heads, D], in pairs. cos and sin are [B, pairs]."""
    pairs = x.unflatten(2, (-1, 2)).float()
    still = pairs.shape[2] - cos.shape[1], 0
    cos, sin = (F.pad(t.float(), still, value=v)[:, None] for t, v in ((cos, 1.0), (sin, 0.0)))
    even, odd = pairs.unbind(3)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], 3).flatten(2).to(x.dtype)


def _rms_factor(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x * _rms_factor(x, eps) * weight).to(x.dtype)


def empty_collapsed(streams: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, count, width = streams.shape
    empty = streams.new_empty
    return empty(batch, width), empty(batch, count), empty(batch, count, count)


def collapse(
    streams: Tensor,
    weight: Tensor,
    scale: Tensor,
    base: Tensor,
    norm: Tensor,
    rounds: int,
    eps: float,
    streams_eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """A hyper-connection on streams [B, N, D], and the norm after it.

    It gives the block's input [B, D], each stream's share of the block's result [B, N], and the
    share of each old stream in each new one [B, N, N].
    """
    count, flat = streams.shape[1], streams.flatten(1).float()
    sizes = [count, count, count * count]
    mixes = F.linear(flat * _rms_factor(flat, streams_eps), weight.float()).split(sizes, 1)
    pre, post, mix = map(torch.addcmul, base.float().split(sizes), mixes, scale.float())
    mix = mix.unflatten(1, (count, count)).softmax(2) + eps
    for dim in [1, *[2, 1] * (rounds - 1)]:
        mix = mix / (mix.sum(dim, keepdim=True) + eps)
    x = ((pre.sigmoid() + eps)[..., None] * streams).sum(1).to(streams.dtype)
    return _normed(x, norm, norm_eps), (2 * post.sigmoid()).to(x.dtype), mix.to(x.dtype)


def compress(
    values: Tensor,
    gates: Tensor,
    clock: Tensor,
    ring: Tensor,
    biased: Tensor | None,
    entries: Tensor,
    bias: Tensor,
    norm: Tensor,
    frequencies: Tensor,
    amplitude: float,
    eps: float,
) -> None:
    """Put each row's token into a `Stream`. If it ends a group, write that group's entry."""
    size, rate, width = ring.shape[1], len(bias), entries.shape[2]
    rows = torch.arange(len(ring), device=ring.device)
    ring[rows, clock % size] = torch.cat([values, gates], 1)
    rows = rows[(clock + 1) % rate == 0]
    tokens = clock[rows, None] + 1 + torch.arange(-size, 0, device=ring.device)
    places = rows[:, None], tokens % size
    values, gates = ring[places].float().chunk(2, 2)
    gates = gates + bias.repeat(size // rate, 1)
    if size > rate:
        if biased is not None:
            gates[:, :rate, :width] = biased[places][:, :rate]
            biased[places] = gates[..., :width]
        values, gates = (
            torch.cat([t[:, :rate, :width], t[:, rate:, width:]], 1) for t in (values, gates)
        )
    weights = gates.masked_fill(tokens[..., None] < 0, -torch.inf).softmax(1)
    entry = _normed((values * weights).sum(1, keepdim=True).to(entries.dtype), norm, eps)
    angles = tokens[:, -rate, None] * frequencies.float()
    cos, sin = ((amplitude * t).to(entry.dtype) for t in (angles.cos(), angles.sin()))
    entries[rows, clock[rows] // rate] = rotated(entry, cos, sin)[:, 0]


def empty_chosen(queries: Tensor, *rest: Any) -> Tensor:
    return queries.new_empty(queries.shape[0], rest[-1], dtype=torch.long)


def choose(
    queries: Tensor,
    cos: Tensor,
    sin: Tensor,
    weights: Tensor,
    keys: Tensor,
    horizon: Tensor,
    rate: int,
    most: int,
) -> Tensor:
    """The places of each row's `most` best keys, among which those past its `horizon` come last.

    queries are [B, heads, D] and weights [B, heads]. With room for no more keys, it sets nothing.
    """
    if keys.shape[1] <= most:
        return empty_chosen(queries, most)
    matches = (rotated(queries, cos, sin).float() @ keys.float().mT).relu()
    ready = torch.arange(keys.shape[1], device=keys.device) < (horizon[:, None] + 1) // rate
    scores = (matches * weights[..., None]).sum(1).masked_fill(~ready, -torch.inf)
    return scores.topk(most, sorted=False).indices


def attend(
    query: Tensor,
    cos: Tensor,
    sin: Tensor,
    sinks: Tensor,
    window: Tensor,
    visible: Tensor,
    entries: Tensor | None,
    horizon: Tensor | None,
    chosen: Tensor | None,
    rate: int,
    scale: float,
    eps: float,
) -> Tensor:
    """Norm and rotate query [B, heads, D], attend, and rotate back. Keys are also the values.

    A row sees the `visible` keys of its window, and the entries that end by its `horizon`. If
    there is room for more entries than are `chosen`, it sees only those.
    """
    query = rotated(query * _rms_factor(query, eps).to(query.dtype), cos, sin)
    keys = window
    if entries is not None and horizon is not None:
        places = torch.arange(entries.shape[1], device=query.device).expand(len(query), -1)
        if chosen is not None and chosen.shape[1] < entries.shape[1]:
            places = chosen
        keys = torch.cat([window, entries.take_along_dim(places[..., None], 1)], 1)
        visible = torch.cat([visible, places < (horizon[:, None] + 1) // rate], 1)
    logits = (query @ keys.mT * scale).float().masked_fill(~visible[:, None], -torch.inf)
    weights = torch.cat([logits, sinks[:, None].expand(len(query), -1, 1)], 2).softmax(2)
    return rotated(weights[..., :-1].to(keys.dtype) @ keys, cos, -sin)
