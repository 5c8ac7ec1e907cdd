import math

import formulas
import pytest
import torch
import torch.nn.functional as F
from formulas import assert_right
from helpers import (
    ACTIVATIONS,
    EXTRAS,
    FLOATS,
    FP8,
    LAYOUTS,
    clamped_swiglu,
    form_options,
    laid_out,
    magnitudes,
    poison_free_memory,
    random_batch,
    random_experts,
    random_routing,
    row_error,
    same_bits,
    unfused_options,
)

from moefp8 import FP8Experts, reference

FORMS = {"biased": ("gpt-oss", EXTRAS[:2]), "normed": ("ungated relu2", ["norm"])}


@pytest.fixture(params=["plain", "biased", "normed", "unfused"])
def make(request, device):
    def make(experts=5, hidden=256, inter=256, **options):
        if request.param == "unfused":
            options |= unfused_options(experts, hidden, inter, device)
        elif request.param != "plain":
            form, extras = FORMS[request.param]
            options |= form_options(ACTIVATIONS[form], extras, experts, hidden, inter, device)
        return random_experts(experts, hidden, inter, device, **options)

    return make


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [1, 19, 300])
@pytest.mark.parametrize("hidden, inter", [(256, 384), (200, 192), (577, 131)])
def test_any_size_and_dtype(make, device, tokens, hidden, inter, dtype):
    layer = make(5, hidden, inter)
    batch = random_batch(layer, tokens, 3, dtype)
    poison_free_memory(device)
    assert_right(layer, *batch)


@pytest.mark.parametrize("factor", [1.07, 1.03, 0.97])
@pytest.mark.parametrize("tokens", [1, 2, 15, 40])
def test_a_result_of_the_wrong_size_is_noticed(device, tokens, factor):
    layer = random_experts(5, 256, 256, device)
    layer.register_forward_hook(lambda module, inputs, y: y * factor)
    with pytest.raises(AssertionError):
        assert_right(layer, *random_batch(layer, tokens))


def test_the_smallest_layer(device):
    layer = random_experts(1, 1, 1)
    batch = random_batch(layer, 3, 1, torch.float32)
    assert_right(layer.to(device), *(t.to(device) for t in batch))


@pytest.mark.parametrize("tokens", [3, 200])
def test_tight_bound_where_no_rounding_flips(device, tokens):
    """Small integers make the first GEMM exact, and silu leaves a large gate as it is."""
    loose = random_experts(3, 256, 256, device)
    gate_up = torch.randint(-1, 2, (3, 512, 256), device=device).float()
    gate_up[:, :256].abs_()
    scale = magnitudes(3, 4, 2, low=0, high=1, device=device)
    down = loose.down_proj, loose.down_proj_scale_inv
    layer = FP8Experts.from_fp8(gate_up.to(FP8), scale, *down)
    x = torch.randint(0, 3, (tokens, 256), device=device).float()
    routing = random_routing(tokens, 3, 2, device)
    assert row_error(layer(x, *routing), formulas.experts(layer, x, *routing)) < 1e-2


def test_from_float_is_near_the_float_layer(device):
    gate_up, down = torch.randn(4, 384, 200) / 14, torch.randn(4, 200, 192) / 14
    gate_up[:, 192:] *= 1e5  # a block shared with these rows would flush the gate's to zero
    x, (ids, gates) = torch.randn(30, 200), random_routing(30, 4, 2)
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[ids]).chunk(2, -1)
    expected = torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[ids], gates)
    layer = FP8Experts.from_float(gate_up.to(device), down.to(device))
    assert layer.gate_up_proj_scale_inv.shape == (4, 4, 2)
    assert row_error(layer(x.to(device), ids.to(device), gates.to(device)), expected) < 0.1


@pytest.mark.parametrize(
    "sizes", [[1, 127, 129, 0, 255], [0, 0, 9, 0, 0, 3, 0], [0, 0, 400], [400, 0, 0]]
)
def test_ragged_and_empty_experts(make, device, sizes):
    layer = make(len(sizes), 384, 384)
    x, _, gates = random_batch(layer, sum(sizes), 1)
    ids = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes)), None]
    assert_right(layer, x, ids.to(device), gates)


@pytest.mark.parametrize("tokens", [2, 200])
@pytest.mark.parametrize("unknown", [-1, 5, -(2**31), 2**31 - 1, 2**32 + 1, -(2**32)])
def test_unknown_ids_add_nothing(make, device, tokens, unknown):
    layer = make()
    x, ids, gates = random_batch(layer, tokens, 3)
    ids = ids.long() if abs(unknown) >= 2**32 else ids
    ids[0], ids[1::2, 1] = unknown, unknown
    gates[0], gates[1::2, 1], x[0] = math.inf, math.nan, math.nan
    poison_free_memory(device)
    y = layer(x, ids, gates)
    assert (y[0] == 0).all()
    formulas.assert_layer_close(y[1:], formulas.experts(layer, x[1:], ids[1:], gates[1:]))


@pytest.mark.parametrize("top_k", [0, 2])
def test_no_known_id_at_all(make, device, top_k):
    layer = make()
    x, ids, gates = random_batch(layer, 7, top_k)
    poison_free_memory(device)
    assert (layer(x, ids.fill_(-1), gates) == 0).all()


@pytest.mark.parametrize("tokens", [1, 150])
def test_an_expert_named_twice_counts_twice(make, tokens):
    layer = make(2)
    x, ids, gates = random_batch(layer, tokens, 2)
    assert_right(layer, x, ids[:, [0, 0, 1, 0, 0]], gates[:, [0, 1, 0, 1, 0]])


