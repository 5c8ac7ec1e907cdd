"""Quantising and routing as operations of their own."""

import torch
from torch import Tensor

from moefp8.core.routing import SCORINGS, RoutingRule
from moefp8.kernels.config.arguments import Routing, Rows, Sort
from moefp8.kernels.config.spec import MAX_EXPERTS, QuantizeSpec, RouteSpec
from moefp8.kernels.runtime import launch, memory

NO_SORT = Sort._make([0] * len(Sort._fields))
NO_ROUTING = Routing._make([0] * len(Routing._fields))._replace(scale=0.0)


def quantize(x: Tensor, data: Tensor, scale: Tensor) -> None:
    """Fill `data` and `scale`, which come from `empty_quantized(x)`."""
    if x.numel() == 0:
        return
    width = x.shape[-1]
    launch.check_index("x", "blocks or channels", max(scale.numel(), width))
    flat = memory.addressable(x.reshape(-1, width))
    rows = Rows(
        height=len(flat),
        width=width,
        group=x.shape[-2] if x.dim() > 1 else 1,
        address=flat.data_ptr(),
        stride=flat.stride(0) * flat.element_size(),
        data=data.data_ptr(),
        data_stride=data.stride(-2) if x.dim() > 1 else 0,
        scales=scale.data_ptr(),
    )
    launch.one(x.device, QuantizeSpec(launch.FLOAT_NAMES[x.dtype]), rows, NO_SORT, NO_ROUTING)


def route(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    logits, bias = logits.contiguous(), None if bias is None else bias.contiguous()
    ids, gates, job = routing_job(logits, bias, rule)
    if job.tokens:
        launch.one(logits.device, RouteSpec(), job)
    return ids, gates


def routing_job(
    logits: Tensor, bias: Tensor | None, rule: RoutingRule
) -> tuple[Tensor, Tensor, Routing]:
    """Empty ids and gates, and the arguments that fill them from contiguous logits and bias."""
    tokens, experts = logits.shape
    if experts > MAX_EXPERTS:
        raise ValueError(f"logits must have at most {MAX_EXPERTS} experts on a GPU, got {experts}")
    launch.check_index("logits", "tokens", tokens)
    ids = logits.new_empty((tokens, rule.top_k), dtype=torch.int32)
    gates = logits.new_empty((tokens, rule.top_k), dtype=torch.float32)
    job = Routing(
        tokens=tokens,
        experts=experts,
        top_k=rule.top_k,
        groups=rule.groups,
        top_groups=rule.top_groups,
        summed=2 if rule.group_score == "top2" else 1,
        scoring=SCORINGS.index(rule.scoring),
        normalize=rule.normalize,
        logit_type=launch.FLOAT_CODES[logits.dtype],
        bias_type=0 if bias is None else launch.FLOAT_CODES[bias.dtype],
        scale=float(rule.scale),
        logits=logits.data_ptr(),
        bias=0 if bias is None else bias.data_ptr(),
        ids=ids.data_ptr(),
        gates=gates.data_ptr(),
    )
    return ids, gates, job
