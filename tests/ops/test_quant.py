import math

import pytest
import torch
from formulas import activation_values, weight_values
from helpers import (
    FLOATS,
    FP8,
    LAYOUTS,
    laid_out,
    magnitudes,
    random_activations,
    random_tokens,
    random_weights,
    same_bits,
)

from moefp8 import FP8Tensor, quantize, quantize_weight, reference


def assert_nearest(data, scale, block):
    """The scale puts the largest value at 448, and no FP8 number is nearer than the data."""
    assert scale.item() == pytest.approx(block.abs().max().item() / 448, rel=1e-6)
    every_number = torch.arange(256, dtype=torch.uint8).view(FP8).double().nan_to_num()
    wanted = block.double() / scale.item()
    least = (wanted[..., None] - every_number).abs().amin(-1)
    assert ((data.double() - wanted).abs() <= least + 1e-6 * wanted.abs()).all()


def assert_equals_twin(x):
    got = quantize(x)
    data, scale = reference.quantize(x.cpu())
    assert same_bits(got.scale, scale)
    assert same_bits(got.data, data)


@pytest.mark.parametrize("dtype", FLOATS)
def test_activations_round_to_nearest(device, dtype):
    x = random_tokens(3, 300, dtype=dtype)
    data, scale = (t.cpu() for t in quantize(x.to(device)))
    assert (data.dtype, scale.dtype, scale.shape) == (FP8, torch.float32, (3, 3))
    for row in range(3):
        for block, columns in enumerate(torch.arange(300).split(128)):
            assert_nearest(data.float()[row, columns], scale[row, block], x[row, columns])


@pytest.mark.parametrize("dtype", FLOATS)
def test_weights_round_to_nearest(device, dtype):
    w = (torch.randn(2, 130, 200) * magnitudes(2, 130, 1, low=-2, high=2)).to(dtype)
    data, scale = (t.cpu() for t in quantize_weight(w.to(device)))
    assert (data.dtype, scale.dtype, scale.shape) == (FP8, torch.float32, (2, 2, 2))
    for e, i, j in torch.ones(2, 2, 2).nonzero().tolist():
        block = e, slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
        assert_nearest(data[block], scale[e, i, j], w[block])


def test_ties_go_to_even(device):
    x = torch.tensor([448.0, 17, 19, -21, 2**-10, 3 * 2**-10], device=device)
    assert quantize(x).data.float().tolist() == [448, 16, 20, -20, 0, 2**-8]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "shape", [(1,), (200,), (0, 128), (3, 0), (5, 1), (67, 1160), (2, 3, 129), (2, 0, 4, 64)]
)
def test_any_shape(device, dtype, shape):
    assert_equals_twin(torch.randn(shape, device=device).to(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    x = random_tokens(2 * 21, 200, device).view(2, 21, 200)
    assert_equals_twin(laid_out(x, layout))
    assert_equals_twin(laid_out(x[0].float(), layout))
    assert all(map(same_bits, quantize_weight(laid_out(x, layout)), quantize_weight(x)))


def test_broadcast_rows(device):
    assert_equals_twin(random_tokens(1, 256, device).expand(5, 256))


@pytest.mark.parametrize("operation", [quantize, quantize_weight])
def test_zeros_stay_zeros(device, operation):
    q = operation(torch.zeros(3, 200, device=device))
    assert q.scale.isfinite().all()
    assert (q.scale > 0).all()
    assert (q.dequantize() == 0).all()


@pytest.mark.parametrize("operation", [quantize, quantize_weight])
@pytest.mark.parametrize("dtype", FLOATS)
def test_largest_values_saturate(device, operation, dtype):
    largest = torch.finfo(dtype).max
    q = operation(torch.tensor([[largest, -largest, 1]], dtype=dtype, device=device))
    assert q.data.float()[0, :2].tolist() == [448, -448]
    assert q.dequantize()[0, 0].item() == pytest.approx(largest, rel=1e-6)


@pytest.mark.parametrize("operation", [quantize, quantize_weight])
@pytest.mark.parametrize("dtype", FLOATS)
def test_smallest_values_keep_finite_scales(device, operation, dtype):
    info = torch.finfo(dtype)
    x = torch.tensor([[info.tiny, -info.tiny, info.tiny * info.eps]], dtype=dtype, device=device)
    q = operation(x)
    assert q.scale.reciprocal().isfinite().all()
    assert (activation_values(*q) - x.double()).abs().max() <= info.tiny / 16


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_value_spoils_only_its_block(device, bad):
    x = random_tokens(3, 384, device)
    clean = quantize(x).dequantize()
    x[1, 130] = bad
    got = quantize(x).dequantize()
    assert not got[1, 128:256].isfinite().any()
    got[1, 128:256] = clean[1, 128:256]
    assert torch.equal(got, clean)


def test_a_weight_of_576_rows_has_5_rows_of_scales(device):
    w = torch.ones(576, 128, device=device)
    w[512:] = 2
    assert (quantize_weight(w).scale[:, 0] * 448).tolist() == pytest.approx([1, 1, 1, 1, 2])


@pytest.mark.parametrize("shape", [(1, 1), (130, 256), (2, 129, 200)])
def test_dequantize(device, shape):
    a, w = random_activations(*shape, device=device), random_weights(*shape, device=device)
    assert torch.equal(a.dequantize(), activation_values(*a).float())
    assert torch.equal(w.dequantize(), weight_values(*w).float())
    assert FP8Tensor(*w).dequantize(torch.float16).dtype == torch.float16
