"""What must hold for every weight format. One that is registered gets these tests."""

import copy
import pickle

import pytest
import torch
from formulas import assert_right
from helpers import (
    ACTIVATIONS,
    EXTRAS,
    FLOATS,
    LAYOUTS,
    clamped_swiglu,
    form_options,
    laid_out,
    poison_free_memory,
    random_batch,
    random_layer,
    random_quantized,
    row_error,
    same_bits,
)

from moefp8 import QuantizedExperts, format_named, kernels
from moefp8.core import graphs
from moefp8.core.constants import round_up
from moefp8.core.formats import FORMATS, PRECISIONS

# Of each family, the formats with the fewest and with the most settings.
FAMILIES = {own.family: [] for own in FORMATS.values()}
for each in FORMATS.values():
    FAMILIES[each.family].append(each)
SOME = list(dict.fromkeys(own for family in FAMILIES.values() for own in (family[0], family[-1])))

every_format = pytest.mark.parametrize("own", FORMATS.values(), ids=FORMATS)
some_formats = pytest.mark.parametrize("own", SOME, ids=[own.name for own in SOME])
both_precisions = pytest.mark.parametrize("precision", PRECISIONS)
pytestmark = pytest.mark.filterwarnings("ignore:.*(holds its weights in FP8|slow PyTorch path)")


def sized(own, *widths):
    return [round_up(width, own.multiple) for width in widths]


