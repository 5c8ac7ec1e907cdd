"""INT4 and NVFP4, held to values that are worked out by hand."""

import pytest
import torch

from moefp8 import INT4Tensor, NVFP4Tensor, QuantizedExperts, format_named

CODES = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8)  # 0 to 15
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("zeros", [None, (3, 15)])
def test_int4_is_the_code_less_its_zero_point_times_its_scale(group, zeros):
    scale = torch.tensor([[0.5, -3.0]], dtype=torch.float16)
    zero = zeros and torch.tensor([zeros], dtype=torch.uint8)
    weight = INT4Tensor(CODES.repeat(1, group // 8), scale, zero)
    pairs = zip(zeros or (8, 8), (0.5, -3.0), strict=True)
    assert weight.dequantize()[0].tolist() == [
        (c % 16 - z) * s for z, s in pairs for c in range(group)
    ]
    assert weight.format.group == group


def test_nvfp4_is_the_code_times_both_scales():
    scale = torch.tensor([[448, 2.0**-9], [1.25, 0]]).to(torch.float8_e4m3fn)
    weight = NVFP4Tensor(CODES.repeat(2, 2), scale, torch.tensor([0.25, 3.0]))
    expected = [[v * s for s in row for v in E2M1] for row in ([112, 2.0**-11], [3.75, 0])]
    assert weight.dequantize().tolist() == expected


@pytest.mark.parametrize(("name", "least", "most"), [("int4", 0.02, 0.03), ("nvfp4", 0.015, 0.03)])
def test_an_fp8_operand_rounds_gaussian_weights_by_a_few_percent(name, least, most):
    own = format_named(name)
    weight = own.quantize(torch.randn(256, 1024))
    exact, operand = weight.dequantize(), own.fp8_values(weight)
    assert least < (operand - exact).norm() / exact.norm() < most
    assert ((operand - exact).abs() <= exact.abs() / 15.9).all()
    held = own.to_fp8(weight.at(None), "w").dequantize()[0]
    torch.testing.assert_close(held, operand, rtol=1e-6, atol=0)


@pytest.mark.parametrize("unit", [0.0, 1e-30, -0.003, 1.0, 1.999, 1e30])
def test_nvfp4_under_one_scale_is_the_same_in_block_fp8(unit):
    """With 6 as FP8's largest number, 1, 2 and 4 would all be 3.6% too small."""
    scale = torch.ones(1, 130, 9).to(torch.float8_e4m3fn)
    weight = NVFP4Tensor(CODES.repeat(1, 130, 9), scale, torch.full((1, 130), unit))
    assert torch.equal(weight.format.to_fp8(weight, "w").dequantize(), weight.dequantize())


def test_a_group_of_another_size_is_refused():
    with pytest.raises(ValueError, match="one for each 32, 64 or 128 of a row's 64 channels"):
        INT4Tensor(CODES.repeat(1, 4), torch.ones(1, 4).bfloat16()).dequantize()


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("int4", "scale", torch.inf, "a scale that is NaN or infinite"),
        ("int4-zero", "zero", 16, "the zero point 16"),
        ("nvfp4", "scale", -1.0, "a scale that is negative or NaN"),
        ("nvfp4", "scale", torch.nan, "a scale that is negative or NaN"),
        ("nvfp4", "global_scale", torch.nan, "a global scale that is NaN"),
    ],
)
def test_a_value_that_the_kernels_would_misread_is_refused(name, field, value, message):
    gate_up, down = (format_named(name).quantize(torch.randn(1, n, 32)) for n in (64, 32))
    getattr(down, field).view(-1)[5] = value
    with pytest.raises(ValueError, match=f"mlp.down_proj has {message}"):
        QuantizedExperts(gate_up, down, name="mlp")
