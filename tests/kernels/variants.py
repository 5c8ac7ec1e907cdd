"""Every kernel that the GPU tests launch. Run this file to compile them ahead, with no GPU."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from moefp8 import kernels
from moefp8.kernels.heuristics import Choice
from moefp8.kernels.spec import GemmSpec

SHARES = ("none", "weights", "activations")


def _gemms():
    chosen = [spec for spec in kernels.all_specs() if isinstance(spec, GemmSpec)]
    shared = [
        replace(spec, share=share)
        for spec in chosen
        for share in SHARES
        if spec.out in ("bfloat16", "swiglu") and not (spec.gather and share == "activations")
    ]
    return list(dict.fromkeys(chosen + shared))


GEMMS = _gemms()
PLAIN = [spec for spec in GEMMS if not spec.gather]
GATHERING = [spec for spec in GEMMS if spec.gather]
ALL = list(dict.fromkeys(kernels.all_specs() + GEMMS))


def name(spec):
    if not isinstance(spec, GemmSpec):
        return "-".join([type(spec).__name__, *vars(spec).values()])
    tile = f"{spec.tile_m}x{spec.tile_n}x{spec.depth}-{spec.stages}"
    return f"{tile}-{spec.share}-{spec.out}" + "-gather" * spec.gather


def forced(spec, blocks=132, counted=False):
    return Choice(spec, blocks - blocks % spec.cluster, counted, streamed=counted)


def precompile(specs):
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(kernels.precompile, [[spec] for spec in specs]))


if __name__ == "__main__":
    precompile(ALL)
    print(f"{len(ALL)} kernels are in {kernels.cache_dir()}")
