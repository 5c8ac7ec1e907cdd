"""Single instructions on raw addresses: Int32 for shared memory, Int64 for global memory."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, as_numeric, cute, select_
from cutlass._mlir.dialects import llvm

ARCH: ContextVar[str] = ContextVar("ARCH")  # whose instructions may be used
PATIENCE: ContextVar[int | None] = ContextVar("PATIENCE", default=None)  # of a wait, in nanoseconds
_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f"}
# L2 policies
EVICT_NORMAL, EVICT_FIRST, EVICT_LAST = 0x1000000000000000, 0x12F0000000000000, 0x14F0000000000000


def _operand(value: Any) -> Any:
    """As Int32, Int64 or Float32. In DSL 4.8, `select_` and others give values of no such class."""
    value = Int32(value) if isinstance(value, int) else as_numeric(value)
    return Int32(value) if isinstance(value, Boolean) else value


def asm(
    text: str,
    *inputs: Any,
    outputs: Sequence[type] = (),
    where: Any = None,
    pure: bool = False,
    in_place: int = 0,
) -> Any:
    """Inline PTX whose operands $0, $1, ... are the outputs and then the inputs.

    The last `in_place` inputs are the outputs' registers. With `where`, the instruction is
    predicated, and its outputs are zero when it is skipped.
    """
    values = [_operand(v) for v in inputs]
    if where is not None:
        zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(len(outputs)))
        guard = len(outputs) + len(values)
        text = f"{{ .reg .pred go; setp.ne.b32 go, ${guard}, 0; {zeros}@go {text} }}"
        values.append(Int32(where))
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in outputs]
    constraints += [_CONSTRAINTS[type(v)] for v in values[: len(values) - in_place]]
    constraints += map(str, range(in_place))
    types = [kind.mlir_type for kind in outputs]  # type: ignore[attr-defined]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [v.ir_value() for v in values],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    if len(outputs) > 1:
        return [kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(outputs)]
    return outputs[0](result) if outputs else None


def before_hopper() -> bool:
    """Ampere and Ada have no clusters, bulk copies, blocking wait or overlap between kernels."""
    return ARCH.get().startswith("sm_8")


def registers(first: int, count: int) -> str:
    """A vector of operands."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _access(address: Any, count: int) -> str:
    space = "shared" if isinstance(_operand(address), Int32) else "global"
    return f"{space}{f'.v{count}' if count > 1 else ''}.b32"


def load(address: Any, kind: type = Int32, count: int = 1, where: Any = None) -> Any:
    """One word, or a list of 2 or 4."""
    text = f"ld.{_access(address, count)} {registers(0, count)}, [${count}];"
    return asm(text, address, outputs=[kind] * count, where=where)


def load_under(policy: Int64, address: Int64, where: Any) -> list[Int32]:
    """Four words that L1 has no use for."""
    text = f"ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {registers(0, 4)}, [$4], $5;"
    return asm(text, address, policy, outputs=[Int32] * 4, where=where)


def load_low(address: Int32, bits: int) -> Int32:
    """8 or 16 bits of shared memory."""
    return asm(f"ld.shared.u{bits} $0, [$1];", address, outputs=[Int32])


def policy_of(streamed: Int32) -> Int64:
    """For L2: what is read only once leaves first."""
    return Int64(select_(streamed != 0, Int64(EVICT_FIRST), Int64(EVICT_NORMAL)))


def _hint(keep: bool) -> tuple[str, str]:
    """The modifier and the last operand of a store whose line L2 should evict last."""
    return (".L2::cache_hint", f", {EVICT_LAST}") if keep else ("", "")


def store(address: Any, *words: Any, where: Any = None, keep: bool = False) -> None:
    hint, policy = _hint(keep)
    text = f"st{hint}.{_access(address, len(words))} [$0], {registers(1, len(words))}{policy};"
    asm(text, address, *words, where=where)


def store_low(address: Any, word: Int32, bits: int, where: Any = None) -> None:
    """The low 8 or 16 bits of a word."""
    asm(f"st.{_access(address, 1)[:-2]}{bits} [$0], $1;", address, word, where=where)


