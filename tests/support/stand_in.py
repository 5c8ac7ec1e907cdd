"""The Blackwell kernels for a Hopper GPU, with `mma.sync` standing in for `tcgen05.py`.

All else is the real kernel: its scheduler, loaders, barriers, scaling and epilogue. Starting a
product only notes where its operands are, and reading tensor memory multiplies them, from the
shared memory of either block. Run this file to compile these kernels ahead, with no GPU.
"""

from pathlib import Path
from unittest import mock

from moefp8 import kernels
from moefp8.kernels import first_use
from moefp8.kernels.config.spec import Epilogue
from moefp8.kernels.runtime import cache, support
from moefp8.kernels.tuning import blackwell_choice

ARCH = "sm_90a"
SPECS = (
    blackwell_choice.variants(Epilogue("float32"))
    + blackwell_choice.variants(Epilogue("bfloat16"))[-1:]
)


def standing_in(spec):
    """A context in which this Spec compiles for Hopper."""
    from cutlass import Float32, Int32, cute

    from moefp8.kernels.device.gemm.blackwell import loop as blackwell_loop
    from moefp8.kernels.device.isa import mma, ptx, tcgen05

    def note(address):
        """Two bytes for each buffer, in the spare room after the allocation's address."""
        return blackwell_loop.address_slot(spec) + 8 + (address & 0xFFFF) // spec.tile_m * 2

    space = "shared::cluster" if spec.collective else "shared"

    def within(address, rank):
        return ptx.in_block(address, rank) if spec.collective else address

    def fence():
        ptx.asm("fence.acq_rel.gpu;")

    def start_product(target, rows, columns, n, blocks):
        kilobytes = (rows >> 6 & 255) | (columns >> 6 & 255) << 8
        for rank in range(blocks):
            ptx.asm(f"st.{space}.b16 [$0], $1;", within(note(target), rank), kilobytes)

    def commit(barrier, blocks):
        fence()
        for rank in range(blocks):
            ptx.asm(f"mbarrier.arrive.{space}.b64 _, [$0];", within(barrier, rank))

    def word(rank, kilobyte, row, chunk):
        place = kilobyte * 1024 + row * 128 + (chunk ^ (row & 7)) * 16
        place += (ptx.shared_memory() & ~0x3FFFF) + cute.arch.lane_idx() % 4 * 4
        return ptx.asm(f"ld.{space}.b32 $0, [$1];", within(place, rank), outputs=[Int32])

    def load(address, columns):
        ptx.asm("trap;", where=address >> 21 != cute.arch.warp_idx() % 4)  # another warp's lanes
        noted = ptx.asm("ld.shared.u16 $0, [$1];", note(address), outputs=[Int32])
        own, quad = cute.arch.block_idx_in_cluster(), cute.arch.lane_idx() // 4
        row, first = (address >> 16) + quad, (address & 0xFFFF) % spec.tile_m + quad
        sums = [[Float32(0)] * 4 for _ in range(columns // 8)]
        for chunk in range(0, 8, 2):
            a = [word(own, noted & 255, row + i % 2 * 8, chunk + i // 2) for i in range(4)]
            for j, four in enumerate(sums):
                rank = (first + 8 * j) // spec.held_tokens
                token = (first + 8 * j) % spec.held_tokens
                b = [word(rank, noted >> 8, token, chunk + i) for i in range(2)]
                sums[j] = mma.multiply_add(a, b, four)
        return [value for four in sums for value in four]

    return mock.patch.multiple(
        tcgen05,
        allocate=lambda slot, columns, blocks: ptx.store(slot, 0),
        free=lambda address, columns, blocks: None,
        fence_before_signal=fence,
        fence_after_wait=fence,
        start_product=start_product,
        commit=commit,
        load=load,
    )


def precompile():
    """The real kernels cannot be built for Hopper, so these may take their names in the cache."""
    kernels.precompile([first_use.WITNESS], ARCH)
    for spec in SPECS:
        if not isinstance(cache._find(spec, ARCH), Path):
            with standing_in(spec), mock.patch.dict(support.LOOPS, {ARCH: ("blackwell",)}):
                kernels.precompile([spec], ARCH)


if __name__ == "__main__":
    precompile()
    print(f"{len(SPECS)} stand-ins are in {kernels.cache_dir()}")
