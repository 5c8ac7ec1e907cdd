"""The expert layer on MXFP4 weights, built from plain tensors."""

from typing import Any, Self

from torch import Tensor

from moefp8.core.formats import MXFP4
from moefp8.layers.experts import FP8Experts


class FP4Experts(FP8Experts):
    """gate_up is uint8 [E, 2I, H/2] and down is [E, H, I/2].

    Their scales are uint8 [E, 2I, H/32] and [E, H, I/32].
    """

    format = MXFP4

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
