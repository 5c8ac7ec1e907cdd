"""From a Spec to an object file. This needs no GPU."""

import typing
from pathlib import Path
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from moefp8.kernels.config import arguments
from moefp8.kernels.config.blackwell_spec import BlackwellSpec
from moefp8.kernels.config.spec import (
    ActivateSpec,
    CombineSpec,
    CountSpec,
    GemmSpec,
    ProjectSpec,
    QuantizeSpec,
    RouteSpec,
    Spec,
    StripSpec,
)
from moefp8.kernels.device.gemm import kernel
from moefp8.kernels.device.gemm.blackwell import kernel as blackwell_kernel
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.moe import activate, combine, normed_combine, quantize, route, sort
from moefp8.kernels.device.projection import kernel as projection
from moefp8.kernels.device.strips import kernel as strip_kernel

_ACTIVATION = arguments.Curve, arguments.Vectors
_SUM = arguments.Combine, arguments.Finish, *[arguments.Vectors] * 2
_TRACED = {int: Int32, arguments.Long: Int64, float: Float32}


def _launcher(spec: Spec) -> tuple[Any, ...]:
    """The function that launches a kernel, and then the records that it takes."""
    b = arguments.Weights if getattr(spec, "expands", False) else arguments.Matrix
    product = arguments.Problem, arguments.Matrix, b, arguments.Matrix
    match spec:
        case BlackwellSpec():
            return blackwell_kernel.launch, *product
        case GemmSpec(activates=True):
            return kernel.launch_activating, *product, *_ACTIVATION
        case GemmSpec():
            return kernel.launch, *product
        case StripSpec():
            return strip_kernel.launch, arguments.Strips, b, arguments.Routing, *_ACTIVATION
        case ProjectSpec():
            return projection.launch, arguments.Projection, arguments.Curve, *[arguments.Linear] * 4
        case QuantizeSpec():
            return quantize.launch, arguments.Rows, arguments.Sort, arguments.Routing
        case ActivateSpec():
            return activate.launch, arguments.Rows, arguments.Sort, *_ACTIVATION
        case CountSpec():
            return sort.launch, arguments.Sort
        case CombineSpec():
            return (normed_combine if spec.finish == "norm" else combine).launch, *_SUM
        case RouteSpec():
            return route.launch, arguments.Routing


def versions() -> tuple[str, int]:
    """The DSL's, and the major version of the CUDA toolkit that it chose when it was imported."""
    return cutlass.__version__, cutlass.CUDA_VERSION.major


def _placeholder(record: type) -> Any:
    fields = typing.get_type_hints(record, include_extras=True).values()
    return record(*(_TRACED[field](0) for field in fields))


def build(spec: Spec, arch: str, path: Path, symbol: str, keep_assembly: bool = False) -> None:
    """Write the object file, and on request the PTX and the cubin beside it.

    An `arch` such as "sm_80@sm_90" is the first one's PTX, assembled for the second.
    """
    launcher, *records = _launcher(spec)
    stream = make_fake_stream(use_tvm_ffi_env_stream=False)
    options = f"--enable-tvm-ffi --gpu-arch {arch.split('@')[-1]}"
    if not cutlass.__version__.startswith("4.8."):  # which has no other `//` and `%`, nor the flag
        options += " --divmod-semantics=legacy"
    if keep_assembly:
        options += f" --keep-ptx --keep-cubin --dump-dir {path.parent}"

    @cute.jit
    def entry(records: tuple, stream: Any) -> None:
        launcher(spec, *records, stream)

    ptx.ARCH.set(arch.split("@")[0])
    ptx.PATIENCE.set(blackwell_kernel.PATIENCE if isinstance(spec, BlackwellSpec) else None)
    compiled = cute.compile(entry, tuple(map(_placeholder, records)), stream, options=options)
    compiled.export_to_c(str(path), function_name=symbol)


def load_unlinked(path: Path, symbol: str) -> Any:
    """The kernel in an object file, through the DSL's own loader, where there is no linker."""
    return getattr(cute.runtime.load_module(str(path), enable_tvm_ffi=True), symbol)
