"""Putting kernels on the current stream of a tensor's device."""

import ctypes
import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moefp8.core.formats import Weight
from moefp8.kernels.config import arguments
from moefp8.kernels.config.arguments import Matrix, Weights
from moefp8.kernels.config.spec import Float, Spec
from moefp8.kernels.config.staging import OWN
from moefp8.kernels.runtime import cache, memory, support, toolchain
from moefp8.kernels.runtime.cache import Kernel

FLOAT_NAMES: dict[torch.dtype, Float] = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float32: "float32",
}
FLOAT_CODES = {
    torch.bfloat16: arguments.BFLOAT16,
    torch.float16: arguments.FLOAT16,
    torch.float32: arguments.FLOAT32,
}
MAX_INDEX = 2**31 - 2**16  # kernels count rows, tiles and threads in 32 bits
MOST_WEIGHTS = 4096
_multiprocessor_limit: int | None = None
_weight_matrices: dict[tuple, Any] = {}


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def limit_multiprocessors(count: int | None) -> None:
    """Leave the others free of GEMMs from now on, on every device. None lifts the limit."""
    global _multiprocessor_limit
    _multiprocessor_limit = count


def multiprocessors(device: torch.device) -> int:
    """How many a GEMM may occupy. This can change, so a cached plan must be keyed on it."""
    present = _multiprocessors_of(device)
    return min(present, _multiprocessor_limit or present)


@functools.cache
def _multiprocessors_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def run(device: torch.device, launches: Iterable[tuple[Kernel, Any]]) -> None:
    # Private calls, because their public wrappers take longer than a launch.
    index = device.index
    if index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            return run(device, launches)
    if not _thread.has_context:
        _bind_context(index)
    stream = torch._C._cuda_getCurrentRawStream(index)
    for kernel, records in launches:
        kernel(records, stream)


def _bind_context(index: int) -> None:
    """CUDA binds one at a thread's first launch. Making a tensor map before that would abort."""
    current = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(current))
    if not current:
        torch.cuda.check_error(toolchain.cudart().cudaSetDevice(index))
    _thread.has_context = True


def one(device: torch.device, spec: Spec, *records: Any) -> None:
    run(device, [(cache.load(spec, support.path(device).arch), records)])


def prepared(records: tuple) -> Any:
    """Records in the form that a kernel takes with no further work, for launching them again."""
    import tvm_ffi

    return tvm_ffi.convert(records)


def matrix(data: Tensor, scale: Tensor | None = None) -> Matrix:
    """Describe addressable data [groups, rows, columns], or one such group, and its scales."""
    size, strides = data.element_size(), data.stride()
    place = (data.data_ptr(), strides[0] * size, strides[-2] * size)
    if scale is None:
        return Matrix(*place)
    size, strides = scale.element_size(), scale.stride()
    return Matrix(
        *place, scale.data_ptr(), strides[0] * size, strides[-2] * size, strides[-1] * size
    )


def coded(weight: Weight) -> Weights:
    """Describe an addressable weight for a kernel that expands it."""
    own = weight.format
    data, scale, *more = own.tensors(weight)
    record = Weights(*matrix(data, scale))._replace(
        shift=max(0, (own.group // OWN).bit_length() - 1),
        scale_type=FLOAT_CODES.get(scale.dtype, 0),
    )
    for t in more:
        outer, inner = (t.stride(axis) * t.element_size() for axis in (0, -1))
        record = record._replace(more=t.data_ptr(), more_group_stride=outer, more_stride=inner)
    return record


def weight_matrix(weight: Weight, expands: bool = False) -> tuple[Any, Weight]:
    """`matrix` or `coded` of the weight, or of the addressable copy that comes back with it.

    Decoding has time only for a look-up.
    """
    data, scale, *more = weight
    key: tuple = (
        data.data_ptr(),
        data.stride(),
        scale.data_ptr(),
        scale.stride(),
        type(weight),
        expands,
    )
    if more:
        key += weight.format.name, *((t.data_ptr(), t.stride()) for t in more if t is not None)
    if found := _weight_matrices.get(key):
        return found, weight
    kept = memory.addressable_weight(weight)
    found = coded(kept) if expands else matrix(kept.data, kept.scale)
    if kept is weight:
        if len(_weight_matrices) >= MOST_WEIGHTS:
            _weight_matrices.clear()
        _weight_matrices[key] = found
    return found, kept


def check_index(name: str, what: str, count: int) -> None:
    if count > MAX_INDEX:
        raise ValueError(f"{name} is too large for the kernels: {count} {what}, over {MAX_INDEX}")
