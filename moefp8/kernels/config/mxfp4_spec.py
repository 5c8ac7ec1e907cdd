"""The Spec of the GEMM on MXFP4 weights."""

from dataclasses import dataclass
from functools import cached_property

from moefp8.core.constants import MX_GROUP, SCALE_BLOCK
from moefp8.kernels.config.spec import GemmSpec

GROUPS = SCALE_BLOCK // MX_GROUP  # scale bytes of one weight row, for each scale block of K
TABLES = 32  # of FP8 magnitudes, one for each distance below a block's largest scale
TABLE_BYTES = 8


@dataclass(frozen=True)
class MXFP4Spec(GemmSpec):
    """Hopper's loop with swapped operands at every height: the weights come from registers.

    Within each 128 channels, tokens must be `dealt`, and padded with zeros.
    """

    packed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        splits_tokens = self.group_tokens < self.tile_m  # each half would expand the same weights
        if self.share != "none" or self.tile_n * self.depth % 256 or splits_tokens:
            raise ValueError(f"there is no kernel with the multicast or the stage of {self}")

    @cached_property
    def swapped(self) -> bool:
        return True

    @property
    def run(self) -> int:
        return min(32, self.group_tokens)

    @property
    def takes_labels(self) -> bool:
        return False

    @property
    def operand_bytes(self) -> int:
        """The weights, the tokens, and then the weights' scale bytes."""
        weights = self.tile_n * (self.weight_row_bytes + GROUPS)
        return (weights + self.tile_m * SCALE_BLOCK) * self.depth

    @property
    def epilogue_bytes(self) -> int:
        """The tables are at its end."""
        return super().epilogue_bytes + TABLES * TABLE_BYTES
