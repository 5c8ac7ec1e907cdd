"""A Spec is a kernel's compile-time parameters and its cache key. No token count is in it."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, get_args

from moefp8.core.constants import round_up
from moefp8.kernels.config.offsets import POST, Buffers, Notes, Operands, in_turn
from moefp8.kernels.config.staging import OPERAND_BYTES, ROW_BYTES, STAGINGS, TABLE_BYTES, Staging

Float = Literal["bfloat16", "float16", "float32"]
# Beyond plain SwiGLU, the function, its clamps and the bias are run-time arguments.
Activates = Literal["swiglu", "gated", "ungated"]
Finishes = Literal["nothing", "bias", "norm"]  # a norm's kernel takes a bias too
Share = Literal["none", "weights", "activations"]
Operand = Literal["fp8", "bf16"]
Loop = Literal["hopper", "portable", "blackwell"]

WARP = 32
WARPGROUP = 128
MMA_ROWS = 64  # the side of a WGMMA that has a fixed size
BOX_ROWS = 128  # of weights, that one TMA load brings
WIDE = 128  # the token tile that is not swapped
TALL = 256  # the token tile whose weights become FP8 once, for two products
SHARED_BYTES = 232_448  # the most that one Hopper block may have
PORTABLE_SHARED_BYTES = 101_376  # and one block on any consumer card
RESERVED = 1024  # bytes of shared memory that each block costs beyond its own
OVER_HALF = (SHARED_BYTES - RESERVED) // 2 + 128  # two such blocks never share a multiprocessor
REGISTERS = 512  # of a multiprocessor, for one thread of each warpgroup together
SWIZZLE_BYTES = 1024  # after which the swizzle repeats, and so the alignment of a stage
SLAB_ROWS = 16  # one warp's, on their way out
SLAB_BYTES = SLAB_ROWS * ROW_BYTES
PADDED_ROW = ROW_BYTES + 16  # of an activation's slab, against bank conflicts
SLABS = 2  # for each warp; more would cost a wide tile its fourth stage
BOARD_BYTES = 64  # the largest magnitudes of those rows
MAX_EXPERTS = 4096  # routing and sorting keep a word for each expert in shared memory
SMALL_BLOCK = 256  # threads in a block of the kernels around the GEMMs
LINE = 128  # bytes of L2 that are dropped together
VECTOR = 8  # values to a thread of those kernels: 16 bytes of BF16


@dataclass(frozen=True)
class Epilogue:
    """What becomes of a tile's float32 sums. An activation's result is the next GEMM's operand."""

    out: Float | Literal["operand"]
    activation: Activates | None = None

    def __post_init__(self) -> None:
        if (self.out == "operand") != (self.activation is not None):
            raise ValueError(
                f"only an activation gives an operand, and it gives nothing else: {self}"
            )


BF16, FLOAT32 = Epilogue("bfloat16"), Epilogue("float32")
SWIGLU, GATED, UNGATED = ACTIVATIONS = [Epilogue("operand", kind) for kind in get_args(Activates)]


