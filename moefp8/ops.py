"""The operations on checked arguments: each runs its kernels or its PyTorch twin.

They are registered with `torch.library` for `torch.compile` and other tracers. Eager calls skip the
dispatcher, which would cost more host time than the launches.

`batch_invariant` only concerns the twins: the kernels always give a row the same bits.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from moefp8 import kernels, offload, reference
from moefp8.core import flat
from moefp8.core.experts import Experts
from moefp8.core.formats import FP8Tensor
from moefp8.core.projection import Fused, Linear
from moefp8.core.routing import RoutingRule
from moefp8.reference import quick

R = TypeVar("R")
_NOTHING = Fused()


def _is_traced(tensor: Tensor) -> bool:
    """Whether someone must see the operation as a whole, or there are no values to run it on."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or (torch._C._are_functorch_transforms_active() and _is_functionalised())
    )


def _is_functionalised() -> bool:
    """Tensors then look plain, and have the address 0. Other transforms refuse to give one."""
    stack = torch._C._functorch.get_interpreter_stack()
    return any(level.key() == torch._C._functorch.TransformType.Functionalize for level in stack)


def _operation(
    fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    def register(function: Callable[..., R]) -> Callable[..., R]:
        name = f"moefp8::{function.__name__}"
        registered = torch.library.custom_op(name, function, mutates_args=mutates)
        registered.register_fake(fake)

        @functools.wraps(function)
        def call(*args: Any) -> R:
            return (registered if _is_traced(args[0]) else function)(*args)

        return call

    return register


def _no_result(*args: object) -> None:
    return None


def _product(batch_invariant: bool) -> reference.Product:
    return reference.invariant_gemm if batch_invariant else reference.gemm


def _routing_like(logits: Tensor, bias: object, top_k: int, *options: object) -> tuple:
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
def gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Tensor, early: bool = False
) -> None:
    """With `early`, b is read while the kernel before still runs, and must not be its result."""
    if kernels.run_on(a.device):
        kernels.gemm(FP8Tensor(a, a_scale), FP8Tensor(b, b_scale), out, early=early)
    else:
        out.copy_(reference.gemm(FP8Tensor(a, a_scale), FP8Tensor(b, b_scale)))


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
        kernels.grouped_gemm(FP8Tensor(a, a_scale), FP8Tensor(b, b_scale), ends, out)
    else:
        reference.grouped_gemm(
            FP8Tensor(a, a_scale), FP8Tensor(b, b_scale), ends, out, _product(batch_invariant)
        )


@_operation(fake=_no_result, mutates=("out",))
def labelled_gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, labels: Tensor, out: Tensor
) -> None:
    path = kernels.labelled_gemm if kernels.run_on(a.device) else reference.labelled_gemm
    path(FP8Tensor(a, a_scale), FP8Tensor(b, b_scale), labels, out)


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
        kernels.masked_gemm(
            FP8Tensor(a, a_scale), FP8Tensor(b, b_scale), counts, out, expected_rows
        )
    else:
        reference.masked_gemm(
            FP8Tensor(a, a_scale), FP8Tensor(b, b_scale), counts, out, _product(batch_invariant)
        )


