"""The launch that the dense, contiguous and masked GEMMs share."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from moefp8.core.formats import FP8Tensor
from moefp8.kernels import first_use
from moefp8.kernels.config.arguments import DENSE, LABELLED
from moefp8.kernels.runtime import card, launch, memory, support
from moefp8.kernels.tuning import heuristics
from moefp8.kernels.tuning.heuristics import Choice, Shape


def multiply(
    layout: int,
    a: FP8Tensor,
    b: FP8Tensor,
    out: Tensor,
    shape: Shape,
    choice: Choice | None,
    sizes: Tensor | None = None,
    real_rows: Callable[[], Tensor] | None = None,
    early: bool = False,
) -> None:
    """Write a @ b.T to `out`.

    `choice` overrides the heuristic and skips the first-use check, for tests and sweeps.
    `real_rows` gives the mask of the rows to write, and is needed only for an unusual `out`.
    """
    if 0 in (out.numel(), shape.experts):
        return
    m, k = a.data.shape[-2:]
    launch.check_index("a", "rows or channels", max(m, k))
    launch.check_index("out", "tiles", out.numel() // 512)
    launch.check_index("b", "rows", shape.n)
    with storable(out, real_rows, directly=k > 0) as result:
        if k:
            _launch(layout, a, b, result, shape, choice, sizes, early)
        else:
            result.zero_()


@contextlib.contextmanager
def storable(
    out: Tensor, real_rows: Callable[[], Tensor] | None, directly: bool = True
) -> Iterator[Tensor]:
    """`out`, or a stand-in whose real rows then go there."""
    # TMA stores whole 16 bytes, even across the end of a row.
    whole = out.shape[-1] * out.element_size() % memory.ALIGNMENT == 0
    if directly and whole and memory.is_addressable(out):
        yield out
        return
    result = memory.empty_addressable(out, out.dtype)
    yield result
    out.copy_(result if real_rows is None else result.where(real_rows()[..., None], out))


def choose(layout: int, shape: Shape, out: Tensor) -> Choice:
    device, name = out.device, launch.FLOAT_NAMES[out.dtype]
    gpu, loop = card.of(device), support.path(device).loop
    if layout == LABELLED:
        choice = heuristics.choose_labelled(shape, name, gpu, loop)
    else:
        choice = heuristics.choose(shape, name, gpu, loop=loop)
    first_use.check(choice.spec, device)
    return choice


def _launch(
    layout: int,
    a: FP8Tensor,
    b: FP8Tensor,
    out: Tensor,
    shape: Shape,
    choice: Choice | None,
    sizes: Tensor | None,
    early: bool,
) -> None:
    m, k = a.data.shape[-2:]
    choice = choice or choose(layout, shape, out)
    # Temporaries stay referenced until the launch, so that no other thread is given their memory.
    tokens, weights = memory.addressable(a.data), memory.addressable(b.data)
    sizes = None if sizes is None else sizes.contiguous()
    counter = out.new_zeros(1, dtype=torch.int32) if choice.counted else None
    addresses = (0 if t is None else t.data_ptr() for t in (sizes, counter))
    problem = choice.problem(layout, shape.experts, m, shape.n, k, *addresses)
    if early and weights is b.data and counter is None:
        problem = problem._replace(early=True)
    operands = launch.matrix(tokens, a.scale), launch.matrix(weights, b.scale), launch.matrix(out)
    launch.one(out.device, choice.spec, problem, *operands)


def gemm(
    a: FP8Tensor, b: FP8Tensor, out: Tensor, choice: Choice | None = None, early: bool = False
) -> None:
    (m, k), n = a.data.shape, b.data.shape[0]
    multiply(DENSE, a, b, out, Shape(1, m, m, n, k), choice, early=early)
