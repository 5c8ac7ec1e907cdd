"""moefp8 is for inference: a backward pass must fail, not quietly miss a gradient."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("moefp8::refuse_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, like: Tensor) -> Tensor:
    """An operation of its own, so that `torch.compile` can trace the backward pass ahead."""
    raise RuntimeError("moefp8 is for inference only: its operations have no backward pass")


_refuse_gradient.register_fake(lambda grad, like: torch.empty_like(like))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *(_refuse_gradient(grad, like) for like in ctx.saved_tensors)


def _tracked(values: tuple) -> list[Tensor]:
    """The tensors that require a gradient, in records too."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.requires_grad:
                found.append(value)
        elif isinstance(value, tuple):
            found += _tracked(value)
    return found


def inference_only(operation: Callable[..., Any], *args: Any) -> Any:
    """Call an operation that returns tensors. Going backward through them raises."""
    if not torch.is_grad_enabled():
        return operation(*args)
    tracked = _tracked(args)
    if not tracked:
        return operation(*args)
    with torch.no_grad():
        result = operation(*args)
    if isinstance(result, Tensor):
        return _NoBackward.apply(result, *tracked)
    return tuple(_NoBackward.apply(t, *tracked) if t.is_floating_point() else t for t in result)


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Tensors made in inference mode could not be written by a later call outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield
