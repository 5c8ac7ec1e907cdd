"""The fused expert layer: it picks a plan, and runs long batches in chunks."""

import functools
from typing import Any

import torch
from torch import Tensor

from moefp8.core.constants import ceil_div, round_up
from moefp8.core.experts import Experts
from moefp8.core.routing import RoutingRule
from moefp8.kernels import first_use
from moefp8.kernels.config.arguments import Routing
from moefp8.kernels.config.spec import MAX_EXPERTS, SMALL_BLOCK, VECTOR, WARP
from moefp8.kernels.extras import NO_EXTRAS, extras_of
from moefp8.kernels.plans import grouped
from moefp8.kernels.plans.call import Addresses, Sizes
from moefp8.kernels.plans.grouped import GroupedPlan
from moefp8.kernels.plans.strips import StripPlan
from moefp8.kernels.rowwise import NO_ROUTING, route, routing_job
from moefp8.kernels.runtime import cache, card, launch, memory, support
from moefp8.kernels.runtime.cache import Kernel
from moefp8.kernels.tuning import layer_choice, strip_choice
from moefp8.kernels.tuning.form import Form, form_of
from moefp8.kernels.tuning.heuristics import Choice
from moefp8.kernels.tuning.strip_choice import StripChoice

SCRATCH_LIMIT = 9 * 2**28  # bytes; longer batches run in chunks
ROUTED_TOKENS = SMALL_BLOCK // WARP  # the sorting block can route this many, a warp to each
ROUTED_EXPERTS = 1024  # for which those warps have room in shared memory


Plan = GroupedPlan | StripPlan
Choices = tuple[Choice, Choice] | StripChoice | None


