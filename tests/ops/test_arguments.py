"""A bad argument raises an error that starts with its name."""

import re

import pytest
import torch
from helpers import FP8, random_activations, random_batch, random_experts, random_weights

from moefp8 import (
    FP8Experts,
    FP8Linear,
    FP8MoE,
    FP8Tensor,
    Router,
    gemm,
    grouped_gemm,
    masked_gemm,
    quantize,
    quantize_weight,
    route,
)
from moefp8.kernels.config.spec import MAX_EXPERTS

Z = torch.zeros
A, B = random_activations(4, 200), random_weights(130, 200)
A3, B3 = random_activations(2, 4, 200), random_weights(2, 130, 200)
SIZES = torch.tensor([1, 4], dtype=torch.int32)
LAYER = random_experts(3, 200, 192)
GATE_UP, GATE_UP_SCALE, DOWN, DOWN_SCALE = WEIGHTS = tuple(LAYER.parameters())
X, IDS, GATES = random_batch(LAYER, 4)
LOGITS = Z(4, 8)

WRONG_TYPES = [
    ("x", lambda: quantize([1.0])),
    ("x", lambda: quantize(Z(4, dtype=torch.float64))),
    ("w", lambda: quantize_weight(B.data)),
    ("data", lambda: FP8Tensor(Z(4, 200), A.scale).dequantize()),
    ("a", lambda: gemm(A.data, B)),
    ("a.data", lambda: gemm((A.data.float().to(torch.float8_e5m2), A.scale), B)),
    ("a.data", lambda: gemm(A[::-1], B)),
    ("b.scale", lambda: gemm(A, (B.data, B.scale.bfloat16()))),
    ("out", lambda: gemm(A, B, out=Z(4, 130, dtype=torch.int32))),
    ("ends", lambda: grouped_gemm(A, B3, SIZES.long())),
    ("ends", lambda: grouped_gemm(A, B3, [1, 4])),
    ("counts", lambda: masked_gemm(A3, B3, SIZES.float())),
    ("expected_rows", lambda: masked_gemm(A3, B3, SIZES, expected_rows=SIZES[0])),
    ("logits", lambda: route(LOGITS.long(), 2)),
    ("top_k", lambda: route(LOGITS, 2.0)),
    ("scale", lambda: route(LOGITS, 2, scale=None)),
    ("normalize", lambda: route(LOGITS, 2, normalize="no")),
    ("gate_up", lambda: FP8Experts.from_fp8(GATE_UP.float(), *WEIGHTS[1:])),
    ("down_scale", lambda: FP8Experts.from_fp8(*WEIGHTS[:3], DOWN_SCALE.half())),
    ("down", lambda: FP8Experts.from_float(GATE_UP.float(), DOWN)),
    ("activation", lambda: FP8Experts(*WEIGHTS, activation="gelu")),
    ("batch_invariant", lambda: FP8Experts(*WEIGHTS, batch_invariant="no")),
    ("x", lambda: LAYER(X.to(FP8), IDS, GATES)),
    ("x", lambda: LAYER(quantize(X), IDS, GATES)),
    ("ids", lambda: LAYER(X, GATES, IDS)),
    ("gates", lambda: LAYER(X, IDS, IDS)),
    ("weight", lambda: FP8Linear.from_float(B.data)),
    ("weight_scale", lambda: FP8Linear(B.data, None)),
    ("experts", lambda: FP8MoE(Router(Z(3, 200), 2), None)),
    ("shared", lambda: FP8MoE(Router(Z(3, 200), 2), LAYER, Z(3))),
]