@every_format
def test_rounding_stays_near_and_the_record_knows_its_format(own):
    w = torch.randn(2, 40, 256)
    w[0, 3], w[1, :, :128] = 0, 0
    weight = own.quantize(w)
    assert weight.format is own is format_named(own.name) is pickle.loads(pickle.dumps(own))
    assert row_error(weight.dequantize(), w) < 3.2 * 2.0 ** -(8 // own.codes_per_byte) + 0.03
    assert torch.equal(weight.at(1).dequantize(), weight.dequantize()[1])
    assert row_error(own.fp8_values(weight), weight.dequantize()) < 0.045
    empty = own.empty(w.shape, "meta")
    for made, expected in zip(own.tensors(weight), own.tensors(empty), strict=True):
        assert (made.shape, made.dtype) == (expected.shape, expected.dtype)
    assert own.shape(weight) == w.shape and own.bits <= 8 // own.codes_per_byte + 0.75


@every_format
@both_precisions
def test_the_layer_is_right(device, own, precision):
    layer = random_layer(own, 4, *sized(own, 336, 144), device, precision=precision)
    for i, tokens in enumerate((1, 19, 300) if device == "cuda" else (1, 19)):
        poison_free_memory(device)
        assert_right(layer, *random_batch(layer, tokens, 3, FLOATS[i]))


@some_formats
@both_precisions
@pytest.mark.parametrize(
    ("name", "extras"), [("gpt-oss", EXTRAS[:2]), ("ungated gelu", EXTRAS[::2])]
)
def test_activations_biases_and_norms_are_fused(device, own, precision, name, extras):
    sizes = 3, *sized(own, 200, 136), device
    options = form_options(ACTIVATIONS[name], extras, *sizes)
    layer = random_layer(own, *sizes, precision=precision, **options)
    for tokens in (2, 40):
        assert_right(layer, *random_batch(layer, tokens))


@some_formats
@both_precisions
def test_a_token_keeps_its_bits_in_every_batch(device, own, precision):
    widths = (1856, 704) if device == "cuda" else (256, 128)
    layer = random_layer(
        own, 8, *sized(own, *widths), device, precision=precision, batch_invariant=True
    )
    counts = (1, 2, 9, 70, 200, 1500) if device == "cuda" else (1, 9, 40)
    batch = random_batch(layer, counts[-1], 3)
    whole = layer(*batch)
    for count in counts[:-1]:
        assert same_bits(layer(*(t[-count:] for t in batch)), whole[-count:])


@some_formats
def test_a_spoilt_token_spoils_no_other(device, own):
    layer = random_layer(own, 3, *sized(own, 200, 136), device, precision="bf16")
    x, ids, gates = random_batch(layer, 21)
    clean, spoilt = layer(x, ids, gates), x.clone()
    spoilt[4, 7], spoilt[9] = torch.nan, 0
    y, others = layer(spoilt, ids, gates), [i for i in range(21) if i not in (4, 9)]
    assert y[4].isnan().all() and not y[9].any() and same_bits(y[others], clean[others])


@some_formats
@both_precisions
@pytest.mark.parametrize("activation", [None, clamped_swiglu], ids=["fused", "any function"])
def test_copies_casts_and_state_dicts_keep_every_bit(device, own, precision, activation):
    options = {"precision": precision, "activation": activation}
    layer, other = (random_layer(own, 2, 256, 128, **options) for _ in "ab")
    given = [t.clone() for weight in layer.weights() for t in own.tensors(weight)]
    layer, other = layer.to(device), other.to(device)
    batch = random_batch(layer, 5)
    expected = layer(*batch)
    other.load_state_dict(layer.state_dict())
    empty = QuantizedExperts(
        own.empty((2, 256, 256), "meta"), own.empty((2, 256, 128), "meta"), **options
    )
    empty.load_state_dict({k: t.to(device) for k, t in layer.state_dict().items()}, assign=True)
    pickled = pickle.loads(pickle.dumps(layer))
    for same in (other, empty, copy.deepcopy(layer).half(), pickled.float()):
        assert same_bits(same(*batch), expected)
        saved = [same.state_dict()[name] for name in same.exact]
        assert all(map(same_bits, saved, given)) and all(t.is_contiguous() for t in saved)


@some_formats
def test_weights_that_are_converted_to_fp8_stay_near(own):
    layer = random_layer(own, 2, 256, 128, precision="fp8", activation=clamped_swiglu)
    for held, given in zip(layer.as_record()[:2], layer.weights(), strict=True):
        assert held.format.name == "fp8" and row_error(held.dequantize(), given.dequantize()) < 0.05
    assert_right(layer, *random_batch(layer, 5))


@every_format
def test_no_other_formats_state_dict_is_taken(own):
    layer = random_layer(own, 1, 256, 256)
    for other in FORMATS.values():
        if other is not own:
            with pytest.raises((TypeError, ValueError, RuntimeError), match="gate_up_proj"):
                layer.load_state_dict(random_layer(other, 1, 256, 256).state_dict(), strict=False)


@some_formats
def test_the_weights_take_their_own_size(device, own):
    layer = random_layer(own, 2, 1024, 512, device, precision="bf16")
    held = sum(p.untyped_storage().nbytes() for p in layer.parameters())
    assert 8 * held / (2 * 3 * 1024 * 512) < own.bits + 0.05


@some_formats
@pytest.mark.parametrize("layout", LAYOUTS[1:5])
def test_any_strides(device, own, layout):
    given = [random_quantized(own, 2, n, 128, device=device) for n in (256, 128)]
    strided = [own.record(*(laid_out(t, layout) for t in own.tensors(weight))) for weight in given]
    layer, other = QuantizedExperts(*given), QuantizedExperts(*strided)
    batch = random_batch(layer, 3)
    assert row_error(other(*batch), layer(*batch)) < 1e-2


@some_formats
@both_precisions
def test_the_compiler_sees_one_operation(own, precision):
    layer = random_layer(own, 2, 128, 128, precision=precision)
    batch = random_batch(layer, 3)
    torch.compiler.reset()
    assert same_bits(torch.compile(layer, fullgraph=True, backend="eager")(*batch), layer(*batch))


@pytest.mark.gpu
@some_formats
@both_precisions
def test_a_graph_replays_with_new_inputs_and_weights(own, precision):
    layer, other = (random_layer(own, 6, 384, 256, "cuda", precision=precision) for _ in "ab")
    batch = random_batch(layer, 30)
    graph, y = graphs.capture(lambda: layer(*batch))
    sources = (*random_batch(layer, 30, skew=3), *other.parameters())
    for target, source in zip((*batch, *layer.parameters()), sources, strict=True):
        target.copy_(source)
    graph.replay()
    assert same_bits(y, other(*batch))


@some_formats
def test_the_precision_unasked(device, own):
    layer = random_layer(own, 1, 128, 128, device)
    usual = (
        kernels.path(layer.down_proj.device).usual_precision(own) if device == "cuda" else "bf16"
    )
    assert layer.as_record().precision == usual
    assert layer.cpu().as_record().precision == "bf16"
    with pytest.raises(ValueError, match="precision must be 'fp8' or 'bf16', got 'fp16'"):
        random_layer(own, 1, 128, 128, precision="fp16")


@some_formats
def test_each_bad_tensor_is_named(own):
    gate_up, down = (random_quantized(own, 2, n, 256) for n in (512, 256))
    for i, field in enumerate(own.fields):
        name = "gate_up" + f"_{field.name}" * (i > 0)
        for spoilt, error in ((gate_up[i][:1], ValueError), (gate_up[i].double(), TypeError)):
            with pytest.raises(error, match=f"^{name} must have"):
                QuantizedExperts(gate_up._replace(**{field.name: spoilt}), down)
    other = next(each for each in FORMATS.values() if each.record is not own.record)
    with pytest.raises(TypeError, match=f"gate_up must be in {own.title} like down"):
        QuantizedExperts(random_quantized(other, 2, 512, 256), down)
    with pytest.raises(TypeError, match="down must be a weight record"):
        QuantizedExperts(gate_up, tuple(down))
