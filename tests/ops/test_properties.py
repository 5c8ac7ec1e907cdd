"""Random shapes, routings, dtypes and strides. `--hypothesis-profile=long` draws many more."""

import formulas
import pytest
import torch
from helpers import (
    FLOATS,
    LAYOUTS,
    Guarded,
    ends_of,
    laid_out,
    poison_free_memory,
    random_activations,
    random_batch,
    random_experts,
    random_weights,
    same_bits,
    unfused_options,
)

from moefp8 import gemm, grouped_gemm, masked_gemm, quantize, reference, route
from moefp8.core.routing import RoutingRule

pytest.importorskip("hypothesis")
from hypothesis import given
from hypothesis import strategies as st

seeds = st.integers(0, 2**32 - 1)
dtypes, layouts = st.sampled_from(FLOATS), st.sampled_from(LAYOUTS)


def sizes(least, most):
    """Any size, with extra weight on the edges of tiles."""
    edges = [e + step for e in (8, 16, 32, 64, 128, 256, 384, 512) for step in (0, -1, 1)]
    return st.integers(least, most) | st.sampled_from([e for e in edges if least <= e <= most])


@given(seeds, st.lists(sizes(0, 40), max_size=2), sizes(1, 1200), dtypes, layouts, st.data())
def test_quantize_equals_its_twin(device, seed, lead, k, dtype, layout, data):
    torch.manual_seed(seed)
    exponent = data.draw(st.integers(-7, 3) if dtype == torch.float16 else st.integers(-30, 30))
    x = (torch.randn(*lead, k) * 10.0**exponent).to(dtype)
    assert all(map(same_bits, quantize(laid_out(x.to(device), layout)), reference.quantize(x)))


@pytest.mark.parametrize("kind", ["dense", "grouped", "masked"])
@given(
    seed=seeds,
    groups=st.lists(st.just(0) | sizes(1, 300), min_size=1, max_size=7),
    spare=st.integers(0, 20),
    n=sizes(1, 700),
    k=sizes(1, 700),
    dtype=dtypes,
    strides=st.tuples(layouts, layouts, layouts, layouts),
    columns=st.sampled_from([0, 1, 8]),
    hint=st.none() | sizes(0, 300),
)
def test_integer_products_are_exact(
    device, kind, seed, groups, spare, n, k, dtype, strides, columns, hint
):
    torch.manual_seed(seed)
    rows = {
        "dense": (sum(groups),),
        "grouped": (sum(groups) + spare,),
        "masked": (len(groups), max(groups) + spare),
    }[kind]
    a = random_activations(*rows, k, device=device, integers=True)
    b = random_weights(len(groups), n, k, device=device, integers=True)
    b = [t[0] for t in b] if kind == "dense" else b
    strided = list(map(laid_out, (*a, *b), strides))
    pairs = strided[:2], strided[2:]
    guarded = Guarded(*rows, n, dtype=dtype, device=device, columns=columns)
    expected = torch.full_like(guarded.out, torch.nan)
    if kind == "dense":
        expected[:] = formulas.product(a, b)
        gemm(*pairs, out=guarded.out)
    elif kind == "grouped":
        expected[: sum(groups)] = formulas.grouped_product(a, b, groups)
        grouped_gemm(*pairs, ends_of(groups, device), out=guarded.out)
    else:
        for target, values, size in zip(expected, formulas.product(a, b), groups, strict=True):
            target[:size] = values[:size]
        counts = torch.tensor(groups, dtype=torch.int32, device=device)
        masked_gemm(*pairs, counts, expected_rows=hint, out=guarded.out)
    torch.testing.assert_close(guarded.out, expected, rtol=0, atol=0, equal_nan=True)
    assert guarded.intact()


@given(seeds, sizes(0, 70), st.integers(1, 8), sizes(1, 64), dtypes, layouts, st.data())
def test_route_equals_its_twin(device, seed, tokens, groups, group_size, dtype, layout, data):
    torch.manual_seed(seed)
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, min(16, top_groups * group_size)))
    scoring = data.draw(st.sampled_from(["softmax", "sigmoid"]))
    options = {"scoring": scoring, "groups": groups, "top_groups": top_groups}
    options |= {"group_score": "max", "normalize": data.draw(st.booleans()), "scale": 2.5}
    # On a coarse grid, scores either tie or are far apart, whatever the last bits of exp are.
    logits = (torch.randint(-16, 17, (tokens, groups * group_size)) / 4).to(dtype)
    ids, gates = route(laid_out(logits.to(device), layout), top_k, **options)
    expected_ids, expected_gates = reference.route(
        logits.double(), None, RoutingRule(top_k, **options)
    )
    assert torch.equal(ids.cpu(), expected_ids)
    torch.testing.assert_close(gates.cpu(), expected_gates, rtol=2e-5, atol=0)


@given(
    seed=seeds,
    shape=st.tuples(st.integers(1, 12), sizes(48, 520), sizes(48, 400)),
    tokens=sizes(0, 20) | sizes(0, 600),
    top_k=st.integers(1, 8),
    skew=st.sampled_from([0, 1, 3, 100]),
    unknown=st.sampled_from([0, 0.3, 0.9]),
    dtype=dtypes,
    strides=st.tuples(layouts, layouts, layouts),
    unfused=st.booleans(),
)
def test_the_layer_is_right_and_batch_invariant(
    device, seed, shape, tokens, top_k, skew, unknown, dtype, strides, unfused
):
    torch.manual_seed(seed)
    options = unfused_options(*shape, device) if unfused else {}
    layer = random_experts(*shape, device, batch_invariant=True, **options)
    x, ids, gates = random_batch(layer, tokens, min(top_k, shape[0]), dtype, skew)
    ids.masked_fill_(torch.rand_like(gates) < unknown, shape[0] if seed % 2 else -1)
    batch = list(map(laid_out, (x, ids, gates), strides))
    poison_free_memory(device)
    y = formulas.assert_right(layer, *batch)
    part = slice(tokens // 3, tokens // 2 + 1)
    assert same_bits(layer(*(t[part] for t in batch)), y[part])