@dataclass(frozen=True)
class GemmSpec:
    """A block-scaled GEMM for every layout, and any E, N and K, on Hopper's main loop."""

    loop: ClassVar[Loop] = "hopper"
    shared_limit: ClassVar[int] = SHARED_BYTES
    tallest: ClassVar[int] = WIDE

    tile_m: int  # tokens; under WIDE the operands are swapped, so that tokens take the narrow side
    tile_n: int  # weight rows
    share: Share = "none"  # the operand that a two-block cluster prefers to multicast
    epilogue: Epilogue = BF16
    gather: bool = False  # token rows come through a list of indices, not by TMA
    depth: int = 1  # steps along K in one stage
    max_stages: int = 8
    banded: bool = False  # the layer's down GEMM, a band of columns at a time over all experts
    weights: str = "fp8"  # the family of their format
    operand: Operand = "fp8"  # what the tensor cores multiply

    def __post_init__(self) -> None:
        widths = (128,) if self.activates else (64, 128, 256) if self.swapped else (128, 256)
        known = self.columns in widths or self.shares_gates
        tall = self.tile_m == TALL and self.expands and self.operand == "fp8" and self.passes == 1
        if not (known and (tall or self.tile_m in (8, 16, 32, 64, WIDE))):
            raise ValueError(f"there is no kernel with the tile of {self}")
        if self.depth > 1 and not self.swapped:
            raise ValueError(f"a wide tile has depth 1, got {self}")
        if self.banded and (self.epilogue != BF16 or self.cluster > 1):
            raise ValueError(f"a banded kernel stores BF16 and has no multicast, got {self}")
        splits_tokens = self.group_tokens < self.tile_m  # each half would expand the same weights
        if self.expands and (self.cluster > 1 or self.banded or splits_tokens):
            raise ValueError(f"there is no kernel with the multicast or the stage of {self}")

    @cached_property
    def staging(self) -> Staging:
        return STAGINGS[self.weights]

    @cached_property
    def expands(self) -> bool:
        """Whether weights become the operand in registers. Tokens are then dealt, and padded."""
        return self.weights != self.operand

    @cached_property
    def swapped(self) -> bool:
        return self.tile_m < WIDE or self.expands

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

    @property
    def shares_gates(self) -> bool:
        """Whether a column's gate and up are in different lanes, which halves a gated tile."""
        return False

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
        return self.tile_m == self.tallest and not (self.gather or self.expands)

    @property
    def math_groups(self) -> int:
        """Expanding to FP8 is a chain of short waits, which only more warps can fill."""
        if self.expands and self.operand == "fp8" and self.tile_m < WIDE:
            return self.tile_n // MMA_ROWS
        return 1 if self.tile_n == MMA_ROWS and self.tile_m <= 16 else 2

    @property
    def math_warps(self) -> int:
        return self.math_groups * WARPGROUP // WARP

    @property
    def passes(self) -> int:
        """Of 64 weight rows, that one warpgroup takes of a swapped tile."""
        return max(1, self.tile_n // (self.math_groups * MMA_ROWS))

    @property
    def least_steps(self) -> int:
        """A wide tile ends on as many as it has passes. Those beyond K are zeros."""
        return 1 if self.swapped else self.tile_n // WIDE

    @property
    def own_columns(self) -> int:
        """That a thread has of a swapped tile's pass. Its two rows may be a gate and an up."""
        return 1 if self.gated and self.passes == 1 else 2

    @property
    def group_tokens(self) -> int:
        """Of a swapped tile, those that one warpgroup takes."""
        return self.tile_m // self.math_groups if self.tile_n == MMA_ROWS else self.tile_m

    @property
    def run(self) -> int:
        """Tokens: a swapped tile multiplies, and finishes, only the runs that have any."""
        short = self.banded or self.operand == "bf16"
        return min(16 if short else 32 if self.expands else WIDE, self.group_tokens)

    @property
    def widths(self) -> range:
        """In tokens, of the products that it has code for.

        Two warpgroups expand no faster than they multiply 32. With four, each instruction counts.
        """
        if self.math_groups > 2:
            step = max(8, min(16, self.tile_m // 2))
            return range(step, self.tile_m + 1, step)
        least = min(32, self.group_tokens) if self.expands else self.run
        coarse = self.tile_m >= WIDE and self.operand == "fp8"  # whose code for each is long
        return range(least, self.group_tokens + 1, min(self.run, 32 if coarse else 16))

    @property
    def longest_product(self) -> int:
        """In tokens, that the registers have room for beside an FP8 operand and its scales."""
        fewest = self.math_groups > 2 and self.gather
        return 48 if fewest and self.staging.plane_bytes() > 4 else WIDE

    @property
    def shifts_registers(self) -> bool:
        """Whether the loaders give theirs to the math warps."""
        return self.tile_m >= (MMA_ROWS if self.expands else WIDE)

    @property
    def loader_registers(self) -> int:
        """Those that they keep. A wide tile that expands to FP8 needs all that they can spare."""
        needy = self.expands and self.operand == "fp8" and self.tile_m == WIDE and self.passes > 1
        if self.math_groups > 2:  # which then have 104 or 112
            return 64 if self.gather else 32
        return 56 if self.gather else 24 if needy else 40

    @property
    def math_registers(self) -> int:
        """A block is launched with an equal share for each warpgroup. Shares are in eights."""
        groups = self.math_groups + 1
        total = (REGISTERS // groups & -8) * groups
        return (total - self.loader_registers) // self.math_groups & -8

    @property
    def slab_bytes(self) -> int:
        """Of one math warp."""
        wide = SLAB_ROWS * PADDED_ROW if self.activates else SLABS * SLAB_BYTES
        return 0 if self.swapped else wide

    @property
    def board_pitch(self) -> int:
        """The bytes of a token's magnitudes, one from each warp, padded against bank conflicts."""
        return 4 * self.math_warps + 16

    @property
    def weight_row_bytes(self) -> int:
        """For one step."""
        return self.staging.row_bytes

    @property
    def token_rows(self) -> int:
        """The swizzled rows that a token has in a stage."""
        return self.depth * OPERAND_BYTES[self.operand]

    @property
    def scaled_tokens(self) -> int:
        """The scales of tokens in a stage."""
        return self.depth * self.tile_m * (self.operand == "fp8")

    @property
    def scales_at_once(self) -> int:
        """Of tokens, that a thread of a swapped tile reads. It has two of every eight tokens."""
        return 4 if self.expands and self.tile_m >= 16 else 2

    def scale_slot(self, token: int) -> int:
        """Where a stage has a token's scale, so that a thread's are side by side."""
        if self.scales_at_once == 2:
            return token
        return token & ~14 | (token & 6) << 1 | (token & 8) >> 2

    def plane_bytes(self, count: int | None = None) -> int:
        """In a stage: of the first `count` planes, or of all."""
        return self.depth * self.tile_n * self.staging.plane_bytes(count)

    @cached_property
    def operands(self) -> Operands:
        weights = self.depth * self.tile_n * self.weight_row_bytes
        tokens = self.token_rows * self.held_tokens * ROW_BYTES
        return Operands(*in_turn(weights, tokens, round_up(self.plane_bytes(), SWIZZLE_BYTES)))

    @cached_property
    def buffers(self) -> Buffers:
        if self.operand == "bf16":
            return Buffers(0, 0, 0, 0)
        warps = self.math_warps
        board = self.tile_m * self.board_pitch if self.swapped else warps * BOARD_BYTES
        tables = self.staging.tables * TABLE_BYTES
        return Buffers(*in_turn(warps * self.slab_bytes, self.activates * board, tables))

    @cached_property
    def notes(self) -> Notes:
        return Notes(*in_turn(self.scaled_tokens * 4, round_up(self.depth * 8, 16), POST.end))

    @cached_property
    def stages(self) -> int:
        room = self.shared_limit - self.buffers.end - POST.end
        return min(self.max_stages, room // (self.operands.end + self.notes.end))

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.operands.end + self.notes.end) + self.buffers.end + POST.end


@dataclass(frozen=True)
class PortableSpec(GemmSpec):
    """The same GEMM on `cp.async` and `mma.sync`, which every GPU from Ampere on has."""

    loop = "portable"
    shared_limit = PORTABLE_SHARED_BYTES
    tallest = MMA_ROWS

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.swapped or self.share != "none":
            raise ValueError(f"the portable loop has no wide tile and no multicast, got {self}")
        if self.expands and (self.operand != "bf16" or self.tile_m > self.tallest):
            raise ValueError(f"the portable loop expands to BF16, for short tiles, got {self}")

    @property
    def shares_gates(self) -> bool:
        return self.expands and self.gated and self.tile_n == BOX_ROWS

    @property
    def run(self) -> int:
        return min(16, max(8, self.tile_m // 2)) if self.expands else super().run

    @property
    def widths(self) -> range:
        least = max(self.run, self.tile_m // 2)
        return range(least, self.tile_m + 1, self.run) if self.expands else super().widths

    @property
    def shifts_registers(self) -> bool:
        return False


@dataclass(frozen=True)
class StripSpec:
    """Half of the layer for a token or two, on Hopper: gate/up, or down and the weighted sum."""

    dtype: Float  # of the layer's tokens and result
    activation: Activates | None = None
    weights: str = "fp8"  # as in a GemmSpec
    operand: Operand = "fp8"

    @property
    def staging(self) -> Staging:
        return STAGINGS[self.weights]

    @property
    def expands(self) -> bool:
        return self.weights != self.operand

    @property
    def between(self) -> Float:
        """The type of the activations, between the two kernels."""
        return "bfloat16" if self.operand == "bf16" else "float32"

    @property
    def down(self) -> bool:
        return self.activation is None

    @property
    def gated(self) -> bool:
        return self.activation in ("swiglu", "gated")


@dataclass(frozen=True)
class ProjectSpec:
    """A few tokens times weights of their own 16-bit type."""

    dtype: Float


@dataclass(frozen=True)
class QuantizeSpec:
    """Quantise rows, and beside that sort the layer's slots."""

    dtype: Float
    also: Literal["nothing", "sort", "route and sort"] = "nothing"
    operand: Operand = "fp8"  # BF16 rows are only dealt, and have no scales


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


Spec = (
    GemmSpec
    | StripSpec
    | ProjectSpec
    | QuantizeSpec
    | ActivateSpec
    | CountSpec
    | CombineSpec
    | RouteSpec
)
