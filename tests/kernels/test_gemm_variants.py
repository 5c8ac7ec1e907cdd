"""Each tile and multicast choice, forced, in each layout."""

import pytest
import torch
from helpers import GEMM_BOUND, Guarded, ends_of, random_activations, random_weights, row_error
from variants import PLAIN, forced, name

from moefp8 import kernels, reference
from moefp8.kernels.spec import WIDE

pytestmark = pytest.mark.gpu
every_variant = pytest.mark.parametrize("spec", PLAIN, ids=name)
# (blocks, counted): a few blocks take many tiles each, and so go round the ring of stages.
GRIDS = [(132, False), (4, False), (6, True)]
RAGGED = [0, 1, 127, 129, 0, 0, 255, 64, 65, 385, 16, 0]
# (N, K): odd and even tile counts, ragged in both, and one stage in all.
WIDTHS = [(768, 640), (512, 128), (328, 200), (1155, 1168)]


def check(guarded, expected, real, exact):
    out = guarded.out
    assert guarded.intact() and out[~real].isnan().all()
    if exact:
        assert torch.equal(out[real], expected[real].to(out.dtype))
    else:
        assert row_error(out[real], expected[real]) < GEMM_BOUND[out.dtype]


def cases(spec, lead, groups):
    """Yields operands, a guarded output, a Choice, and whether the result must be exact."""
    for i, (n, k) in enumerate(WIDTHS):
        for exact in (True, False):
            a = random_activations(*lead, k, device="cuda", integers=exact)
            b = random_weights(*groups, n, k, device="cuda", integers=exact)
            dtype = getattr(torch, spec.out)
            guarded = Guarded(*lead, n, dtype=dtype, device="cuda", columns=16 - n % 8)
            yield a, b, guarded, forced(spec, *GRIDS[(i + exact) % len(GRIDS)]), exact


def spoil(a, real):
    a.data.view(torch.uint8)[~real] = 0x7F
    a.scale[~real] = torch.nan


def nans(guarded):
    return torch.full(guarded.out.shape, torch.nan, device="cuda")


@every_variant
def test_dense(spec):
    for m in (1, 3 * spec.tile_m - 3, 18 * spec.tile_m + 1):
        for a, b, guarded, choice, exact in cases(spec, (m,), ()):
            kernels.gemm(a, b, guarded.out, choice)
            check(guarded, reference.gemm(a, b), a.scale[:, 0] > 0, exact)


@every_variant
def test_contiguous(spec):
    ends = ends_of(RAGGED, "cuda")
    real = torch.arange(sum(RAGGED) + 70, device="cuda") < sum(RAGGED)
    for a, b, guarded, choice, exact in cases(spec, real.shape, ends.shape):
        spoil(a, real)
        kernels.grouped_gemm(a, b, ends, guarded.out, choice)
        reference.grouped_gemm(a, b, ends, expected := nans(guarded))
        check(guarded, expected, real, exact)


@every_variant
def test_masked(spec):
    counts = torch.tensor([0, 1, 300, 129, 0, 64, 257], dtype=torch.int32, device="cuda")
    real = torch.arange(300, device="cuda") < counts[:, None]
    for a, b, guarded, choice, exact in cases(spec, real.shape, counts.shape):
        spoil(a, real)
        kernels.masked_gemm(a, b, counts, guarded.out, 100, choice)
        reference.masked_gemm(a, b, counts, expected := nans(guarded))
        check(guarded, expected, real, exact)


@pytest.mark.parametrize("spec", [spec for spec in PLAIN if spec.tile_m == WIDE], ids=name)
def test_labelled(spec):
    labels = [label for e, size in enumerate(RAGGED) for label in [e] * size + [-1] * (-size % 128)]
    labels = torch.tensor(labels + [-1] * 300, dtype=torch.int32, device="cuda")
    real = labels >= 0
    for a, b, guarded, choice, exact in cases(spec, real.shape, (len(RAGGED),)):
        spoil(a, real)
        kernels.labelled_gemm(a, b, labels, guarded.out, choice)
        packed, expected = (a.data[real], a.scale[real]), nans(guarded)
        reference.grouped_gemm(packed, b, ends_of(RAGGED), rows := expected[real])
        expected[real] = rows
        check(guarded, expected, real, exact)


@pytest.mark.parametrize("spec", [s for s in PLAIN if s.out == "bfloat16" and s.tile_n == 256], ids=name)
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
    counts = sizes.clamp(0, 50)
    reference.masked_gemm(a, b, counts, expected := nans(guarded))
    check(guarded, expected, torch.arange(50, device="cuda") < counts[:, None], exact=False)


def test_more_experts_than_the_schedulers_window():
    sizes = torch.randint(0, 4, (700,)).tolist()
    sizes[200:520] = [0] * 320
    ends = ends_of(sizes, "cuda")
    a = random_activations(sum(sizes), 128, device="cuda", integers=True)
    b = random_weights(700, 256, 128, device="cuda", integers=True)
    guarded = Guarded(sum(sizes), 256, device="cuda")
    kernels.grouped_gemm(a, b, ends, guarded.out)
    reference.grouped_gemm(a, b, ends, expected := nans(guarded))
    check(guarded, expected, a.scale[:, 0] > 0, exact=True)
