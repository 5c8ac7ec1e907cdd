"""A few tokens' products, with the steps that are fused around them."""

import random

import pytest
import torch
from formulas import activation
from helpers import ACTIVATIONS, poison_free_memory, row_error
from variants import LOOP

from moefp8 import Activation, kernels, ops
from moefp8.core.projection import Fused, Linear, RMSNorm
from moefp8.kernels.tuning.projection_choice import ProjectionChoice

BOUND = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3}


def random_case(rng, device, dtype):
    def draw(*shape):
        return torch.randn(shape, device=device).to(dtype)

    tokens, k = rng.randint(1, 8), rng.choice([8 * rng.randint(8, 400), 1024 * rng.randint(1, 3)])
    x, before = draw(tokens, 2, k)[:, 0] * 3, rng.choice(["nothing", "norm", "activation"])
    ends = rng.random() < 0.5
    linears = [
        Linear(
            draw(n, k) / k**0.5,
            rng.choice([None, draw(n)]),
            rng.random() < 0.3 and (i > 0 or not ends),
        )
        for i in range(rng.randint(1, 4))
        for n in [rng.choice([17, 64, rng.randint(16, 700)])]
    ]
    fused = Fused()
    if before == "norm":
        fused = Fused(RMSNorm(draw(k), 2.0, rng.choice([0.0, 1.0]), rng.random() < 0.5))
    elif before == "activation":
        fused = Fused(None, draw(tokens, 2, k)[:, 1], rng.choice([None, ACTIVATIONS["clamped"]]))
    if ends:
        residual = draw(tokens, len(linears[0].weight) + 1)[:, 1:]
        fused = fused._replace(gate=rng.choice([None, draw(tokens, 1)]), residual=residual)
    return x, linears, fused


def formula(x, linears, fused):
    x = x.double()
    if norm := fused.norm:
        x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
        x = x * (norm.offset + norm.weight.double())
    if fused.up is not None:
        x = activation(fused.activation or Activation(), x, fused.up.double())
    results = [x @ w.double().T + (0 if bias is None else bias) for w, bias, _ in linears]
    if fused.gate is not None:
        results[0] = results[0] / (1 + (-fused.gate.double()).exp())
    if fused.residual is not None:
        results[0] = results[0] + fused.residual
    return results + [x] * bool(norm)


def assert_right(got, x, linears, fused):
    for own, expected in zip(got, formula(x, linears, fused), strict=True):
        assert own.is_contiguous() and row_error(own, expected) < BOUND[x.dtype]
    wide = [own.dtype == torch.float32 for own in got[: len(linears)]]
    assert wide == [linear.wide for linear in linears]


@pytest.mark.parametrize("dtype", BOUND)
def test_random_cases(device, dtype):
    rng = random.Random(0)
    for _ in range(40 if device == "cuda" else 8):
        case = random_case(rng, device, dtype)
        poison_free_memory(device, 8)
        assert_right(ops.project(*case), *case)


@pytest.mark.gpu
@pytest.mark.skipif(LOOP != "hopper", reason="only Hopper has the kernel")
@pytest.mark.parametrize("dtype", BOUND)
def test_any_grid_and_ring_give_the_same_bits(dtype):
    rng = random.Random(1)
    for _ in range(30):
        case = random_case(rng, "cuda", dtype)
        choice = ProjectionChoice(rng.choice([1, 3, 132]), rng.randint(1, 6))
        got = kernels.project(*case, choice)
        assert_right(got, *case)
        assert all(map(torch.equal, got, kernels.project(*case)))


@pytest.mark.gpu
def test_what_the_kernel_cannot_address_goes_to_the_twin():
    x, weight = (
        torch.randn(3, 65, device="cuda").bfloat16(),
        torch.randn(64, 64, device="cuda").bfloat16(),
    )
    for case in ((x[:, 1:], weight), (x[:, :64].contiguous(), weight.T), (weight[:9], weight)):
        arguments = case[0], [Linear(case[1])], Fused()
        assert kernels.project(*arguments) is None
        assert_right(ops.project(*arguments), *arguments)


def test_the_registered_operation_gives_the_same(device):
    from moefp8.core import flat

    rng = random.Random(2)
    for _ in range(6):
        x, linears, fused = random_case(rng, device, torch.bfloat16)
        arguments = x, *flat.flattened_projection(linears, fused)
        assert all(
            map(torch.equal, torch.ops.moefp8.project(*arguments), ops.project(x, linears, fused))
        )
        torch.library.opcheck(torch.ops.moefp8.project, arguments, test_utils="test_faketensor")