def route(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    return _route(logits, bias, *rule) if _is_traced(logits) else _run_route(logits, bias, rule)


def experts(
    x: Tensor, ids: Tensor, gates: Tensor, layer: Experts, out: Tensor | None = None
) -> Tensor:
    """The activation must be fusable. `out` may be x itself."""
    if not _is_traced(x):
        return _run_experts(x, ids, gates, layer, out)
    y = _experts(x, ids, gates, *flat.flattened(layer))
    return y if out is None else out.copy_(y)


def masked_experts(
    x: FP8Tensor, counts: Tensor, layer: Experts, out: Tensor, expected_rows: int
) -> None:
    """The first `counts[e]` rows of x [E, capacity, H] through expert e. `out`'s others are spoilt.

    For a server, which does not trace it: FP8 weights, a fusable activation and no norm.
    """
    if kernels.run_on(out.device):
        kernels.masked_experts(x, counts, layer, out, expected_rows)
    else:
        reference.masked_experts(x, counts, layer, out)
    if layer.down_bias is not None:
        out += layer.down_bias[:, None]


def routed_experts(
    x: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    rule: RoutingRule,
    layer: Experts,
    added: Tensor | None = None,
) -> Tensor:
    """`route`, and then `experts`. `added` has the shape of x, and is added to the result."""
    if _is_traced(x):
        return _routed_experts(x, *flat.flattened(layer), logits, bias, *rule, added)
    return _run_routed_experts(x, logits, bias, rule, layer, added)


def project(x: Tensor, linears: Sequence[Linear], fused: Fused = _NOTHING) -> list[Tensor]:
    """Each linear's result for x [T, K], and after a norm also the normed x.

    For a few tokens this is one launch, which reads the weights while the kernel before it runs.
    So they must not be that kernel's result.
    """
    if not x.is_cuda or x.requires_grad:
        return reference.project(x, linears, fused)
    if _is_traced(x):
        return _project(x, *flat.flattened_projection(linears, fused))
    return _run_project(x, linears, fused)


def _run_project(x: Tensor, linears: Sequence[Linear], fused: Fused) -> list[Tensor]:
    if kernels.run_on(x.device, "bf16") and (results := kernels.project(x, linears, fused)):
        return results
    return [t.contiguous() for t in reference.project(x, linears, fused)]


def _run_route(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    return (kernels.route if kernels.run_on(logits.device, "bf16") else reference.route)(
        logits, bias, rule
    )


def _run_experts(
    x: Tensor, ids: Tensor, gates: Tensor, layer: Experts, out: Tensor | None = None
) -> Tensor:
    if layer.offloaded:
        y = offload.experts(x, ids, gates, layer, _run_experts)
    elif kernels.run_on(x.device, layer.precision):
        return kernels.experts(x, ids, gates, layer, out=out)
    else:
        y = (quick.experts if quick.suits(x, layer) else reference.experts)(x, ids, gates, layer)
    return y if out is None else out.copy_(y)


def _run_routed_experts(
    x: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    rule: RoutingRule,
    layer: Experts,
    added: Tensor | None,
) -> Tensor:
    if kernels.run_on(x.device, layer.precision) and not layer.offloaded:
        return kernels.routed_experts(x, logits, bias, rule, layer, added)
    y = _run_experts(x, *_run_route(logits, bias, rule), layer)
    return y if added is None else y.add_(added)


# `torch.library` takes no records, so here they are spelt out.


@torch.library.custom_op("moefp8::route", mutates_args=())
def _route(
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
    rule = RoutingRule(top_k, scoring, groups, top_groups, group_score, normalize, scale)
    return _run_route(logits, bias, rule)


@torch.library.custom_op("moefp8::experts", mutates_args=())
def _experts(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    tensors: Sequence[Tensor | None],
    words: str,
    numbers: Sequence[float],
) -> Tensor:
    return _run_experts(x, ids, gates, flat.layer_of(tensors, words, numbers))


@torch.library.custom_op("moefp8::routed_experts", mutates_args=())
def _routed_experts(
    x: Tensor,
    tensors: Sequence[Tensor | None],
    words: str,
    numbers: Sequence[float],
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    groups: int,
    top_groups: int,
    group_score: str,
    normalize: bool,
    scale: float,
    added: Tensor | None,
) -> Tensor:
    rule = RoutingRule(top_k, scoring, groups, top_groups, group_score, normalize, scale)
    return _run_routed_experts(x, logits, bias, rule, flat.layer_of(tensors, words, numbers), added)


@torch.library.custom_op("moefp8::project", mutates_args=())
def _project(
    x: Tensor, tensors: Sequence[Tensor | None], words: str, numbers: Sequence[float]
) -> list[Tensor]:
    return _run_project(x, *flat.projection_of(tensors, words, numbers))


@_project.register_fake
def _projections_like(x: Tensor, *rest: Any) -> list[Tensor]:
    return kernels.empty_projections(x, *flat.projection_of(*rest))


_route.register_fake(_routing_like)
_experts.register_fake(lambda x, *rest: x.new_empty(x.shape))
_routed_experts.register_fake(lambda x, *rest: x.new_empty(x.shape))
