"""The expert layer."""

from typing import Any, Self

import torch
from torch import Tensor

from moefp8 import ops
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.constants import blocks
from moefp8.core.experts import Experts, GateFunction, Norm, is_fusable, parts_of
from moefp8.core.mxfp4 import MXFP4Tensor
from moefp8.core.tensors import FP8Tensor
from moefp8.layers import unfused
from moefp8.layers.base import FP8Module, frozen
from moefp8.quant import quantize_weight

# By the dtype of the weights: their record, and the dtype of their scales.
_FORMATS: dict[torch.dtype, Any] = {
    checks.FP8: (FP8Tensor, torch.float32),
    torch.uint8: (MXFP4Tensor, torch.uint8),
}


class FP8Experts(FP8Module):
    """E feed-forward experts in block-scaled FP8.

    gate_up is [E, 2I, H] with the gate's rows first, and down is [E, H, I]. Gate and up never
    share a scale block, so gate_up_scale is [E, 2 * ceil(I/128), ceil(H/128)].

    `activation` replaces `silu(gate) * up`. An `Activation` is fused, and if it has no gate,
    gate_up holds the up rows alone. Any other function of float32 (gate, up) rows [N, I] runs
    between the GEMM kernels.

    `gate_up_bias` is [E, 2I] and `down_bias` [E, H]. With `norm_weight`, [E, H] or [H], an expert's
    result y becomes `rms(y) * norm_weight`, or with `norm_first` `rms(y * (1 + norm_weight))`.

    With `batch_invariant`, the bits of a token's result depend only on its input, ids and gates.
    The kernels give that anyway. The PyTorch path takes longer for it.
    """

    exact = ("gate_up_proj", "gate_up_proj_scale_inv", "down_proj", "down_proj_scale_inv")
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None
    norm_weight: Tensor | None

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
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-6,
        norm_first: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        if activation is not None and not callable(activation):
            raise TypeError(f"activation must be a function of (gate, up), got {activation!r}")
        self.activation, self.batch_invariant = activation, batch_invariant
        experts, hidden, inter = self._check_weights(gate_up, gate_up_scale, down, down_scale)
        _check_vectors(gate_up, down, gate_up_bias, down_bias, norm_weight)
        checks.number("norm_eps", norm_eps)
        if not norm_eps >= 0:
            raise ValueError(f"norm_eps must be at least 0, got {norm_eps}")
        checks.flag("norm_first", norm_first)
        checks.flag("batch_invariant", batch_invariant)
        self.num_experts, self.hidden_size, self.intermediate_size = experts, hidden, inter
        self.gate_up_proj = frozen(gate_up)
        self.gate_up_proj_scale_inv = frozen(gate_up_scale)
        self.down_proj = frozen(down)
        self.down_proj_scale_inv = frozen(down_scale)
        self.register_parameter("gate_up_proj_bias", frozen(gate_up_bias))
        self.register_parameter("down_proj_bias", frozen(down_bias))
        self.register_parameter("norm_weight", frozen(norm_weight))
        self.norm_eps, self.norm_first = float(norm_eps), norm_first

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
        parts = check_floats(gate_up, down, options.get("activation"))
        data, scale = quantize_weight(gate_up.unflatten(1, (parts, down.shape[2])))
        return cls(data.flatten(1, 2), scale.flatten(1, 2), *quantize_weight(down), **options)

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor, out: Tensor | None = None) -> Tensor:
        """Sum, for each token of x [..., H], its experts `ids` [..., top_k] times their `gates`.

        An id outside [0, E) adds nothing. The result goes into `out`, if given, which may be x.
        """
        layer = self.as_record()
        checks.routed_tokens(x, ids, gates, self.hidden_size, layer.down.data.device)
        if out is not None:
            checks.output("out", out, x.shape, x.device)
        rows, target = x, out
        if x.dim() != 2:
            rows = x.reshape(-1, self.hidden_size)
            ids = ids.reshape(rows.shape[0], ids.shape[-1])
            gates = gates.reshape(ids.shape)
            target = out.view(rows.shape) if out is not None and out.is_contiguous() else None
        if is_fusable(layer.activation):
            y = inference_only(ops.experts, rows, ids, gates, layer, target)
        else:
            y = inference_only(_unfused, rows, ids, gates, layer, *self.parameters())
        if out is None:
            return y if rows is x else y.view(x.shape)
        return out if y is target else out.copy_(y.view(x.shape))

    @property
    def fused(self) -> bool:
        """True unless `activation` is a callable other than an `Activation`."""
        return is_fusable(self.activation)

    def is_fused(self) -> bool:
        return self.fused

    def as_record(self) -> Experts:
        """The weights and settings as they are now."""
        own: Any = self._parameters  # attribute look-ups on a Module cost a microsecond each
        gate_up, gate_up_scale = own["gate_up_proj"], own["gate_up_proj_scale_inv"]
        down, down_scale = own["down_proj"], own["down_proj_scale_inv"]
        kind, scale_type = _FORMATS.get(down.dtype, (FP8Tensor, None))
        # Code that assigns to each parameter's `data`, or to `activation`, gets round all checks.
        if not (
            gate_up.dtype == down.dtype
            and gate_up_scale.dtype == down_scale.dtype == scale_type
            and gate_up.device == gate_up_scale.device == down_scale.device == down.device
            and gate_up.size(1) == parts_of(self.activation) * self.intermediate_size
        ):
            self._check_weights(gate_up, gate_up_scale, down, down_scale)
        gate_up_bias, down_bias = own["gate_up_proj_bias"], own["down_proj_bias"]
        norm_weight = own["norm_weight"]
        if not (gate_up_bias is down_bias is norm_weight is None):
            _check_vectors(gate_up, down, gate_up_bias, down_bias, norm_weight)
        return Experts(
            kind(gate_up, gate_up_scale),
            kind(down, down_scale),
            self.activation,
            gate_up_bias,
            down_bias,
            self.batch_invariant,
            None if norm_weight is None else Norm(norm_weight, self.norm_eps, self.norm_first),
        )

    def _check_weights(
        self, gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, down_scale: Tensor
    ) -> tuple[int, int, int]:
        """Return (E, H, I)."""
        fp8, float32, parts = (checks.FP8,), (torch.float32,), parts_of(self.activation)
        experts, hidden, inter = checks.tensor("down", down, fp8, ("E", "H", "I")).shape
        if 0 in down.shape:
            raise ValueError(f"down must have shape [E, H, I], all above 0, got {list(down.shape)}")
        h, i = blocks(hidden), blocks(inter)
        checks.tensor("gate_up", gate_up, fp8, (experts, parts * inter, hidden), down.device)
        checks.tensor("gate_up_scale", gate_up_scale, float32, (experts, parts * i, h), down.device)
        checks.tensor("down_scale", down_scale, float32, (experts, h, i), down.device)
        return experts, hidden, inter

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 0.1 know no norm."""
        state["_parameters"].setdefault("norm_weight", None)
        super().__setstate__({"norm_eps": 1e-6, "norm_first": False, **state})

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size})"
        return f"{sizes}, {self.activation}" if self.fused and self.activation else sizes


def check_floats(gate_up: Tensor, down: Tensor, activation: GateFunction | None) -> int:
    """Check weights that are to be quantised. Returns the matrices in gate_up for each expert."""
    experts, hidden, inter = checks.tensor("down", down, checks.FLOATS, ("E", "H", "I")).shape
    parts = parts_of(activation)
    checks.tensor("gate_up", gate_up, checks.FLOATS, (experts, parts * inter, hidden), down.device)
    return parts


def _check_vectors(
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    norm_weight: Tensor | None,
) -> None:
    """The kernels read these by address alone."""
    if gate_up_bias is not None:
        checks.tensor("gate_up_bias", gate_up_bias, checks.FLOATS, gate_up.shape[:2], down.device)
    if down_bias is not None:
        checks.tensor("down_bias", down_bias, checks.FLOATS, down.shape[:2], down.device)
    if norm_weight is not None:
        shape = down.shape[1:2] if getattr(norm_weight, "ndim", None) == 1 else down.shape[:2]
        checks.tensor("norm_weight", norm_weight, checks.FLOATS, shape, down.device)


def _unfused(x: Tensor, ids: Tensor, gates: Tensor, layer: Experts, *tracked: Tensor) -> Tensor:
    """`tracked` has the activation's own parameters, which a backward pass would ask about."""
    if layer.packed:
        if x.is_meta:  # weights without values are not yet in FP8
            return torch.empty_like(x)
        raise TypeError(
            f"activation {layer.activation!r} is no moefp8.Activation, and so needs the MXFP4 "
            "weights in FP8: call settle() after assigning it"
        )
    return unfused.contiguous(layer, FP8Tensor(*ops.quantize(x)), ids, gates).to(x.dtype)
