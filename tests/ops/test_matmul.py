import math

import pytest
import torch
from formulas import grouped_product, product
from helpers import (
    FLOATS,
    GEMM_BOUND,
    LAYOUTS,
    Guarded,
    ends_of,
    laid_out,
    random_activations,
    random_weights,
    row_error,
    same_bits,
)

from moefp8 import gemm, grouped_gemm, masked_gemm, quantize, quantize_weight

kinds = pytest.mark.parametrize("integers", [False, True], ids=["random", "integers"])


def operands(a_shape, b_shape, device, integers=True):
    return (
        random_activations(*a_shape, device=device, integers=integers),
        random_weights(*b_shape, device=device, integers=integers),
    )


def assert_product(got, expected, integers=True):
    if integers:
        assert torch.equal(got, expected.to(got.dtype))
    else:
        assert row_error(got, expected) < GEMM_BOUND[got.dtype]


def spoil(a, rows):
    a.data.view(torch.uint8)[rows] = 0x7F  # NaN
    a.scale[rows] = math.nan


def assert_masked(out, expected, counts, integers=True):
    real = torch.arange(out.shape[1], device=out.device) < counts[:, None]
    assert_product(out[real], expected[real], integers)
    assert out[~real].isnan().all()


@kinds
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("m, n, k", [(1, 128, 128), (7, 576, 200), (129, 385, 640), (300, 70, 33)])
def test_gemm(device, m, n, k, dtype, integers):
    a, b = operands((m, k), (n, k), device, integers)
    guarded = Guarded(m, n, dtype=dtype, device=device)
    assert gemm(a, b, out=guarded.out) is guarded.out
    assert_product(guarded.out, product(a, b), integers)
    assert guarded.intact()


@pytest.mark.parametrize("m, n, k", [(0, 8, 16), (8, 0, 16), (8, 16, 0), (1, 1, 1), (3, 2, 4096)])
def test_degenerate_sizes_and_plain_pairs(device, m, n, k):
    a, b = operands((m, k), (n, k), device)
    got = gemm(tuple(a), list(b))
    assert got.dtype == torch.bfloat16
    assert_product(got, product(a, b))


def test_gemm_is_near_the_float_product(device):
    x, w = torch.randn(9, 512, device=device), torch.randn(256, 512, device=device)
    assert row_error(gemm(quantize(x), quantize_weight(w)), x.double() @ w.double().T) < 0.05


@kinds
@pytest.mark.parametrize(
    "sizes", [[1, 127, 129, 0, 255], [0, 0, 5, 0, 0, 70, 0], [0, 300, 0], [0, 0], [1] * 40, [384]]
)
@pytest.mark.parametrize("n, k", [(384, 256), (576, 200)])
def test_grouped_gemm_skips_the_rows_past_the_last_end(device, sizes, n, k, integers):
    rows = sum(sizes)
    a, b = operands((rows + 9, k), (len(sizes), n, k), device, integers)
    spoil(a, slice(rows, None))
    guarded = Guarded(rows + 9, n, device=device)
    got = grouped_gemm(a, b, ends_of(sizes, device), out=guarded.out)
    assert_product(got[:rows], grouped_product(a, b, sizes), integers)
    assert got[rows:].isnan().all()
    assert guarded.intact()


