"""Each tile and multicast choice, forced, in each layout."""

import pytest
import torch
from helpers import Guarded, random_activations, random_weights
from launches import check_product, operands
from variants import PLAIN, forced, name

from moefp8 import kernels

pytestmark = pytest.mark.gpu
# (blocks, counted): a few blocks take many tiles each, and so go round the ring of stages.
GRIDS = [(132, False), (4, False), (6, True)]
RAGGED = [0, 1, 127, 129, 0, 0, 255, 64, 65, 385, 16, 0]
# (N, K): odd and even tile counts, ragged in both, and one stage in all.
WIDTHS = [(768, 640), (512, 128), (328, 200), (1155, 1168)]


def check_every_width(spec, layout, sizes):
    for i, (n, k) in enumerate(WIDTHS):
        for exact in (True, False):
            a, b, real = operands(layout, sizes, n, k, exact, spare=70 * exact)
            dtype = getattr(torch, spec.out)
            guarded = Guarded(*real.shape, n, dtype=dtype, device="cuda", columns=16 - n % 8)
            choice = forced(spec, *GRIDS[(i + exact) % len(GRIDS)])
            check_product(layout, a, b, sizes, real, guarded, choice, exact)


@pytest.mark.parametrize("spec", PLAIN, ids=name)
def test_dense(spec):
    for m in (1, 3 * spec.tile_m - 3, 18 * spec.tile_m + 1):
        check_every_width(spec, "dense", [m])


@pytest.mark.parametrize("spec", PLAIN, ids=name)
def test_contiguous(spec):
    check_every_width(spec, "contiguous", RAGGED)


@pytest.mark.parametrize("spec", PLAIN, ids=name)
def test_masked(spec):
    check_every_width(spec, "masked", [0, 1, 300, 129, 0, 64, 257])


@pytest.mark.parametrize("spec", [spec for spec in PLAIN if spec.takes_labels], ids=name)
def test_labelled(spec):
    check_every_width(spec, "labelled", RAGGED)


@pytest.mark.parametrize(
    "spec", [s for s in PLAIN if s.out == "bfloat16" and s.tile_n == 256], ids=name
)
def test_impossible_sizes_stay_inside_the_tensors(spec):
    sizes = torch.tensor([-5, 2**31 - 1, 40, -(2**31), 900], dtype=torch.int32, device="cuda")
    b = random_weights(5, 256, 256, device="cuda")
    guarded = Guarded(200, 256, device="cuda")
    a = random_activations(200, 256, device="cuda")
    kernels.grouped_gemm(a, b, sizes, guarded.out, forced(spec))
    assert guarded.intact() and guarded.out.isfinite().all()

    guarded = Guarded(5, 50, 256, device="cuda")
    a = random_activations(5, 50, 256, device="cuda")
    kernels.masked_gemm(a, b, sizes, guarded.out, 50, forced(spec))
    written = torch.arange(50, device="cuda") < sizes[:, None]
    assert guarded.intact() and torch.equal(guarded.out.isfinite().all(-1), written)


def test_more_experts_than_the_schedulers_window():
    sizes = torch.randint(0, 4, (700,)).tolist()
    sizes[200:520] = [0] * 320
    a, b, real = operands("contiguous", sizes, 256, 128, exact=True)
    guarded = Guarded(*real.shape, 256, device="cuda")
    check_product("contiguous", a, b, sizes, real, guarded, None, exact=True)
