"""The Blackwell loop has not been run on hardware, so each kernel proves itself before its use."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from moefp8.core.checks import FP8
from moefp8.core.constants import blocks
from moefp8.core.formats import FP8Tensor
from moefp8.kernels.config.arguments import CONTIGUOUS, Problem
from moefp8.kernels.config.spec import GemmSpec, Spec
from moefp8.kernels.runtime import cache, launch, support
from moefp8.kernels.tuning.heuristics import WITNESS

# Every token tile gets an odd count and a short last tile, in either block's half.
SIZES = (1, 0, 300, 77, 9)
SPARE_ROWS = 5  # after the last expert's, which must not be written
N, K = 328, 1168  # three tiles of weights; more steps than there are stages or buffers
BLOCKS = 4  # so few that each takes several tiles
UNWRITTEN = 2.0**-10  # which no sum of the products below can be
ADVICE = (
    f"Unset {support.SWITCH} to use the portable loop, and please send the report of "
    "`moefp8 check` to moefp8's maintainers."
)


def check(spec: GemmSpec, device: torch.device) -> None:
    """Raise, now and on every later call, if this is a Blackwell kernel that is wrong here."""
    if spec.loop == "blackwell" and (flaw := flaw_of(spec, device)):
        raise RuntimeError(f"{spec} failed its first-use check on {device}: {flaw}. {ADVICE}")


def preload(specs: Iterable[Spec], device: torch.device) -> None:
    """Do now all that these kernels' first use would: compile, load and check."""
    arch = support.path(device).arch
    for spec in (spec for spec in specs if support.has_kernel(spec, arch)):
        cache.load(spec, arch)
        if isinstance(spec, GemmSpec):
            check(spec, device)


@functools.cache
def flaw_of(spec: GemmSpec, device: torch.device) -> str | None:
    """How the kernel differs from the portable loop. An error that is no verdict is not kept."""
    if _is_capturing(device):
        raise RuntimeError(
            f"{spec} is checked at its first use, which cannot be done while a CUDA graph is being "
            "captured. Make the same call once before the capture."
        )
    generator = torch.Generator().manual_seed(0)
    rows = sum(SIZES) + SPARE_ROWS
    a = exact_operand((rows, K), (rows, blocks(K)), generator, device)
    b = exact_operand((len(SIZES), N, K), (len(SIZES), blocks(N), blocks(K)), generator, device)
    ends = torch.tensor(SIZES, device="cpu").cumsum(0).to(device, torch.int32)
    expected = _result(WITNESS, a, b, ends)
    try:
        got = _result(spec, a, b, ends)
    except torch.AcceleratorError as error:
        return f"it stopped with {str(error).splitlines()[0]!r}, which ends this process's GPU work"
    wrong = int((got != expected.to(got.dtype)).sum())
    return f"{wrong} of {got.numel()} values differ from the portable loop's" if wrong else None


def exact_operand(
    shape: tuple[int, ...],
    scale_shape: tuple[int, ...],
    generator: torch.Generator,
    device: torch.device,
) -> FP8Tensor:
    """Small integers and powers of two, whose products add up exactly in any order."""
    data = torch.randint(-4, 5, shape, generator=generator, device="cpu")
    powers = torch.randint(-2, 2, scale_shape, generator=generator, device="cpu")
    return FP8Tensor(data.float().to(FP8).to(device), powers.float().exp2().to(device))


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _result(spec: GemmSpec, a: FP8Tensor, b: FP8Tensor, ends: Tensor) -> Tensor:
    rows = len(a.data)
    out = torch.full((rows, N), UNWRITTEN, dtype=getattr(torch, spec.out), device=ends.device)
    problem = Problem(
        layout=CONTIGUOUS,
        experts=len(SIZES),
        m=rows,
        n=N,
        k=K,
        blocks=BLOCKS,
        streamed=False,
        early=False,
        sizes=ends.data_ptr(),
    )
    launch.one(ends.device, spec, problem, launch.matrix(*a), launch.matrix(*b), launch.matrix(out))
    return out.cpu()
