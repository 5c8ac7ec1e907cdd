"""The activation as a kernel of its own, for a few slots: half a warp to a scale block."""

from typing import Any

from cutlass import Constexpr, Int32, Int64, cute, select_

from moefp8.core.constants import SCALE_BLOCK, blocks, ceil_div
from moefp8.kernels.config.arguments import Curve, Rows, Sort, Vectors
from moefp8.kernels.config.spec import SMALL_BLOCK, VECTOR, ActivateSpec
from moefp8.kernels.device.isa import activation, numerics, ptx
from moefp8.kernels.device.moe.quantize import place, store_quantized

LANES = SCALE_BLOCK // VECTOR


@cute.kernel
def activate(
    spec: Constexpr[ActivateSpec], rows: Rows, order: Sort, curve: Curve, bias: Vectors
) -> None:
    ptx.start_next_kernel()  # the down GEMM's weights depend on nothing that is still running
    ptx.see_finished_kernels()  # the sort's results, and the bias
    _activate(spec, rows, order, curve, bias)


def _activate(spec: ActivateSpec, rows: Any, order: Any, curve: Any, bias: Any) -> None:
    slot, column = place(rows, cute.arch.block_idx()[0], LANES)
    row = ptx.load(order.position + Int64(slot) * 4, where=slot < order.slots)
    known = (slot < order.slots) & (row >= 0)
    left = select_(known, rows.width - column, Int32(0))
    columns = [column + i * rows.width for i in range(1 if spec.activation == "ungated" else 2)]
    biases = []
    if spec.activation != "swiglu":
        expert = ptx.load(order.ids + Int64(slot) * order.id_bytes, where=known)
        biases = [numerics.load_vector(bias, expert, first, left) for first in columns]
    ptx.wait_for_previous_kernel()
    start = rows.address + row * rows.stride
    words = [numerics.vector_words(start + first * 4, left, "float32") for first in columns]
    parts = [numerics.unpack(part, "float32") for part in words]
    if biases:
        parts = [list(map(numerics.plus, *pair)) for pair in zip(parts, biases, strict=True)]
    values = activation.activate(spec.activation, curve, parts)
    store_quantized(rows, row, column, known, [numerics.within(values, left)])


@cute.jit
def launch(
    spec: Constexpr[ActivateSpec], rows: Rows, order: Sort, curve: Curve, bias: Vectors, stream: Any
) -> None:
    activate(spec, rows, order, curve, bias).launch(
        grid=(ceil_div(order.slots * blocks(rows.width), SMALL_BLOCK // LANES), 1, 1),
        block=(SMALL_BLOCK, 1, 1),
        stream=stream,
        use_pdl=not ptx.before_hopper(),
    )
