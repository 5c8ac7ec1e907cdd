"""Each operation in plain PyTorch: the specification, and the path taken without kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.constants import FP8_MAX, MIN_SCALE, SCALE_BLOCK, blocks

FP8 = torch.float8_e4m3fn
Pair = tuple[Tensor, Tensor]  # FP8 data and float32 scales


def _quantize_blocks(x: Tensor, dims: tuple[int, ...]) -> Pair:
    # Products rather than quotients by a constant: those round alike on every device.
    scale = (x.abs().amax(dims, keepdim=True) * (1 / FP8_MAX)).clamp_min(MIN_SCALE)
    data = (x * scale.reciprocal()).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
    return data, scale.squeeze(dims)


def quantize(x: Tensor) -> Pair:
    k = x.shape[-1]
    padded = F.pad(x.float(), (0, -k % SCALE_BLOCK)).unflatten(-1, (blocks(k), SCALE_BLOCK))
    data, scale = _quantize_blocks(padded, (-1,))
    return data.flatten(-2)[..., :k].contiguous(), scale


def quantize_weight(w: Tensor) -> Pair:
    """For one [N, K] matrix."""
    n, k = w.shape
    padded = F.pad(w.float(), (0, -k % SCALE_BLOCK, 0, -n % SCALE_BLOCK))
    tiled = padded.reshape(blocks(n), SCALE_BLOCK, blocks(k), SCALE_BLOCK)
    data, scale = _quantize_blocks(tiled, (1, 3))
    return data.reshape(padded.shape)[:n, :k], scale


def dequantize(data: Tensor, scale: Tensor) -> Tensor:
    """Float32 values, from a scale per row or per block of rows."""
    if scale.shape[:-1] != data.shape[:-1]:
        scale = scale.repeat_interleave(SCALE_BLOCK, -2)[..., : data.shape[-2], :]
    k = data.shape[-1]
    values = data.float()
    if k % SCALE_BLOCK:
        return values.mul_(scale.repeat_interleave(SCALE_BLOCK, -1)[..., :k])
    return values.unflatten(-1, (blocks(k), SCALE_BLOCK)).mul_(scale[..., None]).flatten(-2)


def gemm(a: Pair, b: Pair) -> Tensor:
    with torch.autocast(a[0].device.type, enabled=False):
        return dequantize(*a) @ dequantize(*b).T


def grouped_gemm(a: Pair, b: Pair, ends: Tensor, out: Tensor) -> None:
    start = 0
    stops = ends.tolist()
    if stops != sorted(stops) or (stops and not 0 <= stops[0] <= stops[-1] <= len(out)):
        raise ValueError(f"ends must rise from 0 to at most a's {len(out)} rows, got {stops}")
    for e, stop in enumerate(stops):
        if stop > start:
            out[start:stop] = gemm((a[0][start:stop], a[1][start:stop]), (b[0][e], b[1][e]))
        start = stop


def masked_gemm(a: Pair, b: Pair, counts: Tensor, out: Tensor) -> None:
    sizes = counts.tolist()
    if not all(0 <= size <= out.shape[1] for size in sizes):
        raise ValueError(f"counts must be from 0 to a's capacity of {out.shape[1]}, got {sizes}")
    for e, size in enumerate(sizes):
        if size:
            out[e, :size] = gemm((a[0][e, :size], a[1][e, :size]), (b[0][e], b[1][e]))


def _best(values: Tensor, count: int) -> Tensor:
    """Indices of the largest values along the last axis. Ties go to the lower index."""
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    groups: int,
    top_groups: int,
    group_score: str,
    normalize: bool,
    scale: float,
) -> Pair:
    scores = logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()
    # NaN ranks with the lowest finite number, and so above the experts of dropped groups.
    lowest = torch.finfo(torch.float32).min
    choice = (scores if bias is None else scores + bias.float()).nan_to_num(nan=lowest)
    if top_groups < groups:
        grouped = choice.unflatten(-1, (groups, choice.shape[-1] // groups))
        summed = min(2 if group_score == "top2" else 1, grouped.shape[-1])
        kept = _best(grouped.topk(summed).values.sum(-1), top_groups)
        dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(-1, kept, False)
        choice = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
    ids = _best(choice, top_k)
    gates = scores.gather(-1, ids)
    if normalize:
        gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
    return ids.int().contiguous(), (gates * scale).contiguous()


def experts(x: Tensor, ids: Tensor, gates: Tensor, gate_up: Pair, down: Pair) -> Tensor:
    """The SwiGLU expert layer, for x [T, H] and ids and gates [T, top_k]."""
    data, scale = quantize(x)
    known = (ids >= 0) & (ids < len(down[0]))
    rows = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.bfloat16)
    for e in ids[known].unique().tolist():
        token, slot = torch.where(ids == e)
        halves = zip(gate_up[0][e].chunk(2), gate_up[1][e].chunk(2), strict=True)
        gate, up = (gemm((data[token], scale[token]), half) for half in halves)
        rows[token, slot] = gemm(quantize(F.silu(gate) * up), (down[0][e], down[1][e])).bfloat16()
    return weighted_sum(rows, gates, known).to(x.dtype)


def weighted_sum(rows: Tensor, gates: Tensor, known: Tensor) -> Tensor:
    """Sum rows [T, top_k, H] times gates in float32, slot by slot, where `known` is true."""
    total = rows.new_zeros((rows.shape[0], rows.shape[2]), dtype=torch.float32)
    for k in range(rows.shape[1]):
        total += torch.where(known[:, k, None], rows[:, k] * gates[:, k, None].float(), 0)
    return total