def fetch_and_increment(address: Any, where: Any) -> Int32:
    space = "cta.shared" if isinstance(_operand(address), Int32) else "gpu.global"
    return asm(f"atom.relaxed.{space}.add.s32 $0, [$1], 1;", address, outputs=[Int32], where=where)


def increment(address: Int32, where: Any) -> None:
    asm("red.relaxed.cta.shared.add.s32 [$0], 1;", address, where=where)


def shared_memory() -> Int32:
    """The start of the block's dynamic shared memory."""
    return Int32(cute.arch.get_dyn_smem(Int32, alignment=1024).toint())


def offset(address: Int64, index: Int32, stride: Any = 1) -> Int64:
    """address + index * stride, worked out where it is used rather than held in two registers."""
    return asm("mad.wide.u32 $0, $2, $3, $1;", address, index, stride, outputs=[Int64])


def stepped(address: Int64, stride: Int64) -> Int64:
    """address + stride, as a sum that the compiler cannot turn into a product of the loop count."""
    return asm("add.s64 $0, $1, $2;", address, stride, outputs=[Int64])


def pinned(value: Int32) -> Int32:
    """The same value, kept in a register rather than worked out again at each use."""
    return cute.arch.shuffle_sync(value, cute.arch.lane_idx())


def is_one_lane() -> Boolean:
    """True for one lane of the warp, in a way that the assembler can tell."""
    if before_hopper():
        return cute.arch.lane_idx() == 0
    text = "{ .reg .pred one; elect.sync _|one, -1; selp.b32 $0, 1, 0, one; }"
    return asm(text, outputs=[Int32]) != 0


def transposed(word: Int32) -> Int32:
    """A warp's 8 x 8 fragment of 16-bit values."""
    return asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", word, outputs=[Int32])


# Overlapping kernels. Where a launch cannot overlap, the stream's order does the same.


def wait_for_previous_kernel() -> None:
    if not before_hopper():
        cute.arch.griddepcontrol_wait()


def see_finished_kernels() -> None:
    """Before reading, with no `wait_for_previous_kernel`, what an even earlier kernel wrote.

    That kernel had ended, and its writes were in L2, before this one was let start. But only the
    wait promises to drop what this multiprocessor's L1 holds of the same addresses, as this does.
    """
    if not before_hopper():
        asm("fence.acquire.gpu;")


def start_next_kernel() -> None:
    if not before_hopper():
        cute.arch.griddepcontrol_launch_dependents()


def announce(counter: Int64) -> None:
    """Add one, after all that this thread has written or has seen written."""
    asm("red.release.gpu.global.add.s32 [$0], 1;", counter)


def wait_for_count(counter: Int64, count: Int32) -> None:
    """Until that many threads of the previous kernel have announced themselves."""
    if before_hopper():
        return
    look = "ld.relaxed.gpu.global.b32 now, [$0]; setp.lt.s32 short, now, $1;"
    loop = f"AGAIN: {look} @short nanosleep.u32 400; @short bra AGAIN;"
    asm(f"{{ .reg .b32 now; .reg .pred short; {loop} fence.acquire.gpu; }}", counter, count)


def discard(line: Int64, where: Any = None) -> None:
    """Drop 128 bytes from L2, and do not write them back. Their contents are then undefined."""
    asm("discard.global.L2 [$0], 128;", line, where=where)


# Barriers in shared memory


def barrier_init(barrier: Int32, arrivals: Any) -> None:
    asm("mbarrier.init.shared.b64 [$0], $1;", barrier, arrivals)


def wait(barrier: Int32, phase: Any) -> None:
    """Until the phase of this parity has completed. It traps if a PATIENCE runs out."""
    attempt = "mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"
    if before_hopper():
        attempt = attempt.replace("try", "test") + " @!done nanosleep.u32 20;"
    loop = f"AGAIN: {attempt} @!done bra AGAIN;"
    if patience := PATIENCE.get():
        loop = (
            f".reg .b64 start, spent; {attempt} @done bra DONE; mov.u64 start, %globaltimer; "
            f"AGAIN: {attempt} @done bra DONE; mov.u64 spent, %globaltimer; "
            f"sub.s64 spent, spent, start; setp.gt.s64 done, spent, {patience}; "
            "@!done bra AGAIN; trap; DONE:"
        )
    asm(f"{{ .reg .pred done; {loop} }}", barrier, phase)


