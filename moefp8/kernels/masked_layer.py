"""Whole experts on a buffer of fixed capacity for each. The work follows the counts.

masked gate/up GEMM + activation + requantise -> masked down GEMM
"""

import torch
from torch import Tensor

from moefp8.core.checks import FP8
from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.core.experts import Experts
from moefp8.core.tensors import FP8Tensor
from moefp8.kernels.config.arguments import MASKED, Problem
from moefp8.kernels.extras import extras_of
from moefp8.kernels.masked import masked_gemm, masked_shape
from moefp8.kernels.runtime import launch, memory, support
from moefp8.kernels.tuning import heuristics
from moefp8.kernels.tuning.form import form_of
from moefp8.kernels.tuning.heuristics import Choice


def masked_experts(
    x: FP8Tensor,
    counts: Tensor,
    layer: Experts,
    out: Tensor,
    expected_rows: int,
    choice: Choice | None = None,
) -> None:
    """See `ops.masked_experts`. `choice` overrides the heuristic for the first GEMM, for tests."""
    if not out.numel():
        return
    (experts, capacity, hidden), inter, device = out.shape, layer.down.data.shape[2], out.device
    launch.check_index("x", "tiles", experts * capacity * blocks(inter))
    shape = masked_shape(experts, capacity, expected_rows, inter, hidden)
    sms, loop = launch.multiprocessors(device), support.path(device).loop
    choice = choice or heuristics.choose_masked(shape, form_of(layer), sms, loop)

    # The epilogue writes whole scale blocks.
    data = out.new_empty((experts, capacity, blocks(inter) * SCALE_BLOCK), dtype=FP8)
    scale = out.new_empty((experts, blocks(inter), capacity), dtype=torch.float32)
    h = FP8Tensor(data[..., :inter], scale.mT)
    # Temporaries stay referenced until the launch, so that no other thread is given their memory.
    tokens, weights = memory.addressable(x.data), memory.addressable_weight(layer.gate_up)
    counts, (extras, _kept) = counts.contiguous(), extras_of(layer)
    counter = out.new_zeros(1, dtype=torch.int32) if choice.counted else None
    problem = Problem(
        layout=MASKED,
        experts=experts,
        m=capacity,
        n=inter,
        k=hidden,
        blocks=choice.blocks,
        streamed=choice.streamed,
        early=False,
        sizes=counts.data_ptr(),
        counter=0 if counter is None else counter.data_ptr(),
    )
    operands = launch.matrix(tokens, x.scale), launch.matrix(*weights), launch.matrix(*h)
    launch.one(device, choice.spec, problem, *operands, extras.curve, extras.gate_up_bias)
    masked_gemm(h, layer.down, counts, out, expected_rows)  # type: ignore[arg-type]
