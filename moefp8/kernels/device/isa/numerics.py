"""Arithmetic that several kernels share, so that a token gets the same bits from each of them."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32, Int32, Int64, cute, select_

from moefp8.core.constants import FP8_MAX, MIN_SCALE
from moefp8.kernels.config.arguments import BFLOAT16, FLOAT32
from moefp8.kernels.config.spec import VECTOR, WARP
from moefp8.kernels.device.isa.ptx import asm, load

SIZE = {"bfloat16": 2, "float16": 2, "float32": 4}
ONE = 127  # as a float32's exponent
BOTH = 0x10001  # a number in each half of a word


def _float(text: str, *inputs: Any) -> Float32:
    return asm(text, *inputs, outputs=[Float32], pure=True)


def times(a: Float32, b: Any) -> Float32:
    """A product that the compiler may not merge into a later sum."""
    return _float("mul.rn.f32 $0, $1, $2;", a, Float32(b))


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return _float("fma.rn.f32 $0, $1, $2, $3;", a, b, c)


def larger(a: Float32, b: Any) -> Float32:
    """NaN wins, so that it reaches the scale and from there the token's result."""
    return _float("max.NaN.f32 $0, $1, $2;", a, Float32(b))


def smaller(a: Float32, b: Any) -> Float32:
    return _float("min.NaN.f32 $0, $1, $2;", a, Float32(b))


def plus(a: Float32, b: Any) -> Float32:
    return _float("add.rn.f32 $0, $1, $2;", a, Float32(b))


def tanh(value: Float32) -> Float32:
    return _float("tanh.approx.f32 $0, $1;", value)


def reciprocal(value: Float32) -> Float32:
    return _float("rcp.rn.f32 $0, $1;", value)


def largest_magnitude(values: Sequence[Float32]) -> Float32:
    if len(values) == 1:
        return _float("abs.f32 $0, $1;", values[0])
    middle = len(values) // 2
    return larger(largest_magnitude(values[:middle]), largest_magnitude(values[middle:]))


def swiglu(gate: Float32, up: Float32) -> Float32:
    """silu(g) = g/2 * (1 + tanh(g/2)), which takes one special-function instruction, not two."""
    half = times(gate, 0.5)
    return times(fma(half, tanh(half), half), up)


def scale_and_inverse(magnitude: Float32) -> tuple[Float32, Float32]:
    scale = larger(times(magnitude, 1 / FP8_MAX), MIN_SCALE)
    return scale, reciprocal(scale)


def to_fp8(low: Float32, high: Float32, inverse: Float32) -> Int32:
    """Two scaled values in a word's low half."""
    text = "{ .reg .b16 t; cvt.rn.satfinite.e4m3x2.f32 t, $2, $1; cvt.u32.u16 $0, t; }"
    return asm(text, times(low, inverse), times(high, inverse), outputs=[Int32], pure=True)


def store_fp8(address: Int32, low: Float32, high: Float32, inverse: Float32) -> None:
    """`to_fp8` into shared memory, which saves widening the pair to a word."""
    text = "{ .reg .b16 t; cvt.rn.satfinite.e4m3x2.f32 t, $2, $1; st.shared.b16 [$0], t; }"
    asm(text, address, times(low, inverse), times(high, inverse))


def within(values: Sequence[Float32], left: Int32) -> list[Float32]:
    """Values beyond `left` become zeros, which pad the row."""
    return [Float32(select_(i < left, value, Float32(0))) for i, value in enumerate(values)]


def quantized(vectors: Sequence[Sequence[Float32]]) -> tuple[list[list[Int32]], Float32]:
    """Of a scale block that adjacent lanes share: two words for each vector, and the scale."""
    distances = (1, 2, 4, 8)[: 5 - len(vectors).bit_length()]
    magnitude = largest_magnitude([value for values in vectors for value in values])
    scale, inverse = scale_and_inverse(across_lanes(magnitude, larger, *distances))
    pairs = [[to_fp8(v[i], v[i + 1], inverse) for i in range(0, VECTOR, 2)] for v in vectors]
    return [[own[i] | (own[i + 1] << 16) for i in (0, 2)] for own in pairs], scale


