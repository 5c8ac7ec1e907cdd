"""The expert layer on block-scaled FP8 weights, built from plain tensors."""

from typing import Any, Self

import torch
from torch import Tensor

from moefp8.core.experts import GateFunction
from moefp8.core.formats import BLOCK_FP8
from moefp8.layers.quantized import QuantizedExperts, quantized


class FP8Experts(QuantizedExperts):
    """gate_up is [E, 2I, H] and down is [E, H, I]. See `QuantizedExperts` for the options.

    Gate and up never share a block, so gate_up_scale is [E, 2 * ceil(I/128), ceil(H/128)].
    """

    format = BLOCK_FP8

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
        **options: Any,
    ) -> None:
        super().__init__(
            self.format.record(gate_up, gate_up_scale),
            self.format.record(down, down_scale),
            activation=activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            batch_invariant=batch_invariant,
            **options,
        )

    def _usual_on(self, device: torch.device) -> str:
        """On a CPU, these classes round as a GPU would."""
        return self.format.precision if device.type == "cpu" else super()._usual_on(device)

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
        first, second = quantized(cls.format, gate_up, down, options.get("activation"))
        return cls(*first, *second, **options)
