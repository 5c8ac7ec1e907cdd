"""One GEMM kernel, forced, on ragged and odd problems in every layout, against the PyTorch twin."""

import functools
import hashlib
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from moefp8 import kernels, quantize, quantize_weight, reference
from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.core.formats import FP8Tensor
from moefp8.diagnostics.selftest import worst_row
from moefp8.kernels import first_use
from moefp8.kernels.config.spec import GemmSpec
from moefp8.kernels.runtime import launch
from moefp8.kernels.tuning.heuristics import Choice

RAGGED = (0, 1, 127, 129, 0, 0, 255, 64, 65, 385, 16, 0)
# (N, K): even and odd tile counts, a single tile of a single step, and ragged in both.
WIDTHS = ((768, 640), (128, 128), (328, 200), (1160, 1168))
BOUNDS = {"bfloat16": 6e-3, "float16": 2.5e-3, "float32": 2e-3}  # on a row's relative error
MARGIN = 8  # rows and columns around the result, which must stay unwritten
LABEL_ROWS = 128
FP8_NAN = 0x7F


class Case(NamedTuple):
    layout: str
    sizes: tuple[int, ...]
    n: int
    k: int
    exact: bool  # the operands' products add up exactly, so every bit is known


class Outcome(NamedTuple):
    cases: int
    flaws: list[str]
    bits: str  # a digest of one inexact result, on which all of a loop's tiles must agree


def cases(spec: GemmSpec) -> list[Case]:
    layouts = [
        ("dense", (1,)),
        ("dense", (17 * spec.tile_m - 3,)),  # into a second band of tiles
        ("contiguous", RAGGED),
        ("masked", (0, 1, 300, 129, 0, 64, 257)),
        *[("labelled", RAGGED)] * spec.takes_labels,
    ]
    every = itertools.product(layouts, WIDTHS, (True, False))
    return [Case(layout, sizes, n, k, exact) for (layout, sizes), (n, k), exact in every]


def examine(spec: GemmSpec, device: torch.device) -> Outcome:
    # A few blocks take many tiles each, and so go round the rings of stages and buffers.
    grids = (launch.multiprocessors(device) // 2 * 2, False), (4, False), (6, True)
    flaws, digest = [], ""
    for case, (grid, counted) in zip(cases(spec), itertools.cycle(grids)):
        where = f"in {case} on {grid} blocks"
        try:
            got, flaw = _run(case, Choice(spec, grid, counted, streamed=counted), device)
        except Exception as error:
            error.add_note(where)
            raise
        if flaw:
            flaws.append(f"{flaw}, {where}")
        if case.layout == "contiguous" and not case.exact:
            digest = hashlib.sha256(digest.encode() + _bytes(got)).hexdigest()[:8]
    if spec.loop == "blackwell" and (flaw := first_use.flaw_of(spec, device)):
        flaws.append(f"{flaw}, in the first-use check")
    return Outcome(len(cases(spec)), flaws, digest)


def _bytes(t: Tensor) -> bytes:
    return t.contiguous().view(torch.uint8).numpy().tobytes()


def _owners(case: Case) -> Tensor:
    """Each row's expert, or -1."""
    if case.layout == "masked":
        capacity = max(case.sizes) + MARGIN
        return torch.tensor([[e] * s + [-1] * (capacity - s) for e, s in enumerate(case.sizes)])
    unit = LABEL_ROWS if case.layout == "labelled" else 1
    owners = [owner for e, s in enumerate(case.sizes) for owner in [e] * s + [-1] * (-s % unit)]
    return torch.tensor(owners + [-1] * (case.layout != "dense") * (LABEL_ROWS + MARGIN))


@functools.cache
def _problem(case: Case) -> tuple[FP8Tensor, FP8Tensor, Tensor]:
    """The operands and the twin's real rows, on the CPU. Other rows and their scales are NaN."""
    real = _owners(case) >= 0
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    experts, steps = len(case.sizes), blocks(case.k)
    a_shape, b_shape = (*real.shape, case.k), (experts, case.n, case.k)
    if case.exact:
        a = first_use.exact_operand(a_shape, (*real.shape, steps), generator, cpu)
        b = first_use.exact_operand(b_shape, (experts, blocks(case.n), steps), generator, cpu)
    else:
        a = quantize(torch.randn(a_shape, generator=generator))
        b = quantize_weight(torch.randn(b_shape, generator=generator) / SCALE_BLOCK)
    a.data.view(torch.uint8)[~real] = FP8_NAN
    a.scale[~real] = torch.nan
    expected, ends = torch.empty(sum(case.sizes), case.n), torch.tensor(case.sizes).cumsum(0)
    reference.grouped_gemm(a.at(real), b, ends, expected)
    return a, b, expected


def _multiply(
    case: Case, a: FP8Tensor, b: FP8Tensor, owners: Tensor, out: Tensor, choice: Choice
) -> None:
    a, b = (FP8Tensor(data.to(out.device), scale.to(out.device)) for data, scale in (a, b))
    sizes = torch.tensor(case.sizes, dtype=torch.int32, device=out.device)
    if case.layout == "dense":
        kernels.gemm(a, b.at(0), out, choice)
    elif case.layout == "contiguous":
        kernels.grouped_gemm(a, b, sizes.cumsum(0).int(), out, choice)
    elif case.layout == "masked":
        kernels.masked_gemm(a, b, sizes, out, max(case.sizes), choice)
    else:
        kernels.labelled_gemm(a, b, owners.to(sizes), out, choice)


def _run(case: Case, choice: Choice, device: torch.device) -> tuple[Tensor, str | None]:
    """The real rows of the result, and what is wrong with it."""
    owners, spec = _owners(case), choice.spec
    real, dtype = owners >= 0, getattr(torch, spec.out)
    a, b, expected = _problem(case)
    padded = (*real.shape[:-1], real.shape[-1] + 2 * MARGIN, case.n + 2 * MARGIN)
    # Finite, since a stray store from a row of no expert would be NaN.
    frame = torch.full(padded, first_use.UNWRITTEN, dtype=dtype, device=device)
    inside = ..., slice(MARGIN, -MARGIN), slice(MARGIN, -MARGIN)
    _multiply(case, a, b, owners, frame[inside], choice)

    frame = frame.cpu()
    got = frame[inside][real]
    frame[inside][real] = first_use.UNWRITTEN
    if strays := int((frame != first_use.UNWRITTEN).sum()):
        return got, f"{strays} values were written outside the result"
    if case.exact and len(wrong := (got != expected.to(dtype)).nonzero()):
        return got, f"{len(wrong)} of {got.numel()} values are wrong, first at {wrong[0].tolist()}"
    if (error := worst_row(got, expected)) > BOUNDS[spec.out]:
        return got, f"the worst row is {error:.2%} from the twin"
    return got, None
