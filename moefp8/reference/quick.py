"""The expert layer for a few tokens on a CPU. `layer.experts` specifies it, and this is quicker.

With few tokens the time goes on the weights, and PyTorch passes over each six times to widen and
scale it. `quick.c` reads it once. All that lies between the products is done once for all experts.
Only the order of the float32 arithmetic differs from the specification.
"""

import ctypes
import functools
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.constants import blocks
from moefp8.core.experts import Experts
from moefp8.core.formats import BLOCK_FP8, Weight
from moefp8.core.formats.fp8 import dequantize
from moefp8.reference.layer import activated, finished, operand

MOST_TOKENS = 8  # with more, it pays to widen a weight once for all of them
# The first of these that the compiler takes. OpenMP shares PyTorch's threads.
FLAGS = (("-march=native", "-fopenmp"), ("-fopenmp",), ("-fopenmp-simd",))


def suits(x: Tensor, layer: Experts) -> bool:
    if not x.is_cpu or len(x) > MOST_TOKENS or layer.batch_invariant:
        return False
    if layer.format != BLOCK_FP8:
        return False
    experts, hidden, inter = layer.down.data.shape
    # quick.c trusts these shapes, and a user can put any tensor in a parameter's place.
    for (data, scale), parts, n, k in (
        (layer.gate_up, layer.parts, inter, x.shape[1]),
        (layer.down, 1, hidden, inter),
    ):
        shapes = (experts, parts * n, k), (experts, parts * blocks(n), blocks(k))
        if (data.shape, scale.shape) != shapes or not data[0].is_contiguous():
            return False
    return kernel(FLAGS) is not None


def experts(x: Tensor, ids: Tensor, gates: Tensor, layer: Experts) -> Tensor:
    """For x [T, H], and ids and gates [T, top_k]."""
    known = (ids >= 0) & (ids < len(layer.down.data))
    rows = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.bfloat16)
    owner, order = ids[known].long().sort(stable=True)
    if len(owner):
        token, slot = known.nonzero()[order].T
        parts = products(_rounded(x, layer)[token], layer.gate_up, owner, layer.parts)
        h = _rounded(activated(layer, parts, owner), layer)
        rows[token, slot] = products(h, layer.down, owner, 1)[0].bfloat16()
    weighted = finished(layer, rows, torch.where(known, ids, 0)) * gates[..., None].float()
    return torch.where(known[..., None], weighted, 0).sum(1).to(x.dtype)


def _rounded(x: Tensor, layer: Experts) -> Tensor:
    rows = operand(x, layer)
    return rows.float() if isinstance(rows, Tensor) else dequantize(*rows)


def products(x: Tensor, weight: Weight, owner: Tensor, parts: int) -> list[Tensor]:
    """Each float32 row of x times each of its owner's `parts` matrices. `owner` is sorted."""
    data, scale = weight
    n, k = data.shape[1] // parts, data.shape[2]
    used, sizes = owner.unique_consecutive(return_counts=True)
    if not data.is_contiguous():  # as the slots of offloaded experts are not
        data, scale, used = data[used], scale[used], torch.arange(len(used), device="cpu")
    out = x.new_empty(len(x), parts, n)
    tensors = x.contiguous(), data, scale.contiguous(), used, F.pad(sizes.cumsum(0), (1, 0)), out
    function = kernel(FLAGS)
    assert function is not None
    function(*map(Tensor.data_ptr, tensors), len(used), parts, n, k, torch.get_num_threads())
    return list(out.unbind(1))


@functools.cache
def kernel(choices: Sequence[Sequence[str]]) -> Callable[..., None] | None:
    """Built anew by each process, in under a second, so it always suits this processor."""
    source = Path(__file__).with_suffix(".c")
    for flags in choices:
        try:
            with tempfile.TemporaryDirectory() as folder:
                library = Path(folder, "quick.so")
                command = ["cc", "-O3", "-shared", "-fPIC", *flags, str(source), "-o", str(library)]
                subprocess.run(command, check=True, capture_output=True, text=True)
                function = ctypes.CDLL(str(library)).products
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            continue
        function.argtypes, function.restype = [ctypes.c_void_p] * 6 + [ctypes.c_int64] * 5, None
        return function
    warnings.warn(
        f"moefp8 decodes several times more slowly on a CPU without a C compiler (cc): {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
    return None
