"""A router, and a whole mixture-of-experts block."""

from typing import Any

import torch
from torch import Tensor, nn

from moefp8 import ops, reference
from moefp8.core import checks
from moefp8.core.activation import Activation
from moefp8.core.autograd import inference_only
from moefp8.core.experts import Experts
from moefp8.core.projection import Linear, RMSNorm
from moefp8.core.routing import RoutingRule
from moefp8.layers import block
from moefp8.layers.base import FP8Module, frozen
from moefp8.layers.block import Block, Shared
from moefp8.layers.quantized import QuantizedExperts
from moefp8.routing import route

_NO_NORM_OR_RESIDUAL = {"norm": None, "residual": False}


class Router(FP8Module):
    """Logits from `weight` [E, H], then `route` with the given options."""

    exact = ("bias",)  # neighbouring biases differ by less than BF16 can hold

    def __init__(
        self, weight: Tensor, top_k: int, *, bias: Tensor | None = None, **route_options: Any
    ) -> None:
        super().__init__()
        checks.tensor("weight", weight, checks.FLOATS, ("E", "H"))
        if bias is not None:
            checks.tensor("bias", bias, checks.FLOATS, weight.shape[:1], weight.device)
        route(torch.empty(0, len(weight), device="cpu"), top_k, **route_options)  # checks them
        self.weight, self.bias = frozen(weight), frozen(bias)
        self.top_k, self.route_options = top_k, route_options

    def _is_kept(self, tensor: Tensor) -> bool:
        return tensor.dtype == torch.float32

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return ids and gates [..., top_k] for x [..., H]."""
        return route(self.logits(x), self.top_k, bias=self.bias, **self.route_options)

    def logits(self, x: Tensor) -> Tensor:
        """In float32: rounding them to BF16 would tie experts that differ."""
        weight = self.weight
        checks.tensor("x", x, checks.FLOATS, ("...", weight.shape[1]), weight.device)
        rows = x.reshape(-1, x.shape[-1])
        return ops.project(rows, [Linear(weight, wide=True)])[0].view(*x.shape[:-1], len(weight))


class SharedExpert(nn.Module):
    """`down(activation(gate(x), up(x)))`, times `sigmoid(share(x))` if there is a `share`.

    In an `FP8MoE`, its products join the block's launches if they are plain `nn.Linear`s.
    """

    def __init__(
        self,
        gate: nn.Module,
        up: nn.Module,
        down: nn.Module,
        *,
        activation: Activation | None = None,
        share: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if activation is not None and not (type(activation) is Activation and activation.gated):
            raise TypeError(f"activation must be an Activation with a gate, got {activation!r}")
        self.gate, self.up, self.down, self.share = gate, up, down, share
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        h = (self.activation or reference.swiglu)(self.gate(x).float(), self.up(x).float())
        y = self.down(h.to(x.dtype))
        return y if self.share is None else y * self.share(x).sigmoid()


class FP8MoE(nn.Module):
    """Route each token, run its experts, and add `shared(x)` if there is one.

    With a `norm`, all of them are given `norm(x)`. With `residual`, x itself is added too.
    """

    def __init__(
        self,
        router: nn.Module,
        experts: nn.Module,
        shared: nn.Module | None = None,
        *,
        norm: nn.Module | None = None,
        residual: bool = False,
    ) -> None:
        super().__init__()
        parts = {"router": router, "experts": experts, "shared": shared, "norm": norm}
        for name, part in parts.items():
            if not callable(part) and (part is not None or name in ("router", "experts")):
                raise TypeError(f"{name} must be a module, got {type(part).__name__}")
        checks.flag("residual", residual)
        if isinstance(router, Router) and hasattr(experts, "num_experts"):
            shape = (experts.num_experts, experts.hidden_size)
            checks.tensor("router.weight", router.weight, checks.FLOATS, shape)  # type: ignore[arg-type]
        self.router, self.experts, self.shared = router, experts, shared
        self.norm, self.residual = norm, residual

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of earlier versions know neither."""
        super().__setstate__(state if "residual" in state else state | _NO_NORM_OR_RESIDUAL)

    def forward(self, x: Tensor) -> Tensor:
        router: Any = self.router
        experts: Any = self.experts
        if is_plain(router, Router) and is_plain(experts, QuantizedExperts) and experts.fused:
            return self._as_one(router, experts.as_record(), x)
        tokens = x if self.norm is None else self.norm(x)
        y = experts(tokens, *router(tokens))
        y = y if self.shared is None else y + self.shared(tokens)
        return x + y if self.residual else y

    def _as_one(self, router: Router, layer: Experts, x: Tensor) -> Tensor:
        """With each part that is plain as a record, so that the kernels can fuse it."""
        experts, hidden, _ = layer.sizes
        checks.tensor("x", x, checks.FLOATS, ("...", hidden), layer.down.data.device)
        checks.tensor("router.weight", router.weight, checks.FLOATS, (experts, hidden), x.device)
        rule = RoutingRule(router.top_k, **router.route_options)
        rule.check(router.weight.T, router.bias)
        norm = _norm_record(self.norm, x)
        outside = self.norm is not None and norm is None
        tokens = self.norm(x) if self.norm is not None and outside else x
        shared = _shared_record(self.shared, tokens)
        whole = Block(Linear(router.weight, wide=True), router.bias, rule, layer, shared, norm)
        whole = whole._replace(residual=self.residual and not outside)
        y = inference_only(block.run, whole, tokens.reshape(-1, hidden)).view(x.shape)
        if shared is None and self.shared is not None:
            y = y + self.shared(tokens if norm is None else reference.normed(x, norm))
        return x + y if self.residual and outside else y


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling the module would run nothing but the `forward` of this class."""
    own = type(module)
    return (
        getattr(own, "forward", None) is kind.forward
        and own.__call__ is kind.__call__
        and not (
            module._forward_hooks
            or module._forward_pre_hooks
            or "forward" in module.__dict__
            or torch.nn.modules.module._has_any_global_hook()
        )
    )


def _norm_record(norm: Any, x: Tensor) -> RMSNorm | None:
    if not is_plain(norm, nn.RMSNorm) or norm.weight is None or norm.eps is None:
        return None
    fits = norm.weight.shape == x.shape[-1:] and norm.weight.dtype == x.dtype
    return RMSNorm(norm.weight, norm.eps) if fits else None


def _shared_record(shared: Any, x: Tensor) -> Shared | None:
    if not is_plain(shared, SharedExpert):
        return None
    parts = [shared.gate, shared.up, shared.down] + ([] if shared.share is None else [shared.share])
    if not all(is_plain(part, nn.Linear) and part.weight.dtype == x.dtype for part in parts):
        return None
    gate, up, down, *share = [Linear(part.weight, part.bias) for part in parts]
    return Shared(gate, up, down, shared.activation, *share)
