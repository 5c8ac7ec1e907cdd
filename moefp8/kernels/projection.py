"""A few tokens times float weights, in one launch."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from moefp8.core.constants import ceil_div
from moefp8.core.projection import Fused, Linear
from moefp8.kernels.config import arguments, projection
from moefp8.kernels.config.arguments import Projection
from moefp8.kernels.config.spec import OVER_HALF, VECTOR, ProjectSpec
from moefp8.kernels.extras import curve_of
from moefp8.kernels.runtime import launch, memory, support
from moefp8.kernels.tuning import projection_choice
from moefp8.kernels.tuning.projection_choice import ProjectionChoice


def empty_projections(x: Tensor, linears: Sequence[Linear], fused: Fused) -> list[Tensor]:
    results = [
        x.new_empty((x.shape[0], own.weight.shape[0]), dtype=torch.float32 if own.wide else x.dtype)
        for own in linears
    ]
    return results if fused.norm is None else [*results, x.new_empty(x.shape)]


def _suits(x: Tensor, linears: Sequence[Linear], fused: Fused) -> bool:
    """The kernel reads by address alone. Whatever else comes, the twin computes or refuses."""
    (tokens, k), rows = x.shape, len(linears[0].weight)
    if not (0 < tokens <= projection.TOKENS and len(linears) <= projection.PARTS and k):
        return False
    if k % VECTOR or x.element_size() != 2 or support.path(x.device).loop != "hopper":
        return False
    norm = None if fused.norm is None else fused.norm.weight
    if linears[0].wide and not (fused.gate is fused.residual is None):
        return False
    aligned = [(x, x.shape), (fused.up, x.shape), (norm, (k,))]
    aligned += [(own.weight, (max(1, len(own.weight)), k)) for own in linears]
    others: list = [(fused.gate, (tokens, 1)), (fused.residual, (tokens, rows))]
    others += [(own.bias, own.weight.shape[:1]) for own in linears]
    return (
        (norm is None or fused.up is None)
        and all(t is None or memory.is_addressable(t) for t, _ in aligned)
        and all(
            t is None or (t.shape, t.dtype, t.device, t.stride(-1)) == (shape, x.dtype, x.device, 1)
            for t, shape in aligned + others
        )
    )


def _rows(t: Tensor | None) -> tuple[int, int]:
    return (0, 0) if t is None else (t.data_ptr(), t.stride(0) * t.element_size())


def project(
    x: Tensor, linears: Sequence[Linear], fused: Fused, choice: ProjectionChoice | None = None
) -> list[Tensor] | None:
    """None if the kernel does not take this case. `choice` overrides the heuristic, for tests."""
    if not _suits(x, linears, fused):
        return None
    (tokens, k), normed = x.shape, fused.norm is not None
    counts = (ceil_div(len(own.weight), projection.ROWS) for own in linears)
    *firsts, strips = itertools.accumulate(counts, initial=0)
    sms = launch.multiprocessors(x.device)
    if not (choice := choice or projection_choice.choose(tokens, k, strips, normed, sms)):
        return None
    results = empty_projections(x, linears, fused)
    team_shift = (projection.WARPS // tokens).bit_length() - 1
    # Blocks that start early would otherwise go in twos to the multiprocessors that are free first.
    size = max(OVER_HALF, projection.offsets(choice.stages, tokens, k, normed).end)
    operands = (word for t in (x, fused.up, fused.gate, fused.residual) for word in _rows(t))
    job = Projection(tokens, k, strips, *choice, team_shift, size, *operands)
    if (norm := fused.norm) is not None:
        job = job._replace(norm=norm.weight.data_ptr(), normed=results[-1].data_ptr())
        job = job._replace(rounded=norm.rounded, inverse_k=1 / k)
        job = job._replace(eps=float(norm.eps), offset=float(norm.offset))
    parts = [
        arguments.Linear(
            first,
            len(own.weight),
            launch.FLOAT_CODES[out.dtype],
            *_rows(own.weight),
            _rows(own.bias)[0],
            out.data_ptr(),
        )
        for first, own, out in zip(firsts, linears, results, strict=False)
    ]
    parts += [arguments.Linear(strips)] * (projection.PARTS - len(parts))
    spec = ProjectSpec(launch.FLOAT_NAMES[x.dtype])
    launch.one(x.device, spec, job, curve_of(fused.activation), *parts)
    return results
