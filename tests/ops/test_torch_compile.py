import pytest
import torch
from formulas import assert_layer_close
from helpers import (
    ends_of,
    random_activations,
    random_batch,
    random_experts,
    random_tokens,
    random_weights,
    same_bits,
    unfused_options,
)

from moefp8 import FP8Linear, FP8MoE, Router, gemm, grouped_gemm, masked_gemm, quantize, route
from moefp8.core import flat

operations = torch.ops.moefp8


@pytest.fixture(autouse=True)
def one_graph_for_every_token_count():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled_with_dynamic_tokens(function, backend="aot_eager"):
    compiled = torch.compile(function, fullgraph=True, backend=backend)

    def call(*batch):
        for t in batch:
            torch._dynamo.mark_dynamic(t, 0)
        return compiled(*batch)

    return call


def sample_arguments(name, device):
    a, b = random_activations(6, 200, device=device), random_weights(2, 130, 200, device=device)
    out, sizes = torch.zeros(6, 130, device=device), ends_of([2, 1], device)
    layer = random_experts(2, 200, 136, device)
    labels = torch.tensor([1, 1, 1, -1, -1, -1], dtype=torch.int32, device=device)
    logits, bias = torch.randn(6, 8, device=device), torch.randn(8, device=device)
    return {
        "quantize": (random_tokens(6, 200, device),),
        "gemm": (*a, b.data[0], b.scale[0], out),
        "grouped_gemm": (*a, *b, sizes, out),
        "labelled_gemm": (*a, *b, labels, out),
        "masked_gemm": (*(t.view(2, 3, -1) for t in a), *b, sizes, out.view(2, 3, -1), 2),
        "route": (logits, bias, 2, "sigmoid", 2, 1, "top2", True, 2.5),
        "experts": (*random_batch(layer, 6), *flat.flattened(layer.as_record())),
    }[name]


@pytest.mark.parametrize(
    "name", ["quantize", "gemm", "grouped_gemm", "labelled_gemm", "masked_gemm", "route", "experts"]
)
def test_opcheck(device, name, monkeypatch):
    # The schema check looks for mutation with allclose, which does not take FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **kw: allclose(a.float(), b.float(), **kw))
    checks = ["test_schema", "test_faketensor"]
    if device == "cpu":  # slow, and the same on every device
        checks += ["test_autograd_registration", "test_aot_dispatch_dynamic"]
    arguments = sample_arguments(name, device)
    results = torch.library.opcheck(getattr(operations, name), arguments, test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")


def assert_operations_compile(device, backend):
    weights = random_weights(2, 130, 200, device=device)
    first = weights.data[0], weights.scale[0]
    counts = ends_of([1, 1], device)

    def every_operation(x):
        a = quantize(x)
        strided = x.new_zeros((130, x.shape[0])).T
        both = quantize(torch.stack([x, -x]))
        return (
            *a,
            *route(x, 4, scoring="sigmoid", groups=4, top_groups=2),
            gemm(a, first),
            grouped_gemm(a, weights, counts, out=strided),
            masked_gemm(both, weights, counts, out=x.new_zeros((2, x.shape[0], 130))),
        )

    compiled = compiled_with_dynamic_tokens(every_operation, backend)
    for tokens in (5, 33, 300):
        x = random_tokens(tokens, 200, device)
        for got, expected in zip(compiled(x), every_operation(x), strict=True):
            assert same_bits(got, expected)
            assert got.stride() == expected.stride()


def test_operations_compile_with_the_same_bits_and_strides(device):
    assert_operations_compile(device, "aot_eager")


@pytest.mark.slow
def test_operations_compile_with_inductor():
    assert_operations_compile("cpu", "inductor")


@pytest.mark.slow
def test_a_whole_block_compiles(device):
    # Inductor's start on a GPU takes longer than all the other tests there.
    hidden, backend = 200, "inductor" if device == "cpu" else "aot_eager"
    router = Router(torch.randn(4, hidden, device=device).bfloat16() / 16, 2)
    shared = FP8Linear.from_float(torch.randn(hidden, hidden, device=device) / 16)
    moe = FP8MoE(router, random_experts(4, hidden, 136, device), shared)
    compiled = compiled_with_dynamic_tokens(moe, backend)
    for tokens in (5, 33, 300):
        x = random_tokens(2 * tokens, hidden, device).view(tokens, 2, hidden)
        got, expected = compiled(x), moe(x)
        assert_layer_close(got, expected)
        assert got.stride() == expected.stride()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_the_unfused_layer_compiles(backend):
    layer = random_experts(4, 200, 136, **unfused_options(4, 200, 136))
    compiled = compiled_with_dynamic_tokens(layer, backend)
    for tokens in (5, 33):
        batch = random_batch(layer, tokens)
        assert_layer_close(compiled(*batch), layer(*batch))


def test_backward_through_a_compiled_layer_raises():
    layer = random_experts(4, 128, 128)
    x, ids, gates = random_batch(layer, 5)
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x.requires_grad_(), ids, gates)
    assert same_bits(y, layer(x, ids, gates))
    with pytest.raises(RuntimeError, match="inference only"):
        y.sum().backward()