WRONG_VALUES = [
    ("x", lambda: quantize(Z(()))),
    ("w", lambda: quantize_weight(Z(4))),
    ("scale", lambda: FP8Tensor(A.data, A.scale[:, :1]).dequantize()),
    ("scale", lambda: FP8Tensor(B.data, B.scale[:1]).dequantize()),
    ("a.data", lambda: gemm(A3, B)),
    ("a.scale", lambda: gemm((A.data, A.scale.T), B)),
    ("a.scale", lambda: gemm(B, B)),
    ("a.scale", lambda: gemm((A.data, A.scale.to("meta")), B)),
    ("b.data", lambda: gemm(A, random_weights(130, 128))),
    ("b.data", lambda: gemm(A, [t.to("meta") for t in B])),
    ("b.scale", lambda: gemm(A, A)),
    ("out", lambda: gemm(A, B, out=Z(130, 4))),
    ("out", lambda: gemm(A, B, out=Z(4, 130, device="meta"))),
    ("out", lambda: gemm(A, B, out=Z(130).expand(4, 130))),
    ("out", lambda: gemm(A, B, out=Z(600).as_strided((4, 130), (129, 1)))),
    ("out", lambda: gemm(A, B, out=Z(4, 130, requires_grad=True))),
    ("b.data", lambda: grouped_gemm(A, B, SIZES)),
    ("ends", lambda: grouped_gemm(A, B3, SIZES[:1])),
    ("ends", lambda: grouped_gemm(A, B3, SIZES.to("meta"))),
    ("b.data", lambda: masked_gemm(A3, random_weights(3, 130, 200), SIZES)),
    ("counts", lambda: masked_gemm(A3, B3, SIZES[None])),
    ("expected_rows", lambda: masked_gemm(A3, B3, SIZES, expected_rows=-1)),
    ("top_k", lambda: route(LOGITS, 0)),
    ("top_k", lambda: route(LOGITS, 9)),
    ("top_k", lambda: route(LOGITS, 3, groups=4, top_groups=1)),
    ("groups", lambda: route(LOGITS, 2, groups=3)),
    ("top_groups", lambda: route(LOGITS, 2, groups=2, top_groups=3)),
    ("scoring", lambda: route(LOGITS, 2, scoring="tanh")),
    ("group_score", lambda: route(LOGITS, 2, group_score="sum")),
    ("bias", lambda: route(LOGITS, 2, bias=Z(7))),
    ("gate_up", lambda: FP8Experts.from_float(GATE_UP.float().mT, DOWN.float())),
    ("down", lambda: FP8Experts.from_float(Z(0, 8, 4), Z(0, 4, 4))),
    ("gate_up_scale", lambda: FP8Experts(GATE_UP, GATE_UP_SCALE[:, :3], DOWN, DOWN_SCALE)),
    ("down_bias", lambda: FP8Experts(*WEIGHTS, down_bias=Z(200))),
    (
        "activation's result",
        lambda: FP8Experts(*WEIGHTS, activation=lambda gate, up: gate[:, ::2])(X, IDS, GATES),
    ),
    ("x", lambda: LAYER(X[:, :128], IDS, GATES)),
    ("x", lambda: LAYER(X.to("meta"), IDS, GATES)),
    ("ids", lambda: LAYER(X, IDS[:3], GATES[:3])),
    ("ids", lambda: LAYER(X, IDS[:, 0], GATES[:, 0])),
    ("ids", lambda: LAYER(X, IDS.to("meta"), GATES)),
    ("gates", lambda: LAYER(X, IDS, GATES[:, :1])),
    ("gates", lambda: LAYER(X, IDS, GATES.to("meta"))),
    ("bias", lambda: FP8Linear(*B, Z(200))),
    ("x", lambda: FP8Linear(*B)(Z(4, 130))),
    ("top_k", lambda: Router(Z(3, 200), 4)),
    ("x", lambda: Router(Z(3, 200), 2)(Z(4, 3))),
    ("router.weight", lambda: FP8MoE(Router(Z(4, 200), 2), LAYER)),
]


@pytest.mark.parametrize(
    "error, name, call",
    [(TypeError, *case) for case in WRONG_TYPES] + [(ValueError, *case) for case in WRONG_VALUES],
)
def test_the_error_names_the_argument(error, name, call):
    with pytest.raises(error, match=rf"^{re.escape(name)} must .*(got|inference only)"):
        call()


@pytest.mark.gpu
def test_more_experts_than_the_kernels_take():
    layer = random_experts(MAX_EXPERTS + 1, 16, 16, "cuda")
    with pytest.raises(ValueError, match=f"at most {MAX_EXPERTS} experts"):
        layer(*random_batch(layer, 1))
    with pytest.raises(ValueError, match=f"at most {MAX_EXPERTS} experts"):
        route(Z(1, MAX_EXPERTS + 1, device="cuda"), 2)


@pytest.mark.gpu
def test_tensors_on_the_cpu_and_the_gpu():
    with pytest.raises(ValueError, match=r"^x must be on cpu .* got cuda:0"):
        LAYER(X.cuda(), IDS.cuda(), GATES.cuda())
    with pytest.raises(ValueError, match=r"^ends must be on cuda:0 .* got cpu"):
        grouped_gemm([t.cuda() for t in A], [t.cuda() for t in B3], SIZES)
