"""The expert layer."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from moefp8 import checks, ops, reference
from moefp8.autograd import inference_only
from moefp8.constants import blocks
from moefp8.layers.base import FP8Module, frozen
from moefp8.matmul import grouped_gemm
from moefp8.quant import quantize, quantize_weight

Activation = Callable[[Tensor, Tensor], Tensor]
ID_TYPES = (torch.int32, torch.int64)
GATE_TYPES = (*checks.FLOATS, torch.float64)


class FP8Experts(FP8Module):
    """E gated feed-forward experts in block-scaled FP8.

    gate_up is [E, 2I, H] with the gate's rows first, and down is [E, H, I]. Gate and up never
    share a scale block, so gate_up_scale is [E, 2 * ceil(I/128), ceil(H/128)].

    `activation(gate, up)` replaces `silu(gate) * up`, on float32 rows [N, I]. With it, or with
    `gate_up_bias` [E, 2I] or `down_bias` [E, H], the GEMMs run on the kernels but are not fused.
    """

    exact = ("gate_up_proj", "gate_up_proj_scale_inv", "down_proj", "down_proj_scale_inv")

    def __init__(
        self,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        *,
        activation: Activation | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        experts, hidden, inter = _check_weights(gate_up, gate_up_scale, down, down_scale)
        for name, bias, width in (
            ("gate_up_bias", gate_up_bias, 2 * inter),
            ("down_bias", down_bias, hidden),
        ):
            if bias is not None:
                checks.tensor(name, bias, checks.FLOATS, (experts, width), down.device)
        if activation is not None and not callable(activation):
            raise TypeError(f"activation must be a function of (gate, up), got {activation!r}")
        self.num_experts, self.hidden_size, self.intermediate_size = experts, hidden, inter
        self.gate_up_proj = frozen(gate_up)
        self.gate_up_proj_scale_inv = frozen(gate_up_scale)
        self.down_proj = frozen(down)
        self.down_proj_scale_inv = frozen(down_scale)
        self.gate_up_proj_bias = frozen(gate_up_bias)
        self.down_proj_bias = frozen(down_bias)
        self.activation = activation

    @classmethod
    def from_fp8(
        cls,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        **options: Any,
    ) -> Self:
        """Keep these tensors, with no copy."""
        return cls(gate_up, gate_up_scale, down, down_scale, **options)

    @classmethod
    def from_float(cls, gate_up: Tensor, down: Tensor, **options: Any) -> Self:
        """Quantise gate_up [E, 2I, H], gate rows first, and down [E, H, I]."""
        experts, hidden, inter = checks.tensor("down", down, checks.FLOATS, ("E", "H", "I")).shape
        checks.tensor("gate_up", gate_up, checks.FLOATS, (experts, 2 * inter, hidden), down.device)
        data, scale = quantize_weight(gate_up.unflatten(1, (2, inter)))
        return cls(data.flatten(1, 2), scale.flatten(1, 2), *quantize_weight(down), **options)

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        """Sum, for each token of x [..., H], its experts `ids` [..., top_k] times their `gates`.

        An id outside [0, E) adds nothing.
        """
        weights = (
            self.gate_up_proj,
            self.gate_up_proj_scale_inv,
            self.down_proj,
            self.down_proj_scale_inv,
        )
        device = weights[0].device
        checks.tensor("x", x, checks.FLOATS, ("...", self.hidden_size), device)
        checks.tensor("ids", ids, ID_TYPES, (*x.shape[:-1], "top_k"), device)
        checks.tensor("gates", gates, GATE_TYPES, ids.shape, device)
        rows = x
        if x.dim() != 2:
            rows = x.reshape(-1, self.hidden_size)
            ids, gates = (t.reshape(rows.shape[0], t.shape[-1]) for t in (ids, gates))
        if self.activation is self.gate_up_proj_bias is self.down_proj_bias is None:
            y = inference_only(ops.experts, rows, ids, gates, *weights)
        else:
            y = inference_only(self._unfused, rows, ids, gates)
        return y if x.dim() == 2 else y.view(x.shape)

    def _unfused(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        """The layer from its separate operations, with any activation and biases between them."""
        experts, inter = self.num_experts, self.intermediate_size
        known = (ids >= 0) & (ids < experts)
        owner, order = torch.where(known, ids, experts).flatten().sort()
        every_expert = torch.arange(experts, device=x.device)
        ends = torch.searchsorted(owner, every_expert, right=True, out_int32=True)
        owner = owner.clamp_max(experts - 1)
        data, scale = quantize(x)
        token = order // max(1, ids.shape[1])
        a = data[token], scale[token]
        weights = self.gate_up_proj.chunk(2, 1), self.gate_up_proj_scale_inv.chunk(2, 1)
        gate, up = (
            grouped_gemm(a, b, ends, out=x.new_empty((token.shape[0], inter), dtype=torch.float32))
            for b in zip(*weights, strict=True)
        )
        if self.gate_up_proj_bias is not None:
            bias = self.gate_up_proj_bias[owner]
            gate, up = gate + bias[:, :inter], up + bias[:, inter:]
        h = (self.activation or swiglu)(gate, up)
        y = grouped_gemm(quantize(h), (self.down_proj, self.down_proj_scale_inv), ends)
        if self.down_proj_bias is not None:
            y = y + self.down_proj_bias[owner]
        rows = torch.empty_like(y).index_copy_(0, order, y).view(*ids.shape, self.hidden_size)
        return reference.weighted_sum(rows, gates, known).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size})"


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def _check_weights(
    gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, down_scale: Tensor
) -> tuple[int, int, int]:
    """Return (E, H, I)."""
    fp8, float32 = (reference.FP8,), (torch.float32,)
    experts, hidden, inter = checks.tensor("down", down, fp8, ("E", "H", "I")).shape
    if 0 in down.shape:
        raise ValueError(f"down must have shape [E, H, I], all above 0, got {list(down.shape)}")
    h, i = blocks(hidden), blocks(inter)
    checks.tensor("gate_up", gate_up, fp8, (experts, 2 * inter, hidden), down.device)
    checks.tensor("gate_up_scale", gate_up_scale, float32, (experts, 2 * i, h), down.device)
    checks.tensor("down_scale", down_scale, float32, (experts, h, i), down.device)
    return experts, hidden, inter