def paired(values: Sequence[Float32]) -> list[Int32]:
    """A thread's eight values as dealt BF16: word m has m and m + 4."""
    return pack([values[m + far] for m in range(4) for far in (0, 4)], "bfloat16")


def pack(values: Sequence[Float32], dtype: str) -> list[Any]:
    """The words that hold these values in memory."""
    if dtype == "float32":
        return list(values)
    text = f"cvt.rn.{'bf16x2' if dtype == 'bfloat16' else 'f16x2'}.f32 $0, $2, $1;"
    pairs = zip(values[::2], values[1::2], strict=True)
    return [asm(text, *pair, outputs=[Int32], pure=True) for pair in pairs]


def unpack(words: Sequence[Int32], dtype: str) -> list[Float32]:
    if dtype == "float32":
        return [word.bitcast(Float32) for word in words]
    if dtype == "bfloat16":
        return [half.bitcast(Float32) for word in words for half in (word << 16, word & -65536)]
    text = "{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; cvt.f32.f16 $0, {}; }}"
    return [_float(text.format(half), word) for word in words for half in ("low", "high")]


def through(value: Float32, dtype: str) -> Float32:
    """Rounded to that type."""
    return unpack(pack([value, value], dtype), dtype)[0]


def load_float(address: Int64, index: Any, kind: Int32, where: Any) -> Float32:
    """An element of an array whose type is known only at run time; zero unless `where`."""
    wide = kind == FLOAT32
    word = load(address + Int64(index) * 4, Float32, where=where & wide)
    at = address + Int64(index) * 2
    half = asm("ld.global.u16 $0, [$1];", at, outputs=[Int32], where=where & (kind != FLOAT32))
    narrow = select_(kind == BFLOAT16, unpack([half], "bfloat16")[0], unpack([half], "float16")[0])
    return select_(wide, word, narrow)


def vector_words(address: Int64, left: Int32, dtype: str) -> list[Int32]:
    """Eight values' worth, of a row that has `left` more and is padded to whole 16 bytes."""
    step = 16 // SIZE[dtype]
    parts = range(VECTOR // step)
    return [w for i in parts for w in load(address + 16 * i, count=4, where=i * step < left)]


def load_vector(vectors: Any, expert: Int32, column: Int32, left: Int32) -> list[Float32]:
    """Eight values of `Vectors`, whose type is known only at run time. Zeros beyond `left`."""
    wide, row = vectors.type == FLOAT32, vectors.address + expert * vectors.stride
    left = select_(vectors.address != 0, left, Int32(0))
    address = row + column * select_(wide, Int32(4), Int32(2))
    words = load(address, count=4, where=left > 0)
    words += load(address + 16, count=4, where=wide & (left > 4))
    choices = zip(*(unpack(words, dtype)[:VECTOR] for dtype in SIZE), strict=True)
    values = [select_(wide, c, select_(vectors.type == BFLOAT16, a, b)) for a, b, c in choices]
    return within(values, left)


def across_lanes(value: Any, merge: Callable[[Any, Any], Any], *distances: int) -> Any:
    """Merge the values of the lanes whose numbers differ in these bits."""
    for distance in distances:
        value = merge(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def running_sum(value: Int32, lanes: int = WARP) -> Int32:
    """Each of the first `lanes` lanes gets the sum of the values up to its own."""
    lane = cute.arch.lane_idx()
    for step in range(lanes.bit_length() - 1):
        earlier = cute.arch.shuffle_sync_up(value, 1 << step, mask_and_clamp=0)
        value += select_(lane >= 1 << step, earlier, Int32(0))
    return value


def count_lanes(condition: Any) -> Int32:
    return Int32(cute.arch.popc(cute.arch.vote_ballot_sync(condition)))


def quotient(a: Int32, b: Int32) -> Int32:
    """Of non-negative integers, which spares the work of rounding negative ones down."""
    return asm("div.u32 $0, $1, $2;", a, b, outputs=[Int32], pure=True)
