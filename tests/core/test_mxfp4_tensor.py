import formulas
import pytest
import torch
from helpers import FLOATS, same_bits

from moefp8 import MXFP4Tensor, quantize_mxfp4
from moefp8.core.formats import mxfp4


def test_every_byte_at_every_scale(device):
    data = torch.arange(256, dtype=torch.uint8, device=device).expand(253, 256)
    scale = torch.arange(253, dtype=torch.uint8, device=device)[:, None].expand(253, 16)
    expected = formulas.mxfp4_values(data.cpu(), scale.cpu()).float()
    assert same_bits(expected, MXFP4Tensor(data, scale).dequantize())
    assert expected[127, 2 * 0x1F : 2 * 0x20].tolist() == [-6, 0.5]  # the low nibble is first


def test_the_nan_scale_spoils_its_own_group():
    scale = torch.tensor([[127, 255]], dtype=torch.uint8)
    values = MXFP4Tensor(torch.ones(1, 32, dtype=torch.uint8), scale).dequantize()
    assert values.isnan().tolist() == [[False] * 32 + [True] * 32]


def test_rounding_is_to_nearest_with_ties_to_the_even_code(device):
    given = [6, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.01, 0.74, -0.75, -2.5, 0, 4.9, 1.3]
    nearest = [6, 0, 0.5, 1, 1, 2, 2, 4, 4, 6, 0.5, -1, -2, 0, 4, 1.5]
    result = quantize_mxfp4(torch.tensor([given * 2], device=device) / 8)
    assert result.scale.tolist() == [[124]] and (result.dequantize() * 8).tolist() == [nearest * 2]


@pytest.mark.parametrize("dtype", FLOATS)
def test_nothing_is_clipped_and_a_second_trip_changes_nothing(device, dtype):
    w = (torch.randn(2, 3, 40, 96) * torch.logspace(-3, 3, 40)[:, None]).to(device, dtype)
    w[0, 0, 0] = 0
    result = quantize_mxfp4(w)
    assert (result.data.shape, result.scale.shape) == ((2, 3, 40, 48), (2, 3, 40, 3))
    largest = w.float().unflatten(-1, (3, 32)).abs().amax(-1) / mxfp4.powers(result.scale)
    assert ((largest > 3) & (largest <= 6) | (largest == 0)).all()
    values = result.dequantize()
    assert torch.equal(quantize_mxfp4(values).dequantize(), values)


@pytest.mark.parametrize(
    ("w", "message"),
    [(torch.ones(2, 48), "multiple of 32 channels"), (torch.full((1, 32), torch.inf), "infinity")],
)
def test_what_mxfp4_cannot_hold_is_refused(w, message):
    with pytest.raises(ValueError, match=message):
        quantize_mxfp4(w)


@pytest.mark.parametrize("lowest", [0, 3, 110, 238])
def test_fp8_holds_the_same_values_over_the_whole_range(lowest):
    data = torch.randint(256, (2, 160, 144), dtype=torch.uint8)
    weight = MXFP4Tensor(data, torch.randint(lowest, lowest + 15, (2, 160, 9), dtype=torch.uint8))
    assert not mxfp4.groups_out_of_range(weight.at(0), mxfp4.block_tops(weight.scale[0]))
    assert torch.equal(
        formulas.weight_values(*mxfp4.MXFP4.to_fp8(weight, "w")), formulas.mxfp4_values(*weight)
    )
