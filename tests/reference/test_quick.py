"""The quick CPU path against the specification."""

import pytest
import torch

import moefp8
from moefp8 import Activation, FP8Experts, reference
from moefp8.core.experts import Norm
from moefp8.core.formats import FP8Tensor
from moefp8.reference import FP8, quick

ACTIVATIONS = [
    None,
    Activation(limit=0.5),
    Activation(limit=0.7, alpha=1.702, up_offset=1.0),
    Activation(limit=0.3, limit_after=True),
    Activation(gate_cap=0.5, up_cap=0.8),
    Activation("gelu"),
    Activation("gelu_tanh"),
    Activation("relu"),
    Activation("relu2", gated=False),
]


@pytest.fixture(params=[quick.FLAGS, quick.FLAGS[-1:]], ids=["this processor", "any processor"])
def flags(request, monkeypatch):
    monkeypatch.setattr(quick, "FLAGS", request.param)


def random_layer(activation=None, biased=False, hidden=200, inter=136, experts=4):
    parts = 1 if activation and not activation.gated else 2
    options = {"activation": activation}
    if biased:
        options["gate_up_bias"] = torch.randn(experts, parts * inter)
        options["down_bias"] = torch.randn(experts, hidden)
    gate_up = torch.randn(experts, parts * inter, hidden) / hidden**0.5
    return FP8Experts.from_float(gate_up, torch.randn(experts, hidden, inter) / 10, **options)


def routed(tokens, hidden=200):
    """With ids that repeat, and ids of no expert."""
    return torch.randn(tokens, hidden), torch.randint(-1, 5, (tokens, 3)), torch.rand(tokens, 3)


def test_every_code_has_its_exact_value(flags):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)
    data = torch.zeros(1, 256, 129, dtype=torch.uint8)  # a whole block, and a short one
    data[0, :, 3] = data[0, :, 128] = codes.view(torch.uint8)
    weight = data.view(FP8), torch.full((1, 2, 2), 0.25)
    (got,) = quick.products(torch.eye(129)[[3, 128]], weight, torch.zeros(2, dtype=torch.long), 1)
    expected = (codes.float() * 0.25).expand(2, -1)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (128, 128), (130, 200), (300, 2048 + 130)])
def test_products_differ_only_in_the_order_of_their_sums(n, k, threads, flags, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    data, scale = moefp8.quantize_weight(torch.randn(3, 2, n, k))
    scale *= torch.rand_like(scale)
    x, owner = torch.randn(4, k), torch.tensor([0, 2, 2, 2])
    got = quick.products(x, (data.flatten(1, 2), scale.flatten(1, 2)), owner, 2)
    expected = torch.einsum("tk,tpnk->ptn", x, FP8Tensor(data, scale).dequantize()[owner])
    assert (torch.stack(got) - expected).norm() < 2e-6 * expected.norm()


@pytest.mark.parametrize("extras", ["plain", "biases", "biases and a norm"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_the_layer_is_the_specifications(activation, extras):
    layer = random_layer(activation, biased="biases" in extras).as_record()
    if "norm" in extras:
        layer = layer._replace(norm=Norm(torch.randn(4, 200), 1e-6, first=False))
    inputs = routed(20)
    got, expected = quick.experts(*inputs, layer), reference.experts(*inputs, layer)
    # Once in a while the last bit of a sum decides a rounding to FP8 or BF16.
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-9)
    assert errors.median() < 1e-5 and errors.max() < 0.02


def test_a_nan_spoils_the_same_tokens():
    layer, (x, ids, gates) = random_layer().as_record(), routed(20)
    layer.gate_up.data.view(torch.uint8)[1, 5, 7] = 0xFF
    x[0, 0] = torch.inf
    got, expected = (path.experts(x, ids, gates, layer).isnan() for path in (quick, reference))
    assert torch.equal(got, expected) and got.any() and not got.all()


def test_a_layer_takes_it_for_few_tokens_and_only_with_weights_that_it_can_read(monkeypatch):
    calls, experts = [], quick.experts
    monkeypatch.setattr(
        quick, "experts", lambda *args: calls.append(len(args[0])) or experts(*args)
    )
    layer = random_layer()
    for tokens in (0, 1, quick.MOST_TOKENS + 1):
        layer(*routed(tokens))
    assert calls == [0, 1]
    record, x = layer.as_record(), torch.randn(1, 200)
    data, scale = record.down
    for down in (FP8Tensor(data.mT.contiguous().mT, scale), FP8Tensor(data, scale[:2])):
        assert not quick.suits(x, record._replace(down=down))


def test_without_a_compiler_the_specification_runs_with_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(quick, "FLAGS", (("-DNOT_BUILT_YET",),))
    layer, inputs = random_layer(), routed(2)
    with pytest.warns(RuntimeWarning, match="without a C compiler"):
        assert torch.equal(layer(*inputs), reference.experts(*inputs, layer.as_record()))