@kinds
@pytest.mark.parametrize("capacity", [1, 7, 40, 300])
@pytest.mark.parametrize("n, k", [(384, 256), (576, 200)])
def test_masked_gemm_skips_the_rows_past_each_count(device, capacity, n, k, integers):
    sizes = [0, capacity, 1, 0, 0, capacity // 2, capacity - 1, 0]
    a, b = operands((8, capacity, k), (8, n, k), device, integers)
    for e, size in enumerate(sizes):
        spoil(a, (e, slice(size, None)))
    counts = torch.tensor(sizes, dtype=torch.int32, device=device)
    guarded = Guarded(8, capacity, n, device=device)
    masked_gemm(a, b, counts, out=guarded.out)
    assert_masked(guarded.out, product(a, b), counts, integers)
    assert guarded.intact()


def test_expected_rows_changes_nothing(device):
    a, b = operands((3, 200, 256), (3, 256, 256), device, integers=False)
    counts = torch.tensor([200, 3, 77], dtype=torch.int32, device=device)
    first, *others = (
        masked_gemm(a, b, counts, expected_rows=hint, out=Guarded(3, 200, 256, device=device).out)
        for hint in (None, 0, 1, 30, 100_000)
    )
    assert all(same_bits(first, other) for other in others)


def test_no_rows(device):
    zeros = torch.zeros(2, dtype=torch.int32, device=device)
    assert grouped_gemm(*operands((0, 64), (2, 32, 64), device), zeros).shape == (0, 32)
    assert masked_gemm(*operands((2, 0, 64), (2, 32, 64), device), zeros).shape == (2, 0, 32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", ["a", "a_scale", "b", "b_scale", "sizes", "out"])
def test_any_strides(device, layout, which):
    def lay(name, t):
        return laid_out(t, layout) if name == which else t

    def blank(*shape):
        return lay("out", torch.full(shape, math.nan, device=device))

    a, b = operands((3, 40, 272), (3, 200, 272), device)
    flat = [t.flatten(0, 1) for t in a]
    dense, grouped = product(flat, (b[0][1], b[1][1])), grouped_product(flat, b, [70, 0, 41])
    counts = torch.tensor([40, 0, 9], dtype=torch.int32, device=device)
    masked = product(a, b)
    a, flat = ((lay("a", data), lay("a_scale", scale)) for data, scale in (a, flat))
    b = lay("b", b.data), lay("b_scale", b.scale)

    assert_product(gemm(flat, (b[0][1], b[1][1]), out=blank(120, 200)), dense)
    got = grouped_gemm(flat, b, lay("sizes", ends_of([70, 0, 41], device)), out=blank(120, 200))
    assert_product(got[:111], grouped)
    assert got[111:].isnan().all()
    assert_masked(masked_gemm(a, b, lay("sizes", counts), out=blank(3, 40, 200)), masked, counts)


def test_broadcast_scales_and_weights(device):
    a, b = operands((50, 256), (1, 256, 256), device)
    a = a.data, a.scale[:1, :1].expand(50, 2)
    b = b.data.expand(3, 256, 256), b.scale[:, :1, :1].expand(3, 2, 2)
    sizes = [20, 1, 29]
    assert_product(grouped_gemm(a, b, ends_of(sizes, device)), grouped_product(a, b, sizes))


def test_a_nan_row_spoils_no_other(device):
    a, b = operands((40, 256), (2, 128, 256), device)
    expected = grouped_product(a, b, [20, 20])
    spoil(a, 20)
    got = grouped_gemm(a, b, ends_of([20, 20], device))
    assert got[20].isnan().all()
    got[20] = expected[20]
    assert_product(got, expected)


IMPOSSIBLE_ENDS = [[30, 10, 40], [10, 20, 41], [-5, 20, 40], [2**31 - 1, -(2**31), 2**31 - 1]]


@pytest.mark.parametrize("ends", IMPOSSIBLE_ENDS)
def test_the_pytorch_path_refuses_impossible_ends(ends):
    a, b = operands((40, 128), (3, 128, 128), "cpu")
    with pytest.raises(ValueError, match="ends must"):
        grouped_gemm(a, b, torch.tensor(ends, dtype=torch.int32))


@pytest.mark.parametrize("counts", [[8, 1], [-1, 1]])
def test_the_pytorch_path_refuses_impossible_counts(counts):
    a, b = operands((2, 7, 128), (2, 128, 128), "cpu")
    with pytest.raises(ValueError, match="counts must"):
        masked_gemm(a, b, torch.tensor(counts, dtype=torch.int32))


@pytest.mark.gpu
@pytest.mark.parametrize("ends", IMPOSSIBLE_ENDS)
def test_the_kernels_stay_inside_with_impossible_ends(ends):
    a, b = operands((40, 128), (3, 128, 128), "cuda")
    guarded = Guarded(40, 128, dtype=torch.float32, device="cuda", rows=256)
    got = grouped_gemm(a, b, torch.tensor(ends, dtype=torch.int32, device="cuda"), out=guarded.out)
    assert guarded.intact()
    by_some_expert = (got == product(a, b)).any(0)
    assert (by_some_expert | got.isnan()).all()
    assert by_some_expert[:10].all()


@pytest.mark.gpu
def test_the_kernels_clamp_impossible_counts():
    a, b = operands((5, 7, 128), (5, 128, 128), "cuda")
    counts = torch.tensor([8, -1, 3, -(2**31), 2**31 - 1], dtype=torch.int32, device="cuda")
    guarded = Guarded(5, 7, 128, device="cuda", rows=256)
    assert_masked(masked_gemm(a, b, counts, out=guarded.out), product(a, b), counts)
    assert guarded.intact()
