"""A router, and a whole mixture-of-experts block."""

from typing import Any

import torch
from torch import Tensor, nn

from moefp8 import ops
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.routing import RoutingRule
from moefp8.layers.base import FP8Module, frozen
from moefp8.layers.quantized import QuantizedExperts
from moefp8.routing import route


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
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            with torch.autocast(x.device.type, enabled=False):
                return self.logits(x)
        if x.is_cuda and x.dtype == weight.dtype != torch.float32 and not x.requires_grad:
            rows = torch.mm(x.reshape(-1, x.shape[-1]), weight.T, out_dtype=torch.float32)
            return rows.view(*x.shape[:-1], len(weight))
        return x.float() @ weight.float().T


class FP8MoE(nn.Module):
    """Route each token, run its experts, and add `shared(x)` if there is one."""

    def __init__(
        self, router: nn.Module, experts: nn.Module, shared: nn.Module | None = None
    ) -> None:
        super().__init__()
        for name, part in (("router", router), ("experts", experts), ("shared", shared)):
            if not callable(part) and (part is not None or name != "shared"):
                raise TypeError(f"{name} must be a module, got {type(part).__name__}")
        if isinstance(router, Router) and hasattr(experts, "num_experts"):
            shape = (experts.num_experts, experts.hidden_size)
            checks.tensor("router.weight", router.weight, checks.FLOATS, shape)  # type: ignore[arg-type]
        self.router, self.experts, self.shared = router, experts, shared

    def forward(self, x: Tensor) -> Tensor:
        router: Any = self.router
        experts: Any = self.experts
        if _is_plain(router, Router) and _is_plain(experts, QuantizedExperts) and experts.fused:
            y = _routed(router, experts, x)
        else:
            y = experts(x, *router(x))
        return y if self.shared is None else y + self.shared(x)


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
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


def _routed(router: Router, experts: QuantizedExperts, x: Tensor) -> Tensor:
    """Both as one operation, so that the kernel that sorts the tokens can also route them."""
    layer = experts.as_record()
    checks.tensor("x", x, checks.FLOATS, ("...", experts.hidden_size), layer.down.data.device)
    rows = x.reshape(-1, experts.hidden_size)
    logits = router.logits(rows)
    rule = RoutingRule(router.top_k, **router.route_options)
    rule.check(logits, router.bias)
    return inference_only(ops.routed_experts, rows, logits, router.bias, rule, layer).view(x.shape)
