"""The tensor cores' instructions: `mma.sync` for any GPU, and Hopper's WGMMA."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32

from moefp8.kernels.config.staging import ROW_BYTES, STEP
from moefp8.kernels.device.isa.ptx import asm, registers

CHUNK = 16  # bytes that one thread copies at a time; also the unit of the swizzle
CHUNKS = ROW_BYTES // CHUNK
ROW = ROW_BYTES // 16  # one operand row, in a descriptor's units
MMA_DEPTH = 32  # FP8 values along K in one instruction
_SWIZZLED_ROWS = 0x40000040  # a descriptor's high word: 128-byte swizzle, 1024 bytes to 8 rows


def swizzled(row: Any, chunk: Any) -> Int32:
    """Where a chunk lies in rows of 128 bytes that TMA writes or reads."""
    return row * ROW_BYTES + (chunk ^ (row & 7)) * CHUNK


def load_matrices(address: Int32, skip: int) -> list[Int32]:
    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(0, 4)}, [$4 + {skip}];"
    return asm(text, address, outputs=[Int32] * 4)


def multiply_add(
    a: Sequence[Any], b: Sequence[Int32], c: Sequence[Float32], kind: str = "e4m3"
) -> list[Float32]:
    """One warp's product of 16 rows by 8, of 32 bytes each."""
    operands = ", ".join(registers(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
    depth = MMA_DEPTH if kind == "e4m3" else MMA_DEPTH // 2
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 {operands};"
    return asm(text, *a, *b, *c, outputs=[Float32] * 4)


def descriptor(address: Int32, clustered: bool = True) -> Int32:
    """The low word that describes an operand tile. It counts in units of 16 bytes.

    In a cluster, an address's high bits name the block.
    """
    return ((address & 0x3FFFF if clustered else address) >> 4) + (1 << 16)


def _described(name: str, operand: int) -> str:
    """Declares a whole descriptor, whose low word is that operand."""
    return f".reg .b64 {name}; mov.b64 {name}, {{${operand}, {_SWIZZLED_ROWS}}};"


def _moved(name: str, size: int) -> str:
    """By so many bytes. Made anew, a descriptor would take three instructions and not one."""
    words = f".reg .b32 low, high; mov.b64 {{low, high}}, {name};"
    return f"{{ {words} add.s32 low, low, {size // 16}; mov.b64 {name}, {{low, high}}; }}"


def start_products(
    pairs: Sequence[tuple[Int32, Int32]], n: int, over: Sequence[Float32] = ()
) -> list[Float32]:
    """Start a [64, 128] by [n, 128] product for each pair of descriptors.

    Returns their fragments end to end, which only `finish_products` may touch. They take the
    registers of the earlier fragments `over`, if given; the assembler would otherwise spill.
    """
    size = n // 2
    total = size * len(pairs)
    lines = ["{ wgmma.fence.sync.aligned;"]
    for step in range(STEP // MMA_DEPTH):
        for i in range(len(pairs)):
            for j, name in enumerate((f"a{i}", f"b{i}"), total + 2 * i):
                lines.append(_moved(name, MMA_DEPTH) if step else _described(name, j))
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{n}k32.f32.e4m3.e4m3 "
                f"{registers(i * size, size)}, a{i}, b{i}, {int(step > 0)}, 1, 1;"
            )
    lines.append("wgmma.commit_group.sync.aligned; }")
    inputs = [*(d for pair in pairs for d in pair), *over]
    return asm("\n".join(lines), *inputs, outputs=[Float32] * total, in_place=len(over))


def start_product_of(
    words: Sequence[Int32], tokens: Int32, n: int, over: Sequence[Float32] = ()
) -> list[Float32]:
    """`start_products` for one product, whose [64, 128] operand is in 16 words of each thread."""
    size = n // 2
    lines = ["{ wgmma.fence.sync.aligned;"]
    for step in range(STEP // MMA_DEPTH):
        lines.append(_moved("b", MMA_DEPTH) if step else _described("b", size))
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{n}k32.f32.e4m3.e4m3 {registers(0, size)}, "
            f"{registers(size + 1 + 4 * step, 4)}, b, {int(step > 0)}, 1, 1;"
        )
    lines.append("wgmma.commit_group.sync.aligned; }")
    return asm(
        "\n".join(lines), tokens, *words, *over, outputs=[Float32] * size, in_place=len(over)
    )


def add_products(
    sums: list[Float32], words: Sequence[Int32], tokens: Int32, offsets: Sequence[int]
) -> list[Float32]:
    """Start adding BF16 products of 16 channels: four words, by the tokens at a byte offset."""
    size = len(sums)
    lines = ["{ wgmma.fence.sync.aligned;", _described("b", size)]
    for i, offset in enumerate(offsets):
        lines.append(_moved("b", offset - [0, *offsets][i]))
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{2 * size}k16.f32.bf16.bf16 {registers(0, size)}, "
            f"{registers(size + 1 + 4 * i, 4)}, b, 1, 1, 1, 0;"
        )
    lines.append("wgmma.commit_group.sync.aligned; }")
    return asm("\n".join(lines), tokens, *words, *sums, outputs=[Float32] * size, in_place=size)


def interleaved(address: Int32, pitch: Int32) -> Int32:
    """The descriptor of eight vectors whose chunks take turns, `pitch` chunks to a turn.

    There may be fewer vectors than that. The other columns of a product then mean nothing.
    """
    return ((address & 0x3FFFF) >> 4) | (pitch << 16)


def start_interleaved(
    sums: list[Float32], words: Sequence[Int32], vectors: Int32, pitch: Int32
) -> list[Float32]:
    """Start one step's product with such vectors: in BF16 onto `sums`, or without them in FP8."""
    kind = "k16.f32.bf16.bf16" if sums else "k32.f32.e4m3.e4m3"
    lines = ["{ .reg .b32 low; .reg .b64 b; wgmma.fence.sync.aligned;"]
    for i in range(len(words) // 4):
        lines.append(f"mad.lo.s32 low, $5, {2 * i}, $4; mov.b64 b, {{low, $5}};")
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n8{kind} {registers(0, 4)}, "
            f"{registers(6 + 4 * i, 4)}, b, {int(bool(sums or i))}, 1, 1{', 0' * bool(sums)};"
        )
    lines.append("wgmma.commit_group.sync.aligned; }")
    inputs = vectors, pitch, *words, *sums
    return asm("\n".join(lines), *inputs, outputs=[Float32] * 4, in_place=len(sums))


def leave_running(groups: int) -> None:
    """Wait for all earlier products, which frees the registers of their weights."""
    asm(f"wgmma.wait_group.sync.aligned {groups};")


def finish_products(fragments: list[Float32]) -> list[Float32]:
    text, outputs = "wgmma.wait_group.sync.aligned 0;", [Float32] * len(fragments)
    return asm(text, *fragments, outputs=outputs, in_place=len(fragments))
