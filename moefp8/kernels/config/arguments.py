"""The kernels' run-time arguments: plain integers on the host, traced ones in a kernel.

Addresses and strides are in bytes. Raw addresses keep a launch to a few microseconds of host time,
and let one allocation hold all of a layer's scratch.
"""

from typing import Annotated, NamedTuple

Long = Annotated[int, 64]  # every other integer has 32 bits

DENSE, CONTIGUOUS, MASKED, LABELLED = range(4)  # GEMM layouts
BFLOAT16, FLOAT16, FLOAT32 = range(3)  # for small tensors, whose type a kernel takes at run time
SOFTMAX, SIGMOID, SQRT_SOFTPLUS = range(3)  # in the order of `core.routing.SCORINGS`
SILU, CAPPED_SILU, GELU, RELU = range(4)  # the families of an activation's function
IN_ORDER, DEALT, MIXED = range(3)  # a block's FP8 channels: see `staging.dealt`
NO_LIMIT, LIMIT_BEFORE, LIMIT_AFTER = range(3)  # where it is clamped
# Memory is faster when two adjacent lines of weights are read together. L2 can fetch the second
# unasked, or the loader can wait until it has room for both.
UNPAIRED, BY_L2, BY_LOADER = range(3)


class Matrix(NamedTuple):
    """[groups, rows, columns] with contiguous rows, and its scales if it is quantised."""

    address: Long
    group_stride: Long
    row_stride: Long
    scales: Long = 0
    scale_group_stride: Long = 0
    scale_row_stride: Long = 0
    scale_block_stride: Long = 0


class Weights(NamedTuple):
    """A `Matrix` of codes that are to be expanded, with what more their format has."""

    address: Long
    group_stride: Long
    row_stride: Long
    scales: Long
    scale_group_stride: Long
    scale_row_stride: Long
    scale_block_stride: Long
    more: Long = 0  # a second plane, or the rows' factors
    more_group_stride: Long = 0
    more_stride: Long = 0  # between a row's entries, or between factors
    shift: int = 0  # an entry covers 32 << shift channels, where that varies
    scale_type: int = 0


class Problem(NamedTuple):
    """A GEMM's sizes, and how to run it."""

    layout: int
    experts: int
    m: int  # rows of the result; for MASKED, of each expert
    n: int  # columns of the result
    k: int
    blocks: int  # in the grid
    streamed: int  # each weight is read once, so it should not push other data out of L2
    early: int  # only the tokens come from the previous kernel: the weights need not wait for it
    sizes: Long = 0  # int32 ends, counts or labels
    source: Long = 0  # int32: the token in each row, for a kernel that gathers
    counter: Long = 0  # an int32 zero that hands out tiles; without it they go round robin
    sure_experts: Long = 0  # ids that are known before the previous kernel ends, to prefetch by
    sure_count: int = 0
    sure_bytes: int = 0  # of their weights, for each lane of one warp in each block
    id_bytes: int = 0
    band_shift: int = 0  # a banded kernel's bands have 2 ** this columns
    progress: Long = 0  # a line for each band, whose first int32 counts the warps that are past it
    paired: int = UNPAIRED
    relay: Long = 0  # an int32 zero: it counts gate/up's math warps that are past the first experts
    first_experts: int = 0  # the down GEMM starts on these while gate/up ends: see `relay.py`
    relayed: int = 0  # for the down GEMM: that count in full


class Strips(NamedTuple):
    """One of the strip kernels' two products."""

    tokens: int
    top_k: int
    experts: int
    n: int  # columns of one expert's result
    k: int
    blocks: int  # for each token
    stages: int
    id_bytes: int
    gate_type: int
    ids: Long
    gates: Long
    source: Long  # the tokens, or the activations: [tokens, top_k, whole scale blocks]
    source_stride: Long
    target: Long  # the activations, or the layer's result
    target_stride: Long
    shared_bytes: int
    slots: int = 0  # of a stage, where weights are expanded: a power of two
    added: Long = 0  # rows like the result's, to add to it
    added_stride: Long = 0
    lead: int = 0  # stages that are left to load when the next kernel may start
    next_weights: Long = 0  # that kernel's, to prefetch
    next_stride: Long = 0
    next_bytes: int = 0  # of each expert, for each block


