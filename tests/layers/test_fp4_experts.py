import copy
import pickle
import warnings

import formulas
import pytest
import torch
from formulas import assert_right
from helpers import (
    ACTIVATIONS,
    FLOATS,
    LAYOUTS,
    clamped_swiglu,
    laid_out,
    poison_free_memory,
    random_batch,
    random_fp4_experts,
    random_mxfp4,
    row_error,
    same_bits,
)

from moefp8 import Activation, FP4Experts, kernels
from moefp8.core import graphs

ONE = 0x22  # two codes of 1.0
pytestmark = pytest.mark.filterwarnings("ignore:FP4Experts holds its weights in FP8")


def weights(experts=2, hidden=128, inter=64):
    return [*random_mxfp4(experts, 2 * inter, hidden), *random_mxfp4(experts, hidden, inter)]


@pytest.mark.parametrize("tokens", [1, 19, 300])
@pytest.mark.parametrize("hidden, inter", [(256, 384), (32, 32), (352, 160), (736, 96)])
def test_any_multiple_of_32(device, tokens, hidden, inter):
    layer = random_fp4_experts(4, hidden, inter, device)
    batch = random_batch(layer, tokens, 3, FLOATS[(tokens + hidden // 32) % 3])
    poison_free_memory(device)
    assert_right(layer, *batch)


def identity(size):
    codes = (torch.eye(size) * 2).to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4)[None], torch.full(
        (1, size, size // 32), 127
    ).byte()


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("top", [50, 127, 200])
def test_every_value_is_exact_at_every_scale_in_range(device, top, copies):
    """One-hot tokens pass an identity unchanged, and so read the down weights out."""
    data = torch.randint(256, (1, 256, 128), dtype=torch.uint8)
    data[..., 16:24] = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE])
    scale = torch.randint(top - 14, top + 1, (1, 256, 8), dtype=torch.uint8)
    scale[0, :, 1] = top - torch.arange(256) % 15
    scale[0, ::2, 0], scale[0, 1::2, 6] = top, top  # the largest comes first, or late
    form = Activation("relu", gated=False)
    layer = FP4Experts.from_mxfp4(*identity(256), data, scale, activation=form, precision="fp8")
    layer.to(device)
    expected = formulas.mxfp4_values(data, scale)[0].T.float()
    x = torch.eye(256, device=device)
    for rows in x.repeat(copies, 1).split(256 if copies > 1 else 8):
        y = layer(rows, torch.zeros_like(rows[:, :1]).int(), torch.ones_like(rows[:, :1]))
        assert torch.equal(y.cpu(), expected[rows.argmax(1).cpu()])


def test_from_float_is_near_the_float_layer(device):
    gate_up, down = torch.randn(1, 256, 192) / 14, torch.randn(1, 192, 128) / 11
    layer = FP4Experts.from_float(gate_up.to(device), down.to(device))
    x, ids, gates = random_batch(layer, 9, 1, torch.float32)
    gate, up = (x.cpu() @ gate_up[0].T).chunk(2, 1)
    assert row_error(layer(x, ids, gates), (gate * gate.sigmoid() * up) @ down[0].T) < 0.35


def test_it_holds_four_and_a_quarter_bits_and_gives_back_its_tensors(device):
    given = [t.to(device) for t in weights(2, 288, 96)]
    layer = FP4Experts.from_mxfp4(*given).half()
    held = sum(p.untyped_storage().nbytes() for p in layer.parameters())
    assert 8 * held == 4.25 * 2 * 3 * 288 * 96 and layer.down_proj.data_ptr() == given[2].data_ptr()
    for tensor, saved in zip(given, layer.state_dict().values(), strict=True):
        assert saved.is_contiguous() and same_bits(saved, tensor)


@pytest.mark.parametrize("activation", [None, clamped_swiglu], ids=["fused", "in fp8"])
def test_copies_and_state_dicts_keep_every_bit(device, activation):
    layer, other = (random_fp4_experts(2, 160, 96, activation=activation).to(device) for _ in "ab")
    batch = random_batch(layer, 5)
    expected = assert_right(layer, *batch)
    other.load_state_dict(layer.state_dict())
    empty = FP4Experts(*(t.to("meta") for t in layer.state_dict().values()), activation=activation)
    empty.load_state_dict({k: t.to(device) for k, t in layer.state_dict().items()}, assign=True)
    for same in (other, empty, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert same_bits(same(*batch), expected)
        assert all(map(same_bits, same.state_dict().values(), layer.state_dict().values()))
    with pytest.raises(TypeError, match=r"down_proj must have dtype torch\.uint8"):
        other.load_state_dict({"down_proj": torch.ones(2, 160, 48)}, strict=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-oss", "ungated relu2"])
def test_a_gpu_without_the_kernel_gets_the_same_values_in_fp8(monkeypatch, name):
    if reason := kernels.why_not(torch.device("cuda", 0)):
        pytest.skip(reason)
    layer = random_fp4_experts(3, 352, 160, activation=ACTIVATIONS[name], precision="fp8")
    saved = layer.state_dict()
    monkeypatch.setattr(kernels, "expands", lambda device: False)
    with pytest.warns(UserWarning, match="twice the memory") as caught:
        layer.cuda()
    assert len(caught) == 1 and layer.down_proj.dtype == torch.float8_e4m3fn
    assert all(map(same_bits, layer.state_dict().values(), saved.values()))
    assert_right(layer, *random_batch(layer, 40))


def test_another_callable_that_is_assigned_later_needs_settling():
    layer = random_fp4_experts(2, 128, 64)
    batch, layer.activation = random_batch(layer, 3), clamped_swiglu
    with pytest.raises(TypeError, match=r"call settle\(\)"):
        layer(*batch)
    layer.settle()
    assert_right(layer, *batch)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    given = [t.to(device) for t in weights()]
    layer, strided = FP4Experts(*given), FP4Experts(*(laid_out(t, layout) for t in given))
    batch = random_batch(layer, 3)
    assert row_error(strided(*batch), layer(*batch)) < 1e-2


@pytest.mark.gpu
def test_a_graph_replays_with_new_inputs_and_weights():
    layer = random_fp4_experts(6, 352, 160, "cuda")
    batch = random_batch(layer, 30)
    graph, y = graphs.capture(lambda: layer(*batch))
    other = random_fp4_experts(6, 352, 160, "cuda")
    sources = (*random_batch(layer, 30, skew=3), *other.parameters())
    for target, source in zip((*batch, *layer.parameters()), sources, strict=True):
        target.copy_(source)
    graph.replay()
    assert same_bits(y, layer(*batch))
    formulas.assert_layer_close(y, formulas.experts(other, *batch))


def test_scales_beyond_the_range_are_named_unless_their_groups_are_zero(device):
    given = weights()
    given[0][1, 5, :16], given[1][1, 5, 0] = 0x88, 0
    with warnings.catch_warnings(action="error"):
        FP4Experts(*given)
    given[0][1, 5, :16] = ONE
    with pytest.warns(UserWarning, match=r"mlp\.gate_up_proj has 1 groups .* 2\^14 below"):
        layer = FP4Experts(*(t.to(device) for t in given), name="mlp")
    assert_right(layer, *random_batch(layer, 9))


@pytest.mark.parametrize(
    ("index", "spoil", "error", "message"),
    [
        (3, lambda t: t.fill_(255), ValueError, "down_proj has the scale byte 255"),
        (0, lambda t: t[:, :96], ValueError, r"gate_up must have shape \[2, 128, 64\]"),
        (1, lambda t: t.mT, ValueError, r"gate_up_scale must have shape \[2, 128, 4\]"),
        (2, lambda t: t[..., :24], ValueError, "down must have rows of whole groups"),
        (2, lambda t: t.char(), TypeError, "down must have dtype torch.uint8"),
        (3, lambda t: t.float(), TypeError, "down_scale must have dtype torch.uint8"),
    ],
)
def test_a_bad_tensor_is_named(index, spoil, error, message):
    given = weights()
    given[index] = spoil(given[index])
    with pytest.raises(error, match=message):
        FP4Experts.from_mxfp4(*given)
