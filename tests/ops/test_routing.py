import math

import pytest
import torch
from helpers import FLOATS, LAYOUTS, laid_out, row_error, same_bits

from moefp8 import Router, route

DEEPSEEK_V3 = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


def by_the_book(row, top_k, scoring, bias, groups, top_groups, group_score, normalize, scale):
    """One token in plain Python. Sorting is stable, so ties go to the lower id."""
    if scoring == "softmax":
        scores = [math.exp(v) / sum(map(math.exp, row)) for v in row]
    elif scoring == "sqrt_softplus":
        scores = [math.sqrt(math.log1p(math.exp(v))) for v in row]
    else:
        scores = [1 / (1 + math.exp(-v)) for v in row]
    choice = [score + b for score, b in zip(scores, bias, strict=True)]
    size, summed = len(row) // groups, 2 if group_score == "top2" else 1
    merit = [sum(sorted(choice[g * size : (g + 1) * size])[-summed:]) for g in range(groups)]
    kept = sorted(range(groups), key=lambda g: -merit[g])[:top_groups]
    ids = sorted((e for e in range(len(row)) if e // size in kept), key=lambda e: -choice[e])
    total = sum(scores[e] for e in ids[:top_k]) if normalize else 1
    return ids[:top_k], [scores[e] / total * scale for e in ids[:top_k]]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize(
    "experts, top_k, groups, top_groups, group_score, biased, normalize",
    [
        (1, 1, 1, 1, "top2", False, True),
        (8, 8, 1, 1, "top2", False, False),
        (60, 4, 1, 1, "top2", True, True),
        (6, 3, 6, 4, "top2", True, True),
        (160, 6, 8, 3, "max", False, False),
        (256, 8, 8, 4, "top2", True, True),
        (513, 10, 3, 2, "max", True, True),
    ],
)
def test_route(device, scoring, experts, top_k, groups, top_groups, group_score, biased, normalize):
    logits, bias = torch.randn(9, experts), torch.randn(experts) * (0.02 if biased else 0)
    options = {"scoring": scoring, "groups": groups, "top_groups": top_groups}
    options |= {"group_score": group_score, "normalize": normalize, "scale": 1.5}
    ids, gates = route(
        logits.to(device), top_k, bias=bias.to(device) if biased else None, **options
    )
    assert (ids.dtype, gates.dtype) == (torch.int32, torch.float32)
    for t, row in enumerate(logits.tolist()):
        expected_ids, expected_gates = by_the_book(row, top_k, bias=bias.tolist(), **options)
        assert ids[t].tolist() == expected_ids
        assert gates[t].tolist() == pytest.approx(expected_gates, rel=2e-5)


def test_sqrt_softplus_far_from_zero(device):
    logits = torch.tensor([[200.0, 21, 19, -15, -60]])
    ids, gates = route(logits.to(device), 5, scoring="sqrt_softplus", normalize=False)
    expected = [math.sqrt(math.log1p(math.exp(v))) for v in logits[0].tolist()]
    assert ids.tolist() == [[0, 1, 2, 3, 4]]
    assert gates[0].tolist() == pytest.approx(expected, rel=2e-5, abs=0)


def mixtral():
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralTopKRouter

    return MixtralTopKRouter(MixtralConfig(hidden_size=64)), {}


def deepseek_v2():
    from transformers.models.deepseek_v2 import modeling_deepseek_v2 as v2

    sizes = {"hidden_size": 64, "n_routed_experts": 160, "num_experts_per_tok": 6}
    groups = {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3}
    config = v2.DeepseekV2Config(**sizes, **groups, routed_scaling_factor=16.0)
    options = {"groups": 8, "top_groups": 3, "group_score": "max", "normalize": False, "scale": 16}
    return v2.DeepseekV2TopkRouter(config), options


def deepseek_v3():
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

    theirs = v3.DeepseekV3TopkRouter(v3.DeepseekV3Config(hidden_size=64))
    return theirs, {**DEEPSEEK_V3, "bias": theirs.e_score_correction_bias.normal_(1, 0.1)}


@pytest.mark.parametrize("family", [mixtral, deepseek_v2, deepseek_v3])
@torch.no_grad()
def test_router_agrees_with_transformers(device, family):
    theirs, options = family()
    theirs.weight.normal_(0, 0.15)
    x = torch.randn(300, 64)
    _, their_gates, their_ids = theirs(x)
    ids, gates = Router(theirs.weight, theirs.top_k, **options).to(device)(x.to(device))
    blank = torch.zeros(300, len(theirs.weight))
    expected = blank.scatter(1, their_ids, their_gates)
    got = blank.scatter(1, ids.cpu().long(), gates.cpu())
    same_choice = ((got != 0) == (expected != 0)).all(1)
    assert same_choice.sum() >= 299  # the last bit of an exp may turn a near-tie
    assert row_error(got[same_choice], expected[same_choice]) < 2e-5


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid"}, DEEPSEEK_V3])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_bad_logits_still_give_distinct_ids_in_range(device, options, bad):
    logits = torch.randn(4, 64, device=device)
    clean = route(logits, 6, **options)
    logits[1], logits[2, ::3] = bad, bad
    ids, gates = route(logits, 6, **options)
    for row in ids.tolist():
        assert len(set(row) & set(range(64))) == 6
    assert same_bits(ids[::3], clean[0][::3])
    assert same_bits(gates[::3], clean[1][::3])
    if math.isnan(bad):
        assert gates[1].isnan().all()


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid"}, DEEPSEEK_V3])
def test_equal_logits_give_the_lowest_ids(device, options):
    ids, _ = route(torch.full((2, 256), 0.3, device=device), 8, **options)
    assert ids.tolist() == [list(range(8))] * 2


def test_a_dropped_group_loses_to_negative_scores(device):
    bias = torch.tensor([-1, -1.1, -2, -2], device=device)
    logits = torch.zeros(1, 4, device=device)
    ids, gates = route(logits, 2, scoring="sigmoid", bias=bias, groups=2, top_groups=1)
    assert ids.tolist() == [[0, 1]]
    assert gates[0].tolist() == pytest.approx([0.5, 0.5])


def test_huge_logits_do_not_overflow(device):
    logits = torch.tensor([[-3e4, 3e4, 3e4 - 1, 0]], device=device)
    ids, gates = route(logits, 2)
    assert ids.tolist() == [[1, 2]]
    assert gates[0].tolist() == pytest.approx([1 / (1 + math.e**-1), 1 / (1 + math.e)], rel=1e-5)
    assert route(logits - 1e5, 2, scoring="sigmoid")[1].tolist() == [[0, 0]]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_dtype_strides_and_leading_axes(device, dtype, layout):
    logits, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((10, 64), (64,)))
    expected = route(logits.float(), 4, bias=bias.float(), **DEEPSEEK_V3)
    for shape in ((10, 64), (2, 5, 64)):
        strided = laid_out(logits.view(shape), layout)
        got = route(strided, 4, bias=laid_out(bias, layout), **DEEPSEEK_V3)
        assert all(same_bits(g, e.view(*shape[:-1], 4)) for g, e in zip(got, expected, strict=True))


@pytest.mark.parametrize("lead", [(), (0,), (2, 0)])
def test_one_token_or_none(device, lead):
    ids, gates = route(torch.randn(*lead, 8, device=device), 2)
    assert ids.shape == gates.shape == (*lead, 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("autocast", [False, True])
def test_router_logits_keep_float32_precision(device, dtype, autocast):
    weight, x = (torch.randn(shape, device=device).to(dtype) for shape in ((16, 200), (2, 3, 200)))
    with torch.autocast(device, enabled=autocast):
        logits = Router(weight, 2).logits(x)
    assert row_error(logits, x.double() @ weight.double().T) < 2e-5