@pytest.mark.parametrize("lead", [(), (0,), (3, 0), (2, 3), (2, 1, 4)])
def test_leading_axes_and_no_tokens(make, lead):
    layer = make()
    batch = random_batch(layer, math.prod(lead))
    y = assert_right(layer, *(t.view(*lead, t.shape[-1]) for t in batch))
    assert same_bits(y, layer(*batch).view(y.shape))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [3, 150])
def test_any_strides(device, layout, tokens):
    layer = random_experts(4, 272, 144, device)
    batch = random_batch(layer, tokens)
    expected = assert_right(layer, *batch)
    assert same_bits(layer(*(laid_out(t, layout) for t in batch)), expected)
    strided = FP8Experts.from_fp8(*(laid_out(t, layout) for t in layer.parameters()))
    assert row_error(strided(*batch), expected) < 1e-2


@pytest.mark.parametrize("gate_dtype", [*FLOATS, torch.float64])
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_any_id_and_gate_dtype(device, id_dtype, gate_dtype):
    layer = random_experts(4, 128, 128, device)
    x, ids, gates = random_batch(layer, 9)
    gates = gates.to(gate_dtype)
    assert same_bits(layer(x, ids.to(id_dtype), gates), layer(x, ids, gates.float()))


def test_zero_tokens_and_zero_weight_blocks(device):
    gate_up, down = torch.randn(2, 512, 256, device=device), torch.randn(2, 256, 256, device=device)
    gate_up[0, :128], down[:, 128:] = 0, 0
    layer = FP8Experts.from_float(gate_up / 16, down)
    x, ids, gates = random_batch(layer, 4)
    x[2] = 0
    y = assert_right(layer, x, ids, gates)
    assert (y[2] == 0).all()
    assert (y[:, 128:] == 0).all()


@pytest.mark.parametrize("magnitude", [1e-10, 1e12])
def test_very_small_and_very_large_tokens(device, magnitude):
    layer = random_experts(3, 256, 256, device)
    x, ids, gates = random_batch(layer, 5)
    assert_right(layer, x * magnitude, ids, gates)


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_token_spoils_only_itself(make, tokens, bad):
    layer = make()
    x, ids, gates = random_batch(layer, tokens)
    clean = layer(x, ids, gates)
    x[1, 200] = bad
    y = layer(x, ids, gates)
    assert not y[1].isfinite().any()
    y[1] = clean[1]
    assert same_bits(y, clean)


def test_a_clamp_is_applied(device):
    plain = random_experts(3, 256, 256, device)
    clamped = FP8Experts.from_fp8(*plain.parameters(), activation=clamped_swiglu)
    x, ids, gates = random_batch(plain, 20)
    assert row_error(assert_right(clamped, 4 * x, ids, gates), plain(4 * x, ids, gates)) > 0.5


def test_batch_invariance(make):
    layer = make(4, 328, 168, batch_invariant=True)
    batch = random_batch(layer, 5000, 2, torch.float32)
    whole = assert_right(layer, *batch)
    for start, size in [(0, 1), (4999, 1), (77, 2), (100, 9), (7, 40), (1000, 130), (1, 1100)]:
        part = slice(start, start + size)
        assert same_bits(layer(*(t[part] for t in batch)), whole[part])


def last_bits(gate, up):
    """An activation that magnifies differences which rounding to FP8 would mostly hide."""
    return (F.silu(gate) * up).view(torch.int32).bitwise_and(7).float()


@pytest.mark.parametrize("options", [{}, {"activation": last_bits}], ids=["fused", "unfused"])
def test_batch_invariance_to_the_last_bit_of_the_activation(device, options, monkeypatch):
    monkeypatch.setattr(reference.layer, "swiglu", last_bits)
    layer = random_experts(2, 256, 31, device, batch_invariant=True, **options)
    batch = random_batch(layer, 40, 1)
    alone = [layer(*token) for token in zip(*batch, strict=True)]
    assert same_bits(torch.stack(alone), layer(*batch))


def test_autocast_changes_nothing(make, device):
    layer = make()
    batch = random_batch(layer, 9, dtype=torch.float32)
    expected = layer(*batch)
    with torch.autocast(device):
        assert same_bits(layer(*batch), expected)


def test_the_inputs_are_left_as_they_were(make):
    layer = make()
    batch = random_batch(layer, 40)
    before = [t.clone() for t in batch]
    layer(*batch)
    assert all(map(same_bits, batch, before))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lead", [(7,), (2, 3)])
def test_the_result_goes_into_out(make, lead, layout):
    layer = make(3, 128, 128)
    x, ids, gates = (t.view(*lead, -1) for t in random_batch(layer, math.prod(lead)))
    expected, out = layer(x, ids, gates), laid_out(torch.zeros_like(x), layout)
    assert layer(x, ids, gates, out=out) is out and same_bits(out, expected)
    assert same_bits(layer(x, ids, gates, out=out.float()), expected.float())
    assert layer(x, ids, gates, out=x) is x and same_bits(x, expected)


def test_out_is_checked_and_is_zeroed_when_no_expert_is_chosen(device):
    layer = random_experts(3, 128, 128, device)
    x, ids, gates = random_batch(layer, 4)
    assert not layer(x, ids[:, :0], gates[:, :0], out=torch.ones_like(x)).any()
    with pytest.raises(ValueError, match=r"out must have shape \[4, 128\]"):
        layer(x, ids, gates, out=x[:3])
