"""Each operation in plain PyTorch: the specification, and the path taken without kernels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.constants import FP8_MAX, MIN_SCALE, SCALE_BLOCK, blocks

FP8 = torch.float8_e4m3fn
LABEL_BLOCK = 128  # rows that share an expert in DeepGEMM's contiguous layout
Pair = tuple[Tensor, Tensor]  # FP8 data and float32 scales
Activation = Callable[[Tensor, Tensor], Tensor]  # of gate and up
Product = Callable[[Pair, Pair], Tensor]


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


def _widen(data: Tensor) -> Tensor:
    """`data.float()`. A CPU converts FP8 one value at a time, but FP16 five times as fast."""
    if not data.is_cpu or data.dtype != FP8 or not data.numel() or torch.compiler.is_compiling():
        return data.float()
    if data.view(torch.int8).max() == 0x7F or data.view(torch.uint8).max() == 0xFF:  # NaN
        return data.float()
    # The same sign, exponent and mantissa bits in an FP16, whose exponent's bias is 8 more.
    bits = data.view(torch.int8).short().mul_(1 << 7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(1 << 8)


def dequantize(data: Tensor, scale: Tensor) -> Tensor:
    """Float32 values, from a scale per row or per block of rows."""
    if scale.shape[:-1] != data.shape[:-1]:
        scale = scale.repeat_interleave(SCALE_BLOCK, -2)[..., : data.shape[-2], :]
    k = data.shape[-1]
    values = _widen(data)
    if k % SCALE_BLOCK:
        return values.mul_(scale.repeat_interleave(SCALE_BLOCK, -1)[..., :k])
    return values.unflatten(-1, (blocks(k), SCALE_BLOCK)).mul_(scale[..., None]).flatten(-2)


def gemm(a: Pair, b: Pair) -> Tensor:
    with torch.autocast(a[0].device.type, enabled=False):
        return dequantize(*a) @ dequantize(*b).T


def invariant_gemm(a: Pair, b: Pair) -> Tensor:
    """`gemm` in which a row's bits do not depend on the other rows.

    A BLAS orders its sums by the shape. A block of FP8 products sums exactly in float64, in any
    order.
    """
    b_scale = b[1].double().repeat_interleave(SCALE_BLOCK, 0)[: len(b[0])]
    total = b_scale.new_zeros((len(a[0]), len(b[0])))
    for block in range(b_scale.shape[1]):
        columns = slice(block * SCALE_BLOCK, (block + 1) * SCALE_BLOCK)
        exact = a[0][:, columns].double() @ b[0][:, columns].double().T
        total += exact.mul_(a[1][:, block, None]).mul_(b_scale[:, block])
    return total.float()


def grouped_gemm(a: Pair, b: Pair, ends: Tensor, out: Tensor, gemm: Product = gemm) -> None:
    start = 0
    stops = ends.tolist()
    if stops != sorted(stops) or (stops and not 0 <= stops[0] <= stops[-1] <= len(out)):
        raise ValueError(f"ends must rise from 0 to at most a's {len(out)} rows, got {stops}")
    for e, stop in enumerate(stops):
        if stop > start:
            out[start:stop] = gemm((a[0][start:stop], a[1][start:stop]), (b[0][e], b[1][e]))
        start = stop


def masked_gemm(a: Pair, b: Pair, counts: Tensor, out: Tensor, gemm: Product = gemm) -> None:
    sizes = counts.tolist()
    if not all(0 <= size <= out.shape[1] for size in sizes):
        raise ValueError(f"counts must be from 0 to a's capacity of {out.shape[1]}, got {sizes}")
    for e, size in enumerate(sizes):
        if size:
            out[e, :size] = gemm((a[0][e, :size], a[1][e, :size]), (b[0][e], b[1][e]))


def labelled_gemm(a: Pair, b: Pair, labels: Tensor, out: Tensor) -> None:
    """Row m is multiplied by b[labels[m]], or not written if its label is -1.

    In each block of LABEL_BLOCK rows, the real rows come first and share one expert.
    """
    for index, block in enumerate(labels.split(LABEL_BLOCK)):
        found, start = block.tolist(), index * LABEL_BLOCK
        size = len(found) - found.count(-1)
        if not size:
            continue
        e, rows = found[0], slice(start, start + size)
        if not 0 <= e < len(b[0]) or found[:size] != [e] * size:
            raise ValueError(
                f"each block of {LABEL_BLOCK} row labels must hold one expert from 0 to "
                f"{len(b[0]) - 1} and then -1, got {block.unique_consecutive().tolist()} "
                f"from row {start}"
            )
        out[rows] = gemm((a[0][rows], a[1][rows]), (b[0][e], b[1][e]))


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
    logits = logits.float().contiguous()  # a CPU's strided loops round differently
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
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


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def row_by_row(activation: Activation) -> Activation:
    """A CPU's vector and scalar loops round differently, and the batch decides which a row gets."""
    return lambda gate, up: torch.cat(list(map(activation, gate.split(1), up.split(1))))


def experts(
    x: Tensor, ids: Tensor, gates: Tensor, gate_up: Pair, down: Pair, batch_invariant: bool = False
) -> Tensor:
    """The SwiGLU expert layer, for x [T, H] and ids and gates [T, top_k]."""
    product = invariant_gemm if batch_invariant else gemm
    activation = row_by_row(swiglu) if batch_invariant else swiglu
    data, scale = quantize(x)
    known = (ids >= 0) & (ids < len(down[0]))
    rows = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.bfloat16)
    for e in ids[known].unique().tolist():
        token, slot = torch.where(ids == e)
        halves = zip(gate_up[0][e].chunk(2), gate_up[1][e].chunk(2), strict=True)
        gate, up = (product((data[token], scale[token]), half) for half in halves)
        h = quantize(activation(gate, up))
        rows[token, slot] = product(h, (down[0][e], down[1][e])).bfloat16()
    return weighted_sum(rows, gates, known).to(x.dtype)


def weighted_sum(rows: Tensor, gates: Tensor, known: Tensor) -> Tensor:
    """Sum rows [T, top_k, H] times gates in float32, slot by slot, where `known` is true."""
    total = rows.new_zeros((rows.shape[0], rows.shape[2]), dtype=torch.float32)
    for k in range(rows.shape[1]):
        total += torch.where(known[:, k, None], rows[:, k] * gates[:, k, None].float(), 0)
    return total
