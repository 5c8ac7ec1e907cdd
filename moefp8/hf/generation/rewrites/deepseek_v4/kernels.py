"""The operations of `twins.py` in Triton, with the same arguments.

Sizes that follow the batch or the cache's capacity are never specialised, so that a new one costs
no compile. Capital names are compile-time sizes, and those that end in 2 are rounded up to a power
of two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from moefp8.hf.generation.rewrites.deepseek_v4 import twins

_RUN = 256  # channels of the streams that one block projects
_SCORED = 64  # keys that one block scores
_HEADS = 16  # that one block attends for
_KEY_BYTES = 64  # of each channel, that it takes at a time
_SPLITS = 32  # the most blocks that share a head's keys
_BLOCKS = 256  # that are worth launching
_LOWEST = tl.constexpr(-1e30)  # where -inf would give NaN


def collapse(
    streams: Tensor, weight: Tensor, scale: Tensor, base: Tensor, norm: Tensor, *settings: float
) -> tuple[Tensor, Tensor, Tensor]:
    streams, weight, *vectors = _dense(streams, weight, scale, base, norm)
    (batch, count, width), mixes = streams.shape, len(weight)
    runs, mixes2 = cdiv(count * width, _RUN), next_power_of_2(mixes + 1)
    sums = streams.new_empty(batch, runs, mixes2, dtype=torch.float32)
    _project[batch, runs](streams, weight, sums, count * width, mixes, mixes2, _RUN)
    results = twins.empty_collapsed(streams)
    sizes = count, next_power_of_2(count), width, next_power_of_2(width)
    _collapse[batch, 2](
        *(streams, sums, *vectors, *results, *settings),
        *(*sizes, mixes2, runs),
        num_warps=4 if width <= 4096 else 8,
    )
    return results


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
    batch, length, width = entries.shape
    _compress[batch,](
        *_dense(values, gates, clock, bias, norm, frequencies),
        *(ring, biased, entries, length, amplitude, eps),
        *(len(bias), ring.shape[1], len(frequencies), width, next_power_of_2(width)),
        num_warps=8,
    )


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
    (batch, heads, width), length = queries.shape, keys.shape[1]
    if length <= most:
        return twins.empty_chosen(queries, most)
    scores = queries.new_empty(batch, length, dtype=torch.float32)
    _score[batch, cdiv(length, _SCORED)](
        *_dense(queries, weights, keys, horizon),
        *(*_table(cos, sin), scores, length, rate),
        *(heads, _padded(heads), _SCORED, cos.shape[1], width, _padded(width)),
    )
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
    """Several blocks share each head's keys, and a second kernel joins their results."""
    query, sinks, window, visible, entries, horizon, chosen = _dense(
        query, sinks, window, visible, entries, horizon, chosen
    )
    (batch, heads, width), size = query.shape, window.shape[1]
    length = 0 if entries is None else entries.shape[1]
    picks = chosen.shape[1] if chosen is not None and chosen.shape[1] < length else 0
    groups, keys = cdiv(heads, _HEADS), _KEY_BYTES // query.element_size()
    splits = min(cdiv(size + (picks or length), keys), _SPLITS, cdiv(_BLOCKS, batch * groups))
    sums = query.new_empty(batch, heads, splits, width, dtype=torch.float32)
    tops, totals = sums.new_empty(sums.shape[:3]), sums.new_empty(sums.shape[:3])
    out = torch.empty_like(query)
    shared = *_table(cos, sin), sums, tops, totals
    sizes = cos.shape[1], width, _padded(width)
    # What is absent is never read. Another tensor stands for it, so that one kernel serves all.
    nothing = query.new_empty(1, dtype=torch.long)
    tables = ((entries, window), (horizon, nothing), (chosen, nothing))
    _attend[batch, groups, splits](
        *(query, window, visible, *(other if t is None else t for t, other in tables), *shared),
        *(size, length, picks, rate, scale, eps, heads, _HEADS, keys, *sizes),
        num_stages=1,
    )
    _join[batch, heads](out, sinks, *shared, splits, _SPLITS, *sizes, num_warps=8)
    return out


def _padded(size: int) -> int:
    return max(16, next_power_of_2(size))  # the least that tensor cores take


def _table(cos: Tensor, sin: Tensor) -> tuple[Tensor | int, ...]:
    """With the strides of both, since they may be every other column of a table."""
    if cos.stride() != sin.stride():
        cos, sin = _dense(cos, sin)
    return cos, sin, *cos.stride()


def _dense(*tensors: Tensor | None) -> list[Tensor]:
    return [t if t is None else t.contiguous() for t in tensors]  # type: ignore[misc]


@triton.jit
def _wide(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _rounded(x, like):
    return x.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _rms_factor(x, eps, D: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / D + eps)


@triton.jit
def _turning(PAIRS: tl.constexpr, D: tl.constexpr, D2: tl.constexpr):
    """For each pair of channels, the index of its angle, and whether it has one."""
    index = tl.arange(0, D2 // 2) - (D // 2 - PAIRS)
    return index, (index >= 0) & (index < PAIRS)


@triton.jit
def _rotated(x, cos, sin):
    even, odd = tl.split(tl.reshape(x, x.shape[0], x.shape[1] // 2, 2))
    cos, sin = cos[None, :], sin[None, :]
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit
def _project(
    streams, weight, sums, K: tl.constexpr, M: tl.constexpr, M2: tl.constexpr, RUN: tl.constexpr
):
    """One run's part of the M mixes, and after them, of the sum of squares."""
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    k, m = run * RUN + tl.arange(0, RUN)[None, :], tl.arange(0, M2)
    x = _wide(streams + row * K + k, k < K)
    w = _wide(weight + m[:, None] * K + k, (m[:, None] < M) & (k < K))
    products = tl.where(m[:, None] == M, x, w) * x
    tl.store(sums + (row * tl.num_programs(1) + run) * M2 + m, tl.sum(products, 1))


@triton.jit
def _mixes(
    sums, scale, base, m, real, eps,
    N: tl.constexpr, D: tl.constexpr, M2: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """The logits that the vector `m` names, from what `_project` wrote."""
    run = tl.arange(0, triton.next_power_of_2(RUNS))
    parts = _wide(sums + run[:, None] * M2 + m[None, :], (run[:, None] < RUNS) & real[None, :])
    squares = _wide(sums + run * M2 + (2 + N) * N, run < RUNS)
    factors, offsets = _wide(scale + tl.minimum(m // N, 2), real), _wide(base + m, real)
    return tl.sum(parts, 0) * tl.rsqrt(tl.sum(squares) / (N * D) + eps) * factors + offsets


@triton.jit
def _collapse(
    streams, sums, scale, base, norm, out, post, mix, rounds, eps, streams_eps, norm_eps,
    N: tl.constexpr, N2: tl.constexpr, D: tl.constexpr, D2: tl.constexpr,
    M2: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """One block makes a row's input, while another takes the Sinkhorn rounds.

    Only scalars pass from the mixes to the streams, which would otherwise take on their layout,
    spill, and compile for minutes.
    """
    row = tl.program_id(0).to(tl.int64)
    sums += row * RUNS * M2
    if tl.program_id(1) == 0:
        m, d = tl.arange(0, 2 * N2), tl.arange(0, D2)
        xs = ()
        for n in tl.static_range(N):  # they arrive while the mixes are summed
            xs += (_wide(streams + (row * N + n) * D + d, d < D),)  # type: ignore[assignment]
        weight = _wide(norm + d, d < D)
        gates = tl.sigmoid(_mixes(sums, scale, base, m, m < 2 * N, streams_eps, N, D, M2, RUNS))
        tl.store(post + row * N + m - N, 2 * gates, m // N == 1)
        y = tl.zeros((D2,), tl.float32)
        for n in tl.static_range(N):
            y += (tl.sum(tl.where(m == n, gates, 0.0)) + eps) * xs[n]  # type: ignore[misc]
        y = _rounded(y, out)
        tl.store(out + row * D + d, y * _rms_factor(y, norm_eps, D) * weight, d < D)
    else:
        cell = tl.arange(0, N2 * N2)
        place, real = cell // N2 * N + cell % N2, (cell // N2 < N) & (cell % N2 < N)
        logits = _mixes(sums, scale, base, 2 * N + place, real, streams_eps, N, D, M2, RUNS)
        p, inside = tl.reshape(tl.where(real, logits, _LOWEST), N2, N2), tl.reshape(real, N2, N2)
        p = tl.exp(p - tl.max(p, 1, keep_dims=True))
        p = tl.where(inside, p / tl.sum(p, 1, keep_dims=True) + eps, 0.0)
        p /= tl.sum(p, 0, keep_dims=True) + eps
        for _ in range(rounds - 1):
            p /= tl.sum(p, 1, keep_dims=True) + eps
            p /= tl.sum(p, 0, keep_dims=True) + eps
        tl.store(mix + row * N * N + place, tl.reshape(p, N2 * N2), real)


@triton.jit(do_not_specialize=["length"])
def _compress(
    values, gates, clocks, bias, norm, frequencies, ring, biased, entries, length, amplitude, eps,
    RATE: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, D: tl.constexpr, D2: tl.constexpr,
):  # fmt: skip
    P: tl.constexpr = SIZE // RATE * D  # of a token's values, and of its gates
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, D2)[None, :]
    clock = tl.load(clocks + row).to(tl.int32)
    ring += row * SIZE * 2 * P
    for start in tl.static_range(0, P, D):
        source, target = row * P + start + d, ring + clock % SIZE * 2 * P + start + d
        tl.store(target, tl.load(values + source, d < D), d < D)
        tl.store(target + P, tl.load(gates + source, d < D), d < D)
    if (clock + 1) % RATE == 0:
        tl.debug_barrier()  # other threads read what was just stored
        top = tl.full((1, D2), _LOWEST, tl.float32)
        total, pooled = tl.zeros_like(top), tl.zeros_like(top)
        for first in range(0, SIZE, 8):
            j = first + tl.arange(0, 8)[:, None]  # from the oldest token
            real = (j < SIZE) & (clock + 1 + j >= SIZE) & (d < D)
            slot, half = (clock + 1 + j) % SIZE, j // RATE * D
            token, own_bias = ring + slot * 2 * P + d, bias + j % RATE * P + d
            gate = _wide(token + P + half, real) + _wide(own_bias + half, real)
            if biased is not None:
                kept = biased + (row * SIZE + slot) * D + d
                gate = tl.where(j < RATE, _wide(kept, real & (j < RATE)), gate)
                tl.store(kept, _wide(token + P, real) + _wide(own_bias, real), real & (j >= RATE))
            higher = tl.maximum(top, tl.max(tl.where(real, gate, _LOWEST), 0, keep_dims=True))
            weight, fade = tl.exp(tl.where(real, gate - higher, _LOWEST)), tl.exp(top - higher)
            total = total * fade + tl.sum(weight, 0, keep_dims=True)
            pooled = pooled * fade + tl.sum(weight * _wide(token + half, real), 0, keep_dims=True)
            top = higher
        x = _rounded(pooled / tl.where(d < D, total, 1.0), entries)
        x = _rounded(x * _rms_factor(x, eps, D) * _wide(norm + d, d < D), entries)
        index, turns = _turning(PAIRS, D, D2)
        angle = (clock + 1 - RATE).to(tl.float32) * _wide(frequencies + index, turns)
        cos = tl.where(turns, _rounded(tl.cos(angle) * amplitude, entries), 1.0)
        x = _rotated(x, cos, _rounded(tl.sin(angle) * amplitude, entries))
        tl.store(entries + (row * length + clock // RATE) * D + d, x, d < D)


@triton.jit
def _angles(cos, sin, start, stride, PAIRS: tl.constexpr, D: tl.constexpr, D2: tl.constexpr):
    index, turns = _turning(PAIRS, D, D2)
    at = start + index * stride
    return tl.load(cos + at, turns, 1.0).to(tl.float32), _wide(sin + at, turns)


@triton.jit(do_not_specialize=["row_stride", "length"])
def _score(
    queries, weights, keys, horizon, cos, sin, row_stride, stride, scores, length, rate,
    H: tl.constexpr, H2: tl.constexpr, KEYS: tl.constexpr,
    PAIRS: tl.constexpr, D: tl.constexpr, D2: tl.constexpr,
):  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    head, d = tl.arange(0, H2), tl.arange(0, D2)[None, :]
    ready = n < (tl.load(horizon + row) + 1) // rate
    k = tl.load(keys + (row * length + n[:, None]) * D + d, ready[:, None] & (d < D), 0.0)
    q = _wide(queries + (row * H + head[:, None]) * D + d, (head[:, None] < H) & (d < D))
    weight = _wide(weights + row * H + head, head < H)
    c, s = _angles(cos, sin, row * row_stride, stride, PAIRS, D, D2)
    matches = tl.dot(k, _rotated(q, c, s).to(k.dtype).T, input_precision="ieee")
    score = tl.sum(tl.maximum(matches, 0.0) * weight[None, :], 1)
    tl.store(scores + row * length + n, tl.where(ready, score, float("-inf")), n < length)


@triton.jit(do_not_specialize=["row_stride", "size", "length", "picks", "rate"])
def _attend(
    query, window, visible, entries, horizon, chosen, cos, sin, row_stride, stride,
    sums, tops, totals, size, length, picks, rate, scale, eps,
    H: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
    PAIRS: tl.constexpr, D: tl.constexpr, D2: tl.constexpr,
):  # fmt: skip
    """The keys are numbered through the window, and then through the entries or those chosen."""
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    head, d = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, D2)[None, :]
    ready = (tl.load(horizon + row, length > 0, -1).to(tl.int32) + 1) // tl.maximum(rate, 1)
    end = size + tl.where(picks > 0, picks, ready)
    real = (head[:, None] < H) & (d < D)
    q = _wide(query + (row * H + head[:, None]) * D + d, real)
    q = _rounded(q * _rounded(_rms_factor(q, eps, D), query), query)
    c, s = _angles(cos, sin, row * row_stride, stride, PAIRS, D, D2)
    q = _rotated(q, c, s).to(query.dtype.element_ty)
    top = tl.full((HEADS,), _LOWEST, tl.float32)
    total, summed = tl.zeros_like(top), tl.zeros((HEADS, D2), tl.float32)
    for first in range(split * KEYS, end, splits * KEYS):
        n = first + tl.arange(0, KEYS)
        near, far = n < size, (n >= size) & (n < end)
        picked = tl.load(chosen + row * picks + n - size, far & (picks > 0), 0)
        place = tl.where(picks > 0, picked, n - size)
        seen = tl.load(visible + row * size + n, near, 0) | (far & (place < ready))
        at = tl.where(near, window + (row * size + n) * D, entries + (row * length + place) * D)
        k = tl.load(at[:, None] + d, seen[:, None] & (d < D), 0.0)
        # Rounded as the model's own are, since a large logit's last bit moves its weight far.
        logit = _rounded(tl.dot(q, k.T, input_precision="ieee"), query)
        logit = tl.where(seen[None, :], _rounded(logit * scale, query), float("-inf"))
        higher = tl.maximum(top, tl.max(logit, 1))
        weight, fade = tl.exp(logit - higher[:, None]), tl.exp(top - higher)
        total = total * fade + tl.sum(weight, 1)
        summed = tl.dot(weight.to(k.dtype), k, summed * fade[:, None], input_precision="ieee")
        top = higher
    part = (row * H + head) * splits + split
    tl.store(tops + part, top, head < H)
    tl.store(totals + part, total, head < H)
    tl.store(sums + part[:, None] * D + d, summed, real)


@triton.jit(do_not_specialize=["row_stride", "splits"])
def _join(
    out, sinks, cos, sin, row_stride, stride, sums, tops, totals, splits,
    SPLITS: tl.constexpr, PAIRS: tl.constexpr, D: tl.constexpr, D2: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, d = tl.arange(0, SPLITS)[:, None], tl.arange(0, D2)[None, :]
    whole = row * tl.num_programs(1) + head
    part, real = whole * splits + split, split < splits
    summed = _wide(sums + part * D + d, real & (d < D))
    top, total = tl.load(tops + part, real, _LOWEST), _wide(totals + part, real)
    sink = tl.load(sinks + head).to(tl.float32)
    c, s = _angles(cos, sin, row * row_stride, stride, PAIRS, D, D2)
    highest = tl.maximum(tl.max(top), sink)
    fade = tl.exp(top - highest)
    y = tl.sum(summed * fade, 0, keep_dims=True) / (tl.sum(total * fade) + tl.exp(sink - highest))
    tl.store(out + whole * D + d, _rotated(_rounded(y, out), c, -s), d < D)
