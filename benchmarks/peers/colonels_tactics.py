"""Colonels' tile shapes as C functions, compiled from the installed FlashInfer's headers.

FlashInfer's own JIT takes 20 s for each.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from peers import package_folder

CACHE = Path(__file__).resolve().parents[2] / "build/colonels"
FLAGS = ["-w", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC", "-std=c++20"]
FLAGS += ["-gencode=arch=compute_90a,code=sm_90a", "-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"]
FLAGS += ["-shared", "-use_fast_math", "-static-global-template-stub=false"]
FLAGS += ["-Xlinker=-Bsymbolic"]  # the two variants have equally named templates
PARTS = 4  # libraries for each variant, which compile side by side


class Tactic(NamedTuple):
    persistent: bool
    m: int
    n: int  # for each of 8 warps
    stages: int

    @property
    def name(self) -> str:
        return f"{'p' if self.persistent else 'g'}{self.m}_{self.n}_s{self.stages}"


# (m, n, stages). Each list starts with those of FlashInfer's catalogue that won a cell on an H100.
# Its last line serves other shapes: n = 64 needs experts of a multiple of 256 channels.
GRID = [(8, 32, 2), (8, 32, 3), (8, 32, 5), (8, 64, 2), (8, 64, 3)]
GRID += [(16, 64, 2), (48, 64, 2), (80, 64, 2), (96, 64, 2)]
GRID += [(32, 64, 2), (16, 32, 3), (32, 32, 3), (96, 32, 4), (128, 32, 3)]
LOOPED = [(16, 32, 3), (16, 64, 2), (16, 64, 3), (48, 64, 2), (80, 64, 2), (96, 64, 2)]
LOOPED += [(32, 64, 2), (64, 64, 2), *((m, 32, 4) for m in (32, 48, 80, 96)), (128, 32, 3)]
TACTICS = [Tactic(False, *tile) for tile in GRID] + [Tactic(True, *tile) for tile in LOOPED]


def entry(t: Tactic) -> str:
    """A C function that launches one tactic, and returns 0 if it does not fit the shape."""
    tile = f"{t.m}, {t.n}, 8, {t.stages}" + ", true" * t.persistent
    return (
        f'extern "C" int {t.name}(fp8* x, float* xs, fp8* w, float* ws, fp8* w2, float* w2s,'
        " __nv_bfloat16* out, int* rows, int* owners, int* total, float* gates,"
        " cudaStream_t stream, int top_k, int M, int N, int K, int experts, int sorted) {"
        f" return {'w8a8_persistent::' * t.persistent}launch_fused_moe_kernel_up_down_acc<{tile}>("
        "x, xs, w, ws, w2, w2s, out, rows, owners, total, gates, top_k, M, N, K, experts, sorted,"
        f" {t.m}, 1.0f, stream); }}"
    )


def library(tactics: list[Tactic]) -> Path:
    """Tactics of one variant, compiled unless they are cached."""
    headers = package_folder("flashinfer") / "data/include/flashinfer/colonels"
    header = headers / f"fused_moe_w8a8_up_down_acc{'_persistent' * tactics[0].persistent}.cuh"
    source = "\n".join([f'#include "{header.name}"', *map(entry, tactics)])
    key = hashlib.sha256(repr((header.read_bytes(), source, FLAGS)).encode()).hexdigest()[:16]
    path = CACHE / f"{key}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            Path(folder, "entries.cu").write_text(source)
            command = ["nvcc", *FLAGS, f"-I{headers}", "entries.cu", "-o", "entries.so"]
            subprocess.run(command, cwd=folder, check=True)
            Path(folder, "entries.so").rename(path)
    return path


@functools.cache
def libraries() -> list[tuple[list[Tactic], Future[Path]]]:
    """A future remembers a failure, so no cell compiles again."""
    variants = [[t for t in TACTICS if t.persistent == persistent] for persistent in (False, True)]
    parts = [variant[i::PARTS] for variant in variants for i in range(PARTS)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [(part, pool.submit(library, part)) for part in parts]


@functools.cache
def kernels() -> dict[Tactic, Callable[..., int]]:
    loaded = [(part, ctypes.CDLL(future.result())) for part, future in libraries()]
    found = {t: functions[t.name] for part, functions in loaded for t in part}
    for function in found.values():
        function.argtypes = [ctypes.c_void_p] * 12 + [ctypes.c_int] * 6
    return found
