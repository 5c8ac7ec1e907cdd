"""The expert layer on MXFP4 weights."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from moefp8 import kernels
from moefp8.core import checks, mxfp4
from moefp8.core.constants import MX_GROUP, MX_SPREAD
from moefp8.core.experts import parts_of
from moefp8.core.mxfp4 import MXFP4Tensor, checked_mxfp4
from moefp8.layers.base import frozen
from moefp8.layers.experts import FP8Experts, check_floats
from moefp8.quant import quantize_mxfp4

WEIGHTS = ("gate_up_proj", "down_proj")
SCALE = "_scale_inv"


class FP4Experts(FP8Experts):
    """FP8Experts, with its options and its call, on MXFP4 weights. Activations are in FP8.

    gate_up is uint8 [E, 2I, H/2] with the gate's rows first, and down is [E, H, I/2]. Their scales
    are uint8 [E, 2I, H/32] and [E, H, I/32]. Messages about them start with `name`.

    Where no kernel reads MXFP4, the parameters hold the same values in FP8. The MXFP4 tensors then
    wait in host memory, and are still what `state_dict` gives.
    """

    def __init__(self, *weights: Tensor, name: str = "", **options: Any) -> None:
        super().__init__(*weights, **options)
        self.name = name
        self._originals: dict[str, Tensor] = {}
        self.settle()

    @classmethod
    def from_mxfp4(
        cls,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        **options: Any,
    ) -> Self:
        """Keep the codes with no copy. On a GPU, the scales move into column-major storage."""
        return cls(gate_up, gate_up_scale, down, down_scale, **options)

    @classmethod
    def from_float(cls, gate_up: Tensor, down: Tensor, **options: Any) -> Self:
        """Quantise gate_up [E, 2I, H], gate rows first, and down [E, H, I]."""
        check_floats(gate_up, down, options.get("activation"))
        _check_sizes(*down.shape)
        return cls(*quantize_mxfp4(gate_up), *quantize_mxfp4(down), **options)

    def settle(self) -> None:
        """Check the scales' values and lay the weights out. For code that assigns parameters."""
        if not self._originals and not self.down_proj.is_meta:
            for leaf in WEIGHTS:
                self._check_values(leaf, self._weight(leaf))
            self._lay_out()

    def _weight(self, leaf: str) -> MXFP4Tensor:
        return MXFP4Tensor(getattr(self, leaf).detach(), getattr(self, leaf + SCALE).detach())

    def _label(self, leaf: str) -> str:
        return f"{self.name}.{leaf}" if self.name else leaf

    def _check_values(self, leaf: str, weight: MXFP4Tensor) -> None:
        least, most = map(int, weight.scale.aminmax())
        if most == mxfp4.NAN:
            raise ValueError(f"{self._label(leaf)} has the scale byte {most}, which stands for NaN")
        if most - least > MX_SPREAD:
            self._warn_of_range(leaf, weight, mxfp4.row_tops, "row")

    def _warn_of_range(
        self, leaf: str, matrices: MXFP4Tensor, tops: Callable[[Tensor], Tensor], where: str
    ) -> None:
        each = (matrices.at(i) for i in range(len(matrices.data)))
        if count := int(
            sum(mxfp4.groups_out_of_range(matrix, tops(matrix.scale)) for matrix in each)
        ):
            warnings.warn(
                f"{self._label(leaf)} has {count} groups of {MX_GROUP} weights whose scale is more "
                f"than 2^{MX_SPREAD} below another in its {where}. The FP8 "
                "operands of a GPU round them, at worst to zero",
                stacklevel=2,
            )

    def _lay_out(self) -> None:
        device = self.down_proj.device
        if self._originals or device.type == "meta":
            return
        if reason := why_widened(self, device):
            self._widen(reason)
        elif device.type == "cuda" and not kernels.why_not(device):
            for leaf in WEIGHTS:
                laid_out = kernels.addressable_weight(self._weight(leaf))
                getattr(self, leaf).data, getattr(self, leaf + SCALE).data = laid_out

    def _widen(self, reason: str) -> None:
        warnings.warn(
            f"FP4Experts holds its weights in FP8, in twice the memory, because {reason}",
            stacklevel=1,  # so that a model's layers warn once
        )
        originals, widened = {}, {}
        for leaf, parts in zip(WEIGHTS, (parts_of(self.activation), 1), strict=True):
            weight = self._weight(leaf)
            matrices = MXFP4Tensor(*(t.unflatten(1, (parts, -1)).flatten(0, 1) for t in weight))
            self._warn_of_range(leaf, matrices, mxfp4.block_tops, "128 x 128 block")
            for key, old, new in zip(
                (leaf, leaf + SCALE), weight, mxfp4.to_fp8(matrices), strict=True
            ):
                originals[key] = old.cpu()
                widened[key] = frozen(new.unflatten(0, (-1, parts)).flatten(1, 2))
        self._parameters.update(widened)
        self._originals = originals

    def _check_weights(
        self, gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, down_scale: Tensor
    ) -> tuple[int, int, int]:
        if vars(self).get("_originals"):
            return super()._check_weights(gate_up, gate_up_scale, down, down_scale)
        checked_mxfp4(("down", "down_scale"), down, down_scale, ("E", "H", "I/2"))
        experts, hidden, inter = *down.shape[:2], 2 * down.shape[2]
        _check_sizes(experts, hidden, inter)
        shape = experts, parts_of(self.activation) * inter, hidden // 2
        checked_mxfp4(("gate_up", "gate_up_scale"), gate_up, gate_up_scale, shape, down.device)
        return experts, hidden, inter

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        has_values = not self.down_proj.is_meta
        super()._apply(fn, recurse)
        if has_values:
            self._lay_out()
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for key in self.exact:
            state[prefix + key] = self._originals.get(key, state[prefix + key]).contiguous()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        given = [key for key in self.exact if prefix + key in state]
        for key in given:
            checks.tensor(prefix + key, state[prefix + key], (torch.uint8,))
        if given and self._originals:
            device = self.down_proj.device
            self._parameters.update({k: frozen(t.to(device)) for k, t in self._originals.items()})
            self._originals = {}
        super()._load_from_state_dict(state, prefix, *args)
        if given and not any(getattr(self, key).is_meta for key in self.exact):
            self.settle()


def why_widened(layer: FP4Experts, device: torch.device) -> str | None:
    """The reason that the layer would hold its weights in FP8 there, in twice the memory."""
    if not layer.fused:
        return "its activation is no moefp8.Activation"
    if device.type == "cuda" and not kernels.why_not(device) and not kernels.reads_mxfp4(device):
        return "only Hopper's main loop has an MXFP4 kernel"
    return None


def _check_sizes(experts: int, hidden: int, inter: int) -> None:
    if 0 in (experts, hidden, inter) or hidden % MX_GROUP or inter % MX_GROUP:
        raise ValueError(
            f"down must stand for [E, H, I], all above 0 and with H and I multiples of {MX_GROUP}, "
            f"got {[experts, hidden, inter]}"
        )