@functools.lru_cache(maxsize=1024)
def _chunk_tokens(sizes: Sizes, operand: str, limit: int) -> int:
    """The size of equal chunks whose scratch is within the limit."""
    if sizes.experts > MAX_EXPERTS:
        raise ValueError(f"the kernels take at most {MAX_EXPERTS} experts, got {sizes.experts}")
    per_token = grouped.bytes_per_token(sizes, operand)
    return ceil_div(sizes.tokens, ceil_div(sizes.tokens, max(1, limit // per_token)))


@functools.lru_cache(maxsize=1024)
def _plan(
    sizes: Sizes,
    form: Form,
    x_type: torch.dtype,
    device: torch.device,
    sms: int,
    choices: Choices,
) -> tuple[Plan, str]:
    """And the architecture."""
    arch, loop = support.path(device)
    if form.expands and form.operand == "fp8" and not support.expands(device):
        raise RuntimeError(
            f"the {loop} main loop has no FP8 kernel for {form.weights}, and these weights were "
            f"put on {device} without being converted to FP8: move the module with .to(), or call "
            "its settle()"
        )
    dtype = launch.FLOAT_NAMES[x_type]
    choices = (
        choices
        or strip_choice.choose(*sizes, sms, loop, form, dtype)
        or layer_choice.choose(*sizes, card.of(device)._replace(sms=sms), loop, form)
    )
    if isinstance(choices, StripChoice):
        return StripPlan(sizes, form, dtype, choices), arch
    first_use.check(choices[1].spec, device)
    return grouped.plan(sizes, form, dtype, *choices), arch


@functools.lru_cache(maxsize=4096)
def _launches(plan: Plan, arch: str, *call: Any) -> list[tuple[Kernel, Any]]:
    """Torch's allocator hands out the same addresses again, so in decoding this is a look-up."""
    return [
        (cache.load(spec, arch), launch.prepared(records))
        for spec, records in plan.steps(Addresses(*call))
    ]


def _run_chunk(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    out: Tensor,
    sizes: Sizes,
    layer: Experts,
    choices: Choices,
    routing: Routing = NO_ROUTING,
    added: Tensor | None = None,
    least_scratch: int = 0,
) -> None:
    device, form = x.device, form_of(layer)
    plan, arch = _plan(sizes, form, x.dtype, device, launch.multiprocessors(device), choices)
    # Temporaries stay referenced until the launch, so that no other thread is given their memory.
    x, ids = memory.addressable(x), ids.contiguous()
    gates = (gates if gates.dtype in launch.FLOAT_CODES else gates.float()).contiguous()
    gate_up = launch.weight_matrix(layer.gate_up, form.expands)
    down = launch.weight_matrix(layer.down, form.expands)
    extras, _kept = extras_of(layer) if form.has_extras else (NO_EXTRAS, None)
    scratch = memory.scratch(max(plan.scratch_bytes, least_scratch), device)
    tokens = x.data_ptr(), x.stride(0) * x.element_size()
    chosen = ids.data_ptr(), ids.element_size(), gates.data_ptr(), gates.dtype
    places = scratch.data_ptr(), out.data_ptr()
    call: tuple = *tokens, *chosen, gate_up[0], down[0], *places, routing, extras
    if added is not None and plan.adds and added.stride(1) == 1:
        call, added = (*call, (added.data_ptr(), added.stride(0) * added.element_size())), None
    launch.run(device, _launches(plan, arch, *call))
    if added is not None:
        out[:, : sizes.hidden] += added


def _can_take(out: Tensor, x: Tensor) -> bool:
    """Whether the last kernel can write there. Chunks need an `out` that is x, or apart from it."""
    if out.dtype != x.dtype or x.shape[1] % VECTOR or not out.is_contiguous():
        return False
    start, size = out.data_ptr(), out.nbytes
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    apart = start + size <= x.data_ptr() or x.data_ptr() + last * x.element_size() < start
    return not start % memory.ALIGNMENT and (apart or (start == x.data_ptr() and x.is_contiguous()))


def experts(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    layer: Experts,
    choices: Choices = None,
    routing: Routing = NO_ROUTING,
    out: Tensor | None = None,
    added: Tensor | None = None,
) -> Tensor:
    """The layer, for x [T, H]. `choices` overrides the heuristic, for tests and sweeps.

    With `routing`, which is for a few tokens, the first launch fills `ids` and `gates`. Only
    then may there be rows like x, to be `added` to the result.
    """
    sizes = Sizes(*ids.shape, *layer.sizes)
    tokens, hidden = sizes.tokens, sizes.hidden
    if 0 in sizes:
        return x.new_zeros(x.shape) if out is None else out.zero_()
    y = (
        out
        if out is not None and _can_take(out, x)
        else x.new_empty((tokens, round_up(hidden, VECTOR)))
    )
    step = _chunk_tokens(sizes, layer.precision, SCRATCH_LIMIT)
    if step == tokens or routing is not NO_ROUTING:
        _run_chunk(x, ids, gates, y, sizes, layer, choices, routing, added)
    else:
        # A server measures its memory at its longest batch, so no shorter one may need more.
        run = functools.partial(_run_chunk, least_scratch=SCRATCH_LIMIT)
        for start in range(0, tokens, step):
            part = slice(start, start + step)
            fewer = sizes._replace(tokens=min(step, tokens - start))
            run(x[part], ids[part], gates[part], y[part], fewer, layer, choices)
    if out is None:
        return y[:, :hidden].contiguous() if hidden % VECTOR else y
    return out if y is out else out.copy_(y[:, :hidden])


def routed_experts(
    x: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    rule: RoutingRule,
    layer: Experts,
    added: Tensor | None = None,
) -> Tensor:
    """`route` and then `experts`. For a few tokens, the layer's own launches route them."""
    is_like_x = added is None or (added.shape, added.dtype, added.device) == (
        x.shape,
        x.dtype,
        x.device,
    )
    if len(x) > ROUTED_TOKENS or logits.shape[1] > ROUTED_EXPERTS or not is_like_x:
        y = experts(x, *route(logits, bias, rule), layer)
        return y if added is None else y.add_(added)
    logits, bias = logits.contiguous(), None if bias is None else bias.contiguous()
    ids, gates, job = routing_job(logits, bias, rule)
    return experts(x, ids, gates, layer, routing=job, added=added)
