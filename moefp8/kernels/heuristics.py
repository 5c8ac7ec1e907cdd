"""Choosing a kernel from a problem's shape: pure functions, with no autotuning."""

import functools
import math
from typing import Literal, NamedTuple

from moefp8.constants import SCALE_BLOCK, ceil_div
from moefp8.kernels.spec import WIDE, Float, GemmSpec

Out = Float | Literal["swiglu"]
NARROW = (8, 16, 32, 64)


class Shape(NamedTuple):
    """What the host knows of a GEMM."""

    experts: int
    rows: int  # expected, over all experts
    most: int  # rows that one expert is expected to have at most
    n: int
    k: int


class Choice(NamedTuple):
    spec: GemmSpec
    blocks: int  # in the grid
    counted: bool  # tiles are handed out by a counter, not round robin
    streamed: bool  # each weight is read once


def narrow(tile_m: int, tile_n: int, out: Out, gather: bool) -> GemmSpec:
    return GemmSpec(tile_m, tile_n, "none", out, gather, depth=256 // tile_n)


def candidates(out: Out, gather: bool = False) -> list[GemmSpec]:
    """Every Spec that `choose` can return."""
    widths = (256,) if out == "swiglu" else (64, 128, 256)
    specs = [narrow(m, n, out, gather) for m in NARROW for n in widths]
    return specs + [GemmSpec(WIDE, 256, share, out, gather) for share in ("none", "weights")]


def _active(shape: Shape) -> float:
    return min(shape.rows, shape.experts * (1 - (1 - 1 / shape.experts) ** shape.rows))


@functools.lru_cache(maxsize=4096)
def choose(shape: Shape, out: Out, sms: int, gather: bool = False) -> Choice:
    mean = shape.rows / shape.experts
    tallest = min(shape.most, mean + 3 * math.sqrt(mean))
    tile_m = next((m for m in NARROW if m >= tallest), WIDE)
    if tile_m == WIDE:
        spec = GemmSpec(WIDE, 256, "weights" if tallest > WIDE else "none", out, gather)
    else:
        widths = (256,) if out == "swiglu" else (256, 128, 64)
        tile_n = next((n for n in widths if _active(shape) * ceil_div(shape.n, n) >= sms), widths[-1])
        spec = narrow(tile_m, tile_n, out, gather)
    counted = shape.experts > 1 and _active(shape) * shape.n * shape.k * max(1, mean / 200) > 2e8
    return Choice(spec, sms - sms % spec.cluster, counted, tallest <= 2 * WIDE)


def choose_labelled(shape: Shape, out: Float, sms: int) -> Choice:
    share = "weights" if shape.rows > 2 * WIDE * shape.experts else "none"
    spec = GemmSpec(WIDE, 256, share, out)
    return Choice(spec, sms - sms % spec.cluster, True, False)


def choose_layer(
    tokens: int, top_k: int, experts: int, hidden: int, inter: int, sms: int
) -> tuple[Choice, Choice]:
    """For the gate/up GEMM and the down GEMM."""
    shape = Shape(experts, tokens * top_k, tokens, inter, hidden)
    first = choose(shape, "swiglu", sms, gather=True)
    few_tiles = _active(shape) * inter / SCALE_BLOCK < sms / 2
    if few_tiles and first.spec.swapped and inter % SCALE_BLOCK == 0:
        first = first._replace(spec=narrow(first.spec.tile_m, 64, "float32", True))
    second = choose(shape._replace(n=hidden, k=inter), "bfloat16", sms)
    return first._replace(counted=True), second._replace(counted=True)
