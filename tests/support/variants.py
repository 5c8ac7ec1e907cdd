"""Every kernel that the GPU tests launch. `variants.py [ARCH]` compiles them, with no GPU."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch

from moefp8 import kernels
from moefp8.kernels.config.spec import BF16, SWIGLU, GemmSpec, StripSpec
from moefp8.kernels.runtime import support
from moefp8.kernels.runtime.card import Card
from moefp8.kernels.tuning.heuristics import Choice

H100, H200 = Card(132, 3.352e6, 50 * 2**20), Card(132, 4.814e6, 60 * 2**20)
SHARES = ("none", "weights", "activations")
# Tokens, top_k, experts, hidden and inter that take each way through the layer on an H100.
LAYER_PATHS = {
    "strips": (2, 2, 8, 1024, 512),
    "unfused": (5, 2, 8, 1024, 512),
    "fused": (700, 2, 8, 1024, 512),
    "dropped": (64, 8, 128, 2048, 256),
    "banded": (640, 8, 128, 2048, 256),
}


def _path_under_test():
    gpu = torch.device("cuda", 0)
    if torch.cuda.is_available() and not kernels.why_not(gpu, "bf16"):
        return support.path(gpu)
    return support.ARCH, "hopper"


def everything(loop):
    """What the heuristic can pick, and on Hopper each tile with every multicast too."""
    chosen = [spec for spec in kernels.all_specs(loop) if isinstance(spec, GemmSpec)]
    shared = [
        replace(spec, share=share)
        for spec in chosen
        for share in SHARES
        if spec.loop == "hopper"
        and spec.epilogue in (BF16, SWIGLU)
        and not (spec.expands or spec.banded)
        and not (spec.gather and share == "activations")
        and (spec.gather or not spec.activates)
    ]
    return list(dict.fromkeys(kernels.all_specs(loop) + shared))


ARCH, LOOP = _path_under_test()
GEMMS = [s for s in everything(LOOP) if isinstance(s, GemmSpec) and support.has_kernel(s, ARCH)]
PLAIN = [s for s in GEMMS if not (s.gather or s.activates or s.expands or s.banded)]
BANDED = [spec for spec in GEMMS if spec.banded]
DOWN = [spec for spec in GEMMS if spec.epilogue == BF16]
MASKED = [spec for spec in GEMMS if spec.activates and not spec.gather]
STRIPS = [s for s in everything(LOOP) if isinstance(s, StripSpec) and not s.down]
GATHERING = [spec for spec in GEMMS if spec.gather]


def name(spec):
    if not isinstance(spec, GemmSpec):
        return "-".join([type(spec).__name__, *filter(None, vars(spec).values())])
    tile = (
        f"{spec.weights}-as-{spec.operand}-" * spec.expands
        + f"{spec.tile_m}x{spec.tile_n}x{spec.depth}-{spec.stages}"
    )
    tile = "banded-" * spec.banded + tile
    return f"{tile}-{spec.share}-{spec.epilogue.activation or spec.out}" + "-gather" * spec.gather


def forced(spec, blocks=132, counted=False, band_tiles=1):
    return Choice(
        spec,
        blocks - blocks % spec.cluster,
        counted,
        streamed=counted,
        prefetch=1024 * counted,
        band=spec.banded * band_tiles * spec.tile_n,
        drops=counted and spec.loop == "hopper",
        spares=not counted,
        width=spec.banded * 8 * band_tiles,
        paired=(blocks // 2 + counted) % 3,
    )


def precompile(specs, arch):
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(kernels.precompile, [[spec] for spec in specs], [arch] * len(specs)))


if __name__ == "__main__":
    arch = sys.argv[1] if sys.argv[1:] else support.ARCH
    specs = [s for s in everything(support.loop_for(arch)) if support.has_kernel(s, arch)]
    precompile(specs, arch)
    print(f"{len(specs)} kernels are in {kernels.cache_dir()}")
