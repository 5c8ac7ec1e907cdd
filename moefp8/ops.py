"""The operations on checked arguments: each runs its kernels or its PyTorch twin.

They are registered with `torch.library` for `torch.compile`. Eager calls skip the dispatcher,
which would cost more host time than the launches.

`batch_invariant` only concerns the twins: the kernels always give a row the same bits.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from moefp8 import kernels, reference

P = ParamSpec("P")
R = TypeVar("R")


def _operation(
    fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def register(function: Callable[P, R]) -> Callable[P, R]:
        name = f"moefp8::{function.__name__}"
        registered = torch.library.custom_op(name, function, mutates_args=mutates)
        registered.register_fake(fake)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return (registered if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return register


def _no_result(*args: object) -> None:
    return None


def _product(batch_invariant: bool) -> reference.Product:
    return reference.invariant_gemm if batch_invariant else reference.gemm


def _routing_like(logits: Tensor, bias: object, top_k: int, *options: object) -> reference.Pair:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@_operation(fake=kernels.empty_quantized)
def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    data, scale = kernels.empty_quantized(x)
    if kernels.run_on(x.device):
        kernels.quantize(x, data, scale)
    else:
        for target, values in zip((data, scale), reference.quantize(x), strict=True):
            target.copy_(values)
    return data, scale


@_operation(fake=_no_result, mutates=("out",))
def gemm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Tensor) -> None:
    if kernels.run_on(a.device):
        kernels.gemm((a, a_scale), (b, b_scale), out)
    else:
        out.copy_(reference.gemm((a, a_scale), (b, b_scale)))


@_operation(fake=_no_result, mutates=("out",))
def grouped_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    ends: Tensor,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    if kernels.run_on(a.device):
        kernels.grouped_gemm((a, a_scale), (b, b_scale), ends, out)
    else:
        reference.grouped_gemm((a, a_scale), (b, b_scale), ends, out, _product(batch_invariant))


@_operation(fake=_no_result, mutates=("out",))
def labelled_gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, labels: Tensor, out: Tensor
) -> None:
    path = kernels.labelled_gemm if kernels.run_on(a.device) else reference.labelled_gemm
    path((a, a_scale), (b, b_scale), labels, out)


@_operation(fake=_no_result, mutates=("out",))
def masked_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    counts: Tensor,
    out: Tensor,
    expected_rows: int,
    batch_invariant: bool = False,
) -> None:
    if kernels.run_on(a.device):
        kernels.masked_gemm((a, a_scale), (b, b_scale), counts, out, expected_rows)
    else:
        reference.masked_gemm((a, a_scale), (b, b_scale), counts, out, _product(batch_invariant))


@_operation(fake=_routing_like)
def route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    groups: int,
    top_groups: int,
    group_score: str,
    normalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    path = kernels.route if kernels.run_on(logits.device) else reference.route
    return path(logits, bias, top_k, scoring, groups, top_groups, group_score, normalize, scale)


@_operation(fake=lambda x, *rest: x.new_empty(x.shape))
def experts(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    batch_invariant: bool = False,
) -> Tensor:
    if kernels.run_on(x.device):
        return kernels.experts(x, ids, gates, (gate_up, gate_up_scale), (down, down_scale))
    weights = (gate_up, gate_up_scale), (down, down_scale)
    return reference.experts(x, ids, gates, *weights, batch_invariant)


@_operation(fake=lambda x, *rest: x.new_empty(x.shape))
def routed_experts(
    x: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    batch_invariant: bool,
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    groups: int,
    top_groups: int,
    group_score: str,
    normalize: bool,
    scale: float,
) -> Tensor:
    options = top_k, scoring, groups, top_groups, group_score, normalize, scale
    weights = (gate_up, gate_up_scale), (down, down_scale)
    if kernels.run_on(x.device):
        return kernels.routed_experts(x, logits, bias, options, *weights)
    return reference.experts(x, *reference.route(logits, bias, *options), *weights, batch_invariant)
