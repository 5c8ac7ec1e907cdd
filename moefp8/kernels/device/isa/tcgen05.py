"""Datacentre Blackwell's tensor cores and tensor memory, one instruction at a time.

`blocks` is 1, or 2 for the collective form, and must be the same throughout a kernel. An address in
tensor memory has the lane in its high half and the column in its low half.
"""

from cutlass import Float32, Int32

from moefp8.kernels.config.blackwell_spec import LANES
from moefp8.kernels.config.staging import STEP
from moefp8.kernels.device.isa.mma import MMA_DEPTH
from moefp8.kernels.device.isa.ptx import asm, registers

LANE = 1 << 16
# An operand descriptor's high word: 1024 bytes to 8 rows, a fixed 1, and the 128-byte swizzle.
# The low word is the same as for a WGMMA.
SWIZZLED_ROWS = (1024 >> 4) | (1 << 14) | (2 << 29)


def instruction_descriptor(m: int, n: int) -> int:
    """A float32 result. Zeros elsewhere mean dense E4M3 operands, contiguous along K."""
    return (1 << 4) | (n >> 3 << 17) | (m >> 4 << 24)


def allocate(slot: Int32, columns: int, blocks: int) -> None:
    """By one whole warp of each block. The address appears at `slot` in shared memory."""
    asm(f"tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [$0], {columns};", slot)
    asm(f"tcgen05.relinquish_alloc_permit.cta_group::{blocks}.sync.aligned;")


def free(address: Int32, columns: int, blocks: int) -> None:
    """By the warps that allocated."""
    asm(f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 $0, {columns};", address)


def fence_before_signal() -> None:
    asm("tcgen05.fence::before_thread_sync;")


def fence_after_wait() -> None:
    asm("tcgen05.fence::after_thread_sync;")


def start_product(target: Int32, rows: Int32, columns: Int32, n: int, blocks: int) -> None:
    """By one thread: overwrite `target` with a [128 * blocks, 128] by [n, 128] product.

    `rows` and `columns` are the operands' descriptors. Each block holds 128 rows of the first and
    n / blocks of the second, at the same addresses, and gets all n columns of its own rows.
    """
    shape = instruction_descriptor(LANES * blocks, n)
    lines = ["{ .reg .b32 low; .reg .b64 a, b; .reg .pred add;"]
    for step in range(STEP // MMA_DEPTH):
        for operand, name in enumerate("ab", 1):
            lines.append(f"add.s32 low, ${operand}, {step * MMA_DEPTH // 16};")
            lines.append(f"mov.b64 {name}, {{low, {SWIZZLED_ROWS}}};")
        lines.append(f"setp.ne.b32 add, {step}, 0;")
        lines.append(f"tcgen05.mma.cta_group::{blocks}.kind::f8f6f4 [$0], a, b, {shape}, add;")
    asm("\n".join([*lines, "}"]), target, rows, columns)


def commit(barrier: Int32, blocks: int) -> None:
    """One arrival in each block, once the products that this thread started are complete."""
    instruction = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster"
    if blocks == 1:
        asm(f"{instruction}.b64 [$0];", barrier)
    else:
        both = f"{instruction}.multicast::cluster.b64 [$0], mask;"
        asm(f"{{ .reg .b16 mask; mov.b16 mask, 3; {both} }}", barrier)


def load(address: Int32, columns: int) -> list[Float32]:
    """By a whole warp: 16 lanes of the 32 that it may read, as the fragment of an MMA.

    A thread's value i is in lane `lane // 4 + 8 * (i // 2 % 2)` and column
    `8 * (i // 4) + 2 * (lane % 4) + i % 2`.
    """
    count = columns // 2
    text = f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 {registers(0, count)}, [${count}];"
    return asm(f"{text}\ntcgen05.wait::ld.sync.aligned;", address, outputs=[Float32] * count)