def arrive(barrier: Int32, where: Any = None) -> None:
    asm("mbarrier.arrive.shared.b64 _, [$0];", barrier, where=where)


def arrive_expecting(barrier: Int32, size: Any) -> None:
    """Arrive, and hold the phase open until `size` more bytes have landed."""
    asm("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", barrier, size)


def arrive_after_copies(barrier: Int32, where: Any = None) -> None:
    """Arrive once this thread's `copy` calls have landed."""
    asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", barrier, where=where)


def in_block(address: Int32, rank: Any) -> Int32:
    """The same place in the shared memory of a block of this cluster."""
    return asm("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, outputs=[Int32], pure=True)


def arrive_in_cluster(barrier: Int32, where: Any) -> None:
    asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", barrier, where=where)


def send_in_cluster(address: Int32, barrier: Int32, words: Sequence[Any], where: Any) -> None:
    """Store four words in a block of this cluster, and complete its barrier when they are there."""
    asm("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [$0], 16;", barrier, where=where)
    instruction = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
    asm(f"{instruction} [$0], {registers(2, 4)}, [$1];", address, barrier, *words, where=where)


# Asynchronous copies


def copy(target: Int32, source: Int64, size: int, real: Any, where: Any = None) -> None:
    """4 or 16 bytes into shared memory. Unless `real`, they are zeros and nothing is read."""
    level = "cg" if size == 16 else "ca"
    guard = "" if where is None else "setp.ne.b32 go, $3, 0; @go "
    text = (
        f"setp.eq.b32 zero, $2, 0; {guard}cp.async.{level}.shared.global [$0], [$1], {size}, zero;"
    )
    asm(f"{{ .reg .pred zero, go; {text} }}", target, source, real, 1 if where is None else where)


def copy_chunk(target: Int32, source: Int64, real: Any = None) -> None:
    """16 bytes into shared memory. All but the first `real` are zeros, and are not read."""
    if real is None:
        asm("cp.async.cg.shared.global.L2::256B [$0], [$1], 16;", target, source)
    else:
        asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", target, source, real)


def wait_for_copies() -> None:
    asm("cp.async.wait_all;")


def prefetch(address: Int64, size: Any, where: Any) -> None:
    if not before_hopper():
        asm("cp.async.bulk.prefetch.L2.global [$0], $1;", address, size, where=where)


def prefetch_line(address: Int64, where: Any) -> None:
    asm("prefetch.global.L2 [$0];", address, where=where)


def map_address(tensor_map: Any) -> Int64:
    return Int64(tensor_map.get_ptr().toint())


def prefetch_map(tensor_map: Int64) -> None:
    asm("prefetch.tensormap [$0];", tensor_map)


def tma_load(
    target: Int32,
    barrier: Int32,
    tensor_map: Int64,
    at: Sequence[Any],
    policy: Int64,
    both: bool,
) -> None:
    """A box into this block's shared memory, or into that of `both` blocks of the cluster."""
    instruction = (
        f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f"{'.multicast::cluster' * both}.L2::cache_hint"
    )
    operands = f"[$0], [$2, {registers(4, len(at))}], [$1], {'mask, ' * both}$3"
    text = f"{instruction} {operands};"
    text = f"{{ .reg .b16 mask; mov.b16 mask, 3; {text} }}" if both else text
    asm(text, target, barrier, tensor_map, policy, *at)


def bulk_load(target: Int32, barrier: Int32, source: Int64, size: Int32, where: Any) -> None:
    """Contiguous bytes that are read once."""
    instruction = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    text = f"{instruction} [$0], [$2], $3, [$1], {EVICT_FIRST};"
    asm(text, target, barrier, source, size, where=where)


def tma_store(tensor_map: Int64, at: Sequence[Any], source: Int32, keep: bool) -> None:
    hint, policy = _hint(keep)
    instruction = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group{hint}"
    asm(f"{instruction} [$0, {registers(2, len(at))}], [$1]{policy};", tensor_map, source, *at)


def store_matrices(address: Int32, words: Sequence[Int32]) -> None:
    asm(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {registers(1, 4)};", address, *words)
