"""The expert layer."""

from typing import Any, Self

import torch
from torch import Tensor

from moefp8 import ops, reference
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.constants import blocks
from moefp8.core.experts import Experts, GateFunction
from moefp8.core.tensors import FP8Tensor
from moefp8.layers import unfused
from moefp8.layers.base import FP8Module, frozen
from moefp8.quant import quantize_weight


class FP8Experts(FP8Module):
    """E gated feed-forward experts in block-scaled FP8.

    gate_up is [E, 2I, H] with the gate's rows first, and down is [E, H, I]. Gate and up never
    share a scale block, so gate_up_scale is [E, 2 * ceil(I/128), ceil(H/128)].

    `activation(gate, up)` replaces `silu(gate) * up`, on float32 rows [N, I]. With it, or with
    `gate_up_bias` [E, 2I] or `down_bias` [E, H], the GEMMs run on the kernels but are not fused.

    With `batch_invariant`, the bits of a token's result depend only on its input, ids and gates.
    The kernels give that anyway. The PyTorch path takes longer for it.
    """

    exact = ("gate_up_proj", "gate_up_proj_scale_inv", "down_proj", "down_proj_scale_inv")
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None

    def __init__(
        self,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        *,
        activation: GateFunction | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        batch_invariant: bool = False,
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
        checks.flag("batch_invariant", batch_invariant)
        self.num_experts, self.hidden_size, self.intermediate_size = experts, hidden, inter
        self.gate_up_proj = frozen(gate_up)
        self.gate_up_proj_scale_inv = frozen(gate_up_scale)
        self.down_proj = frozen(down)
        self.down_proj_scale_inv = frozen(down_scale)
        self.register_parameter("gate_up_proj_bias", frozen(gate_up_bias))
        self.register_parameter("down_proj_bias", frozen(down_bias))
        self.activation, self.batch_invariant = activation, batch_invariant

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
        layer = self.as_record()
        checks.routed_tokens(x, ids, gates, self.hidden_size, layer.down.data.device)
        rows = x
        if x.dim() != 2:
            rows = x.reshape(-1, self.hidden_size)
            ids = ids.reshape(rows.shape[0], ids.shape[-1])
            gates = gates.reshape(ids.shape)
        y = inference_only(ops.experts if self.is_fused() else _unfused, rows, ids, gates, layer)
        return y if rows is x else y.view(x.shape)

    def as_record(self) -> Experts:
        """The weights and settings as they are now."""
        own: Any = self._parameters  # attribute look-ups on a Module cost a microsecond each
        gate_up, gate_up_scale = own["gate_up_proj"], own["gate_up_proj_scale_inv"]
        down, down_scale = own["down_proj"], own["down_proj_scale_inv"]
        # Code that assigns to each parameter's `data` gets round `_apply`.
        if not (
            gate_up.dtype == down.dtype == reference.FP8
            and gate_up_scale.dtype == down_scale.dtype == torch.float32
            and gate_up.device == gate_up_scale.device == down_scale.device == down.device
        ):
            _check_weights(gate_up, gate_up_scale, down, down_scale)
        return Experts(
            FP8Tensor(gate_up, gate_up_scale),
            FP8Tensor(down, down_scale),
            self.activation,
            own["gate_up_proj_bias"],
            own["down_proj_bias"],
            self.batch_invariant,
        )

    def is_fused(self) -> bool:
        own = self._parameters
        return self.activation is own["gate_up_proj_bias"] is own["down_proj_bias"] is None

    def extra_repr(self) -> str:
        return f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size})"


def _unfused(x: Tensor, ids: Tensor, gates: Tensor, layer: Experts) -> Tensor:
    return unfused.contiguous(layer, FP8Tensor(*ops.quantize(x)), ids, gates).to(x.dtype)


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