class Projection(NamedTuple):
    """A few tokens times up to four `Linear`s. An address of 0 leaves its step out."""

    tokens: int
    k: int
    strips: int  # of all parts
    blocks: int
    stages: int
    team_shift: int  # 2 ** this warps prepare a token
    shared_bytes: int
    x: Long
    x_stride: Long
    up: Long
    up_stride: Long
    gate: Long
    gate_stride: Long
    residual: Long
    residual_stride: Long
    norm: Long = 0
    normed: Long = 0
    rounded: int = 0
    inverse_k: float = 0.0
    eps: float = 0.0
    offset: float = 0.0


class Linear(NamedTuple):
    first: int  # of the strips
    n: int = 0
    type: int = 0  # of its result, which is contiguous
    weights: Long = 0
    stride: Long = 0
    bias: Long = 0
    out: Long = 0


class Vectors(NamedTuple):
    """A row of floats for each expert, such as a bias. Rows are contiguous, and 16-byte aligned."""

    address: Long = 0  # 0 if there is none
    stride: Long = 0
    type: int = 0


class Curve(NamedTuple):
    """An activation. Plain SwiGLU's kernels read none of this."""

    function: int = SILU
    # With x = gate: SILU's tanh takes c0 * x, and GELU's x * (c0 + c1 * x^2 + c2 * x^4).
    # RELU is r * (c0 + c1 * r) for r = max(x, 0). CAPPED_SILU has its cap in c1.
    c0: float = 0.0
    c1: float = 0.0
    c2: float = 0.0
    limited: int = NO_LIMIT
    limit: float = 0.0
    up_cap: float = 0.0  # 0 if there is none
    up_offset: float = 0.0


class Rows(NamedTuple):
    """Rows to quantise. Scales are column-major within each group of `group` rows."""

    height: int
    width: int
    group: int
    address: Long
    stride: Long
    data: Long
    data_stride: Long
    scales: Long
    dealt: int = IN_ORDER


class Sort(NamedTuple):
    """Sorting slots, which are (token, expert) pairs, by expert."""

    slots: int
    top_k: int
    experts: int
    slices: int  # of the slots, one to a block
    id_bytes: int
    ids: Long
    table: Long  # int32 [slices, experts]: the counts, where there are several slices
    ends: Long  # int32 [experts]
    source: Long  # int32 [slots]: each sorted row's token
    position: Long  # int32 [slots]: each slot's sorted row, or -1
    counters: Long  # for the GEMMs: the first int32 of each line is set to zero
    lines: int


class Combine(NamedTuple):
    tokens: int
    top_k: int
    vectors: int  # of 8 values in a row; the rows of `y` and `out` have no other padding
    gate_type: int
    gates: Long
    position: Long
    y: Long
    out: Long
    band: int  # vectors that the down GEMM finishes together, in whole lines
    width: int  # of those, that a token's threads take at a time
    early_bands: int  # all but the last
    progress: Long  # as in its Problem
    warps: int  # that report there
    streamed: int  # reading `y` should not push the rest of it out of L2
    # Scratch that has been read is dropped from L2, so that it is never written to memory.
    drops: int  # the rows of `y`, which must be whole lines
    x: Long
    x_lines: int
    h: Long
    h_lines: int


class Finish(NamedTuple):
    """What `Combine` needs beside the rows, for a bias or a norm."""

    ids: Long = 0
    id_bytes: int = 0
    hidden: int = 0
    norm_first: int = 0
    norm_eps: float = 0.0


class Routing(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    groups: int
    top_groups: int
    summed: int  # how many of its best experts a group's score adds up: 1 or 2
    scoring: int
    normalize: int
    logit_type: int
    bias_type: int
    scale: float
    logits: Long
    bias: Long  # or 0
    ids: Long
    gates: Long
