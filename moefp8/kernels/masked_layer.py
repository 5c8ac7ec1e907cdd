"""Whole experts on a buffer of fixed capacity for each."""

from torch import Tensor

from moefp8.core.constants import blocks
from moefp8.core.experts import Experts
from moefp8.core.formats import FP8Tensor
from moefp8.kernels import product
from moefp8.kernels.config.arguments import MASKED
from moefp8.kernels.extras import extras_of
from moefp8.kernels.masked import masked_shape, real_rows
from moefp8.kernels.plans.masked import COUNTER_BYTES, MaskedAddresses, MaskedPlan
from moefp8.kernels.runtime import card, launch, memory, support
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
    (experts, hidden, inter), capacity, device = layer.sizes, out.shape[1], out.device
    launch.check_index("x", "tiles", max(experts * capacity * blocks(inter), out.numel() // 512))
    shape = masked_shape(experts, capacity, expected_rows, inter, hidden)
    gpu, loop = card.of(device), support.path(device).loop
    first = choice or heuristics.choose_masked(shape, form_of(layer), gpu, loop)
    second = product.choose(MASKED, shape._replace(n=hidden, k=inter), out)
    plan = MaskedPlan(experts, capacity, hidden, inter, first, second)
    # Temporaries stay referenced until the launch, so that no other thread is given their memory.
    tokens, counts = memory.addressable(x.data), counts.contiguous()
    gate_up, down = launch.weight_matrix(layer.gate_up), launch.weight_matrix(layer.down)
    scratch, (extras, _kept) = memory.scratch(plan.scratch_bytes, device), extras_of(layer)
    if first.counted or second.counted:
        scratch[:COUNTER_BYTES].zero_()
    with product.storable(out, lambda: real_rows(counts, capacity)) as result:
        operands = launch.matrix(tokens, x.scale), counts.data_ptr(), gate_up[0], down[0]
        call = MaskedAddresses(*operands, scratch.data_ptr(), launch.matrix(result), extras)
        for spec, records in plan.steps(call):
            launch.one(device, spec, *records)
