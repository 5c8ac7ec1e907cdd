"""A Spec is a kernel's compile-time parameters and its cache key. No token count is in it."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, get_args

from moefp8.core.constants import SCALE_BLOCK, round_up

Float = Literal["bfloat16", "float16", "float32"]
# Beyond plain SwiGLU, the function, its clamps and the bias are run-time arguments.
Activates = Literal["swiglu", "gated", "ungated"]
Finishes = Literal["nothing", "bias", "norm"]  # a norm's kernel takes a bias too
Share = Literal["none", "weights", "activations"]
Loop = Literal["hopper", "portable", "blackwell"]

WARP = 32
WARPGROUP = 128
MMA_ROWS = 64  # the side of a WGMMA that has a fixed size
WIDE = 128  # the token tile that is not swapped
SHARED_BYTES = 232_448  # the most that one Hopper block may have
PORTABLE_SHARED_BYTES = 101_376  # and one block on Ada or consumer Blackwell
REGISTERS = 504  # for one thread of each of a block's three warpgroups together, in eights
SLAB_BYTES = 2048  # one warp's 16 rows of 128 bytes, on their way out
SLABS = 2  # for each warp; more would cost a wide tile its fourth stage
MAX_EXPERTS = 4096  # routing and sorting keep a word for each expert in shared memory
SMALL_BLOCK = 256  # threads in a block of the kernels around the GEMMs
LINE = 128  # bytes of L2 that are dropped together
VECTOR = 8  # values to a thread of those kernels: 16 bytes of BF16


@dataclass(frozen=True)
class Epilogue:
    """What becomes of a tile's float32 sums. An activation's result is requantised to FP8."""

    out: Float | Literal["float8"]
    activation: Activates | None = None

    def __post_init__(self) -> None:
        if (self.out == "float8") != (self.activation is not None):
            raise ValueError(f"only an activation gives FP8, and it gives nothing else: {self}")


BF16, FLOAT32 = Epilogue("bfloat16"), Epilogue("float32")
SWIGLU, GATED, UNGATED = ACTIVATIONS = [Epilogue("float8", kind) for kind in get_args(Activates)]


@dataclass(frozen=True)
class GemmSpec:
    """A block-scaled GEMM for every layout, and any E, N and K, on Hopper's main loop."""

    loop: ClassVar[Loop] = "hopper"
    shared_limit: ClassVar[int] = SHARED_BYTES
    tallest: ClassVar[int] = WIDE
    packed: ClassVar[bool] = False  # the weights are in MXFP4

    tile_m: int  # tokens; under WIDE the operands are swapped, so that tokens take the narrow side
    tile_n: int  # weight rows
    share: Share = "none"  # the operand that a two-block cluster prefers to multicast
    epilogue: Epilogue = BF16
    gather: bool = False  # token rows come through a list of indices, not by TMA
    depth: int = 1  # scale blocks of K in one stage
    max_stages: int = 8
    banded: bool = False  # the layer's down GEMM, a band of columns at a time over all experts

    def __post_init__(self) -> None:
        widths = (128,) if self.activates else (64, 128, 256) if self.swapped else (128, 256)
        if self.tile_m not in (8, 16, 32, 64, WIDE) or self.columns not in widths:
            raise ValueError(f"there is no kernel with the tile of {self}")
        if self.depth > 1 and not self.swapped:
            raise ValueError(f"a wide tile has depth 1, got {self}")
        if self.banded and (self.epilogue != BF16 or self.cluster > 1):
            raise ValueError(f"a banded kernel stores BF16 and has no multicast, got {self}")

    @cached_property
    def swapped(self) -> bool:
        return self.tile_m < WIDE

    @property
    def out(self) -> str:
        return self.epilogue.out

    @cached_property
    def activates(self) -> bool:
        return self.epilogue.activation is not None

    @cached_property
    def gated(self) -> bool:
        """Whether each column of the result takes a gate row and an up row of the weights."""
        return self.epilogue.activation in ("swiglu", "gated")

    @cached_property
    def columns(self) -> int:
        """Of the result, in one tile."""
        return self.tile_n // 2 if self.gated else self.tile_n

    @cached_property
    def cluster(self) -> int:
        return 1 if self.share == "none" else 2

    @cached_property
    def collective(self) -> bool:
        """Whether a cluster's blocks make one MMA together, in place of multicasting."""
        return False

    @property
    def held_tokens(self) -> int:
        """Of a tile, those in one block's shared memory."""
        return self.tile_m // 2 if self.collective else self.tile_m

    @property
    def takes_labels(self) -> bool:
        """Whether it has the layout with a label for each row. Only the tallest tile does."""
        return self.tile_m == self.tallest and not self.gather

    @property
    def math_groups(self) -> int:
        return 1 if self.tile_n == MMA_ROWS and self.tile_m <= 16 else 2

    @property
    def passes(self) -> int:
        """Of 64 weight rows, that one warpgroup takes of a swapped tile."""
        return max(1, self.tile_n // (2 * MMA_ROWS))

    @property
    def group_tokens(self) -> int:
        """Of a swapped tile, those that one warpgroup takes."""
        return self.tile_m // self.math_groups if self.tile_n == MMA_ROWS else self.tile_m

    @property
    def run(self) -> int:
        """Tokens: a swapped tile multiplies, and finishes, only the runs that have any."""
        return min(16, self.group_tokens) if self.banded else self.group_tokens

    # Shared memory: the stages' operands, the epilogue's buffers, then everything small.

    @property
    def weight_row_bytes(self) -> int:
        """For one scale block of K."""
        return SCALE_BLOCK // 2 if self.packed else SCALE_BLOCK

    @property
    def operand_bytes(self) -> int:
        return (self.tile_n + self.tile_m) * self.depth * SCALE_BLOCK

    @property
    def note_bytes(self) -> int:
        """A stage's token scales, weight scales, tile and two barriers."""
        return round_up((self.tile_m + 2) * self.depth * 4, 16) + 32

    @property
    def epilogue_bytes(self) -> int:
        warps = self.math_groups * WARPGROUP // WARP
        if self.swapped:
            return self.activates * warps * self.tile_m * 4
        return warps * (SLAB_BYTES + 64 if self.activates else SLABS * SLAB_BYTES)

    @property
    def stages(self) -> int:
        room = self.shared_limit - self.epilogue_bytes - 32
        return min(self.max_stages, room // (self.operand_bytes + self.note_bytes))

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.operand_bytes + self.note_bytes) + self.epilogue_bytes + 32


@dataclass(frozen=True)
class PortableSpec(GemmSpec):
    """The same GEMM on `cp.async` and `mma.sync`, which every GPU with FP8 has."""

    loop = "portable"
    shared_limit = PORTABLE_SHARED_BYTES
    tallest = MMA_ROWS

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.swapped or self.share != "none":
            raise ValueError(f"the portable loop has no wide tile and no multicast, got {self}")


@dataclass(frozen=True)
class StripSpec:
    """Half of the layer for a token or two, on Hopper: gate/up, or down and the weighted sum."""

    dtype: Float  # of the layer's tokens and result
    activation: Activates | None = None

    @property
    def down(self) -> bool:
        return self.activation is None

    @property
    def gated(self) -> bool:
        return self.activation in ("swiglu", "gated")


@dataclass(frozen=True)
class QuantizeSpec:
    """Quantise rows, and beside that sort the layer's slots."""

    dtype: Float
    also: Literal["nothing", "sort", "route and sort"] = "nothing"


@dataclass(frozen=True)
class ActivateSpec:
    """Activate and quantise a few float32 rows, after a gate/up GEMM that does not."""

    activation: Activates


@dataclass(frozen=True)
class CountSpec:
    """Count each expert's tokens in slices of a long batch, ahead of the sort."""


@dataclass(frozen=True)
class CombineSpec:
    """The weighted sum of each token's expert rows."""

    dtype: Float
    finish: Finishes = "nothing"


@dataclass(frozen=True)
class RouteSpec:
    """Top-k routing."""


Spec = GemmSpec | StripSpec | QuantizeSpec | ActivateSpec | CountSpec | CombineSpec | RouteSpec
