"""Each takes tokens [T, K], and any residual for its first result. It returns its results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefp8 import kernels, ops, reference
from moefp8.core.projection import Fused, Linear, RMSNorm
from moefp8.hf.routers.form import Logits
from moefp8.kernels.config.projection import PARTS
from moefp8.layers import block
from moefp8.layers.block import Block, Shared

TOKENS = 8  # in the largest batch whose layers are fused


class Products(NamedTuple):
    """Linears of one input. After a norm, the last result is the normed input."""

    linears: tuple[Linear, ...]
    norm: RMSNorm | None = None
    one_row: bool = False  # is all that the kernel takes

    def run(self, x: Tensor, residual: Tensor | None) -> list[Tensor]:
        project = _project(self, x)
        results = [*project(x, self.linears[:PARTS], Fused(self.norm, residual=residual))]
        x = x if self.norm is None else results.pop()
        for first in range(PARTS, len(self.linears), PARTS):
            results += project(x, self.linears[first : first + PARTS], Fused())
        return results if self.norm is None else [*results, x]

    def weights(self) -> list[Linear]:
        return list(self.linears)


class FeedForward(NamedTuple):
    parts: Shared
    norm: RMSNorm | None = None
    one_row: bool = False

    def run(self, x: Tensor, residual: Tensor | None) -> list[Tensor]:
        parts, project = self.parts, _project(self, x)
        gate, up = project(x, [parts.gate, parts.up], Fused(self.norm))[:2]
        return project(gate, [parts.down], Fused(None, up, parts.activation, None, residual))

    def weights(self) -> list[Linear]:
        return list(self.parts[:3])


class Mixture(NamedTuple):
    parts: Block
    norm: RMSNorm | None = None

    def run(self, x: Tensor, residual: Tensor | None) -> list[Tensor]:
        y = block.run(self.parts._replace(norm=self.norm, residual=residual is x), x)
        return [y if residual is None or residual is x else residual + y]

    def weights(self) -> list[Linear]:
        shared = self.parts.shared
        parts = [self.parts.router, *(shared if isinstance(shared, Shared) else ())]
        return [part for part in parts if isinstance(part, Linear)]


Job = Products | FeedForward | Mixture


class OwnLogits:
    """Those of a router that is more than one product in the tokens' dtype."""

    def __init__(self, router: Any, logits: Logits) -> None:
        self.router, self.logits = router, logits

    def __call__(self, x: Tensor) -> Tensor:
        return self.logits.of(self.router, x)


class OwnShared:
    """A shared expert that keeps its own code, and so does any gate of it."""

    def __init__(self, expert: Callable[..., Tensor], share: Callable[..., Tensor] | None) -> None:
        self.expert, self.share = expert, share

    def __call__(self, x: Tensor) -> Tensor:
        y = self.expert(x)
        return y if self.share is None else self.share(x).sigmoid() * y


def fitted(job: Job, x: Tensor) -> Job | None:
    """None unless its products get the kernel, since compiled code is faster than their twins.

    Several long rows may not fit a multiprocessor, where one does.
    """
    tensors: list[Any] = [t for own in job.weights() for t in own[:2] if t is not None]
    tensors += [] if job.norm is None else [job.norm.weight]
    if any(type(t) not in (Tensor, torch.nn.Parameter) or t.dtype != x.dtype for t in tensors):
        return None
    if all(_has_kernel(x, TOKENS, own, job.norm) for own in job.weights()):
        return job
    if not isinstance(job, Mixture) and all(
        _has_kernel(x, 1, own, job.norm) for own in job.weights()
    ):
        return job._replace(one_row=True)
    return None


def _has_kernel(x: Tensor, tokens: int, linear: Linear, norm: RMSNorm | None) -> bool:
    """On a CPU, where only tests come, the twins stand for it."""
    if not x.is_cuda:
        return True
    k = linear.weight.shape[1]
    fused = Fused(norm if norm is not None and len(norm.weight) == k else None)
    return kernels.run_on(x.device, "bf16") and bool(
        kernels.project(x.new_zeros(tokens, k), [linear], fused)
    )


def _project(job: Products | FeedForward, x: Tensor) -> Callable[..., list[Tensor]]:
    return reference.project if job.one_row and len(x) > 1 else ops.project
