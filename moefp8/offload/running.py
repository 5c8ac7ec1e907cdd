"""A call of an offloaded layer. The host never learns which experts it needs.

If the slots have room for all that it could need, they are fetched and the layer runs on them.
Otherwise the rest come in *waves*, through the staging buffers. Each wave gives the rows of its own
(token, expert) pairs, and the layer's weighted sum comes last, so the bits are the same.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moefp8 import kernels, reference
from moefp8.core.experts import Experts, is_fusable
from moefp8.core.formats import Weight
from moefp8.offload.cache import Cache
from moefp8.offload.staging import Buffer

Run = Callable[[Tensor, Tensor, Tensor, Experts], Tensor]
# With this many pairs for each expert, hardly any goes unused. So all are fetched, and that can
# start before the layer is called.
DENSE = 16


def experts(x: Tensor, ids: Tensor, gates: Tensor, layer: Experts, run: Run) -> Tensor:
    """For x [T, H]. `run` is the layer for experts that are all on the device."""
    cache = Cache.of(layer)
    if not ids.numel():
        return torch.zeros_like(x, memory_format=torch.contiguous_format)
    with cache.turns.take():
        try:
            return _run(cache, x, ids, gates, layer._replace(offloaded=0), run)
        except BaseException:  # Ctrl-C between a choice and its copy would leave wrong weights
            if not _is_capturing(x):
                cache.mend()
            raise


def _run(cache: Cache, x: Tensor, ids: Tensor, gates: Tensor, layer: Experts, run: Run) -> Tensor:
    count, slots, pairs = len(cache.places), len(cache.slots), ids.numel()
    dense, end = pairs >= DENSE * count, min(count, cache.kept + pairs)
    places, order, wanted = cache.choose(ids, dense)
    if not dense:
        cache.copy(wanted[:slots], cache.slots)
    if end <= slots:
        return run(x, places, gates, _on(layer, cache.weights, order[:slots]))

    # A gate of 1 keeps a BF16 row as it is, but FP16 could not hold it.
    tokens = (x.float() if x.dtype == torch.float16 else x).repeat_interleave(ids.shape[1], 0)
    places, ones = places.reshape(pairs, 1), x.new_ones((pairs, 1), dtype=torch.float32)
    bare = layer._replace(down_bias=None, norm=None)
    stage, width = cache.stage, len(cache.stage.buffers[0].rows)
    waves, depth = wanted[slots:end].split(width), len(stage.buffers)
    overlaps = not _is_capturing(x)  # a graph's batch takes next to no time beside its copies
    following = cache.group.caches.get(cache.index + 1) if dense and overlaps else None
    coming: Sequence[Tensor] = ()
    if following is not None and following.stage is stage:
        coming = following.choose(ids[:0], True).wanted[len(following.slots) :].split(width)

    if overlaps and not (dense and stage.ahead == cache.index):
        for buffer, wave in zip(stage.buffers, waves, strict=False):
            _fill_ahead(cache, buffer, wave)
    rows = None
    for i, wave in enumerate(waves):
        buffer, first = stage.buffers[i % depth], slots + i * width
        buffer.wait()
        cache.fill(buffer, wave)  # so no result depends on what was fetched ahead
        weights = cache.layout.weights(buffer.rows[: len(wave)])
        y = run(tokens, places - first, ones, _on(bare, weights, order[first:][: len(wave)]))
        if overlaps and i + depth < len(waves):
            _fill_ahead(cache, buffer, waves[i + depth])
        elif following is not None and i % depth < len(coming):
            _fill_ahead(following, buffer, coming[i % depth])
        if rows is None:  # now, while the link has the most to do
            rows = run(tokens, places, ones, _on(bare, cache.weights, order[:slots]))
        rows += y
    stage.ahead = cache.index + 1 if coming else None
    assert rows is not None
    return _summed(rows.view(*ids.shape, -1), ids, gates, layer, count, x.dtype)


def _on(layer: Experts, weights: Sequence[Weight], held: Tensor) -> Experts:
    """The layer of just these experts. Biases and norms are small, and all stay on the device."""

    def own(vectors: Tensor | None) -> Tensor | None:
        return vectors if vectors is None or vectors.dim() == 1 else vectors.index_select(0, held)

    return layer._replace(
        gate_up=weights[0],
        down=weights[1],
        gate_up_bias=own(layer.gate_up_bias),
        down_bias=own(layer.down_bias),
        norm=layer.norm and layer.norm._replace(weight=own(layer.norm.weight)),  # type: ignore[arg-type]
    )


def _fill_ahead(cache: Cache, buffer: Buffer, wanted: Tensor) -> None:
    """Once the work so far is done, and beside what follows it."""
    stream = cache.stage.stream
    if stream is None or buffer.filled is None:
        return cache.fill(buffer, wanted)
    stream.wait_stream(torch.cuda.current_stream())
    wanted.record_stream(stream)
    try:
        with torch.cuda.stream(stream):
            cache.fill(buffer, wanted)
    finally:
        buffer.filled.record(stream)


def _summed(
    rows: Tensor, ids: Tensor, gates: Tensor, layer: Experts, count: int, dtype: torch.dtype
) -> Tensor:
    """As the resident layer sums its rows [T, top_k, H]."""
    known = (ids >= 0) & (ids < count)
    if is_fusable(layer.activation) and kernels.run_on(rows.device, layer.precision):
        return kernels.weighted_sum(rows, ids, gates, known, layer, dtype)
    rows = reference.finished(layer, rows.bfloat16(), torch.where(known, ids, 0))
    return reference.weighted_sum(rows, gates, known).to(dtype)


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
