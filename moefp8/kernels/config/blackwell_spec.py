"""The Spec of the GEMM on datacentre Blackwell's `tcgen05` instructions."""

from dataclasses import dataclass
from functools import cached_property

from moefp8.kernels.config.spec import SHARED_BYTES, GemmSpec

LANES = 128  # of tensor memory in one block: each holds the products of one weight row
BUFFERS = 4  # in tensor memory, each for the products of one stage
MOST_STAGES = 8
BARRIER_BYTES = 8
# One barrier for each stage and two for each buffer, and then the tensor memory's address.
EXTRA_BYTES = (MOST_STAGES + 2 * BUFFERS) * BARRIER_BYTES + 16


@dataclass(frozen=True)
class BlackwellSpec(GemmSpec):
    """Weights always take the MMA's rows, and tokens its columns.

    With `share="activations"`, two blocks with neighbouring weight tiles make one collective MMA.
    """

    loop = "blackwell"
    shared_limit = SHARED_BYTES - EXTRA_BYTES

    def __post_init__(self) -> None:
        if self.tile_m not in (16, 32, 64, 128) or self.tile_n != LANES or self.depth != 1:
            raise ValueError(f"there is no kernel with the tile of {self}")
        if self.gather or self.activates or self.share == "weights":
            raise ValueError(f"the Blackwell loop cannot gather, activate or multicast, got {self}")
        if self.max_stages > MOST_STAGES:
            raise ValueError(f"the Blackwell loop has at most {MOST_STAGES} stages, got {self}")

    @cached_property
    def swapped(self) -> bool:
        return True

    @cached_property
    def collective(self) -> bool:
        return self.cluster == 2

    @property
    def tensor_columns(self) -> int:
        """Of tensor memory."""
        return BUFFERS * self.tile_m

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + EXTRA_BYTES
