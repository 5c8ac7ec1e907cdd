"""Whole experts in the masked layout, held to the layer that takes ids."""

import math

import pytest
import torch
from formulas import assert_layer_close
from helpers import poison_free_memory, random_experts, random_tokens
from variants import MASKED, forced, name

import moefp8
from moefp8 import Activation, kernels, ops, reference
from moefp8.core import graphs

CLAMPED = Activation(limit=1.0, alpha=1.702, up_offset=1.0)
UNGATED = Activation("relu2", gated=False)


def case(sizes, hidden, inter, device, activation, biased=False):
    """The layer, its operands with NaN in every spare row, the real rows' mask and their result."""
    experts, capacity = len(sizes), max(sizes) + 5
    layer = random_experts(experts, hidden, inter, device).as_record()
    layer = layer._replace(activation=activation)
    if layer.parts == 1:
        layer = layer._replace(gate_up=layer.gate_up.split(2, 1)[0])
    if biased:
        layer = layer._replace(
            gate_up_bias=torch.randn(layer.gate_up.data.shape[:2], device=device)
        )
    counts = torch.tensor(sizes, dtype=torch.int32, device=device)
    real = torch.arange(capacity, device=device) < counts[:, None]
    x = random_tokens(experts * capacity, hidden, device).view(experts, capacity, hidden)
    ids = real.nonzero()[:, :1]
    expected = reference.experts(x[real], ids, torch.ones_like(ids, dtype=torch.float32), layer)
    x = moefp8.quantize(x.masked_fill(~real[..., None], math.nan))
    out = torch.full(x.data.shape, math.nan, dtype=torch.bfloat16, device=device)
    return (x, counts, layer, out, max(sizes)), real, expected


@pytest.mark.parametrize("activation", [None, CLAMPED, UNGATED], ids=repr)
@pytest.mark.parametrize("sizes", [[0, 1, 7, 0], [130, 0, 64, 300]], ids=str)
def test_each_real_row_gets_its_experts_result(device, sizes, activation):
    operands, real, expected = case(sizes, 256, 256, device, activation)
    ops.masked_experts(*operands)
    assert_layer_close(operands[3][real], expected)
    assert operands[3][~real].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("spec", MASKED, ids=name)
def test_every_variant_gives_the_twins_result(spec):
    shapes = [([1, 127, 129, 0, 255], 640, 384), ([3, 0, 40], 200, 192), ([9] * 20, 1168, 128)]
    for i, shape in enumerate(shapes):
        activation = CLAMPED if spec.gated else UNGATED
        operands, real, expected = case(*shape, "cuda", activation, biased=i != 1)
        poison_free_memory("cuda")
        kernels.masked_experts(*operands, forced(spec, 6 if i else 132, counted=i == 1))
        assert_layer_close(operands[3][real], expected)
        assert operands[3][~real].isnan().all()


@pytest.mark.gpu
def test_a_graph_replays_with_new_counts():
    operands, real, expected = case([130, 0, 64, 9], 256, 256, "cuda", None)
    counts, wanted = operands[1], operands[1].clone()
    counts.zero_()
    graph, _ = graphs.capture(lambda: ops.masked_experts(*operands), counts.device)
    assert operands[3].isnan().all()
    counts.copy_(wanted)
    graph.replay()
    assert_layer_close(operands[3][real], expected)
