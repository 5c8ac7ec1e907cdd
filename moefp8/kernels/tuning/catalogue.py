"""The kernels that a module can ask for, at any token count: what `precompile` builds."""

import torch

from moefp8.core.constants import SCALE_BLOCK
from moefp8.kernels.config.spec import (
    SWIGLU,
    CombineSpec,
    CountSpec,
    Epilogue,
    Float,
    Loop,
    QuantizeSpec,
    RouteSpec,
    Spec,
)
from moefp8.kernels.runtime.launch import FLOAT_NAMES
from moefp8.kernels.tuning import heuristics


def _plain_gemms(out: Float, loop: Loop) -> list[Spec]:
    witnesses = [heuristics.WITNESS] if loop == "blackwell" else []
    return [*heuristics.candidates(Epilogue(out), loop=loop), *witnesses]


def expert_specs(
    inter: int, dtype: torch.dtype, fused: bool = True, loop: Loop = "hopper"
) -> list[Spec]:
    """For `FP8Experts` on activations of this type; not `fused` with an activation or biases."""
    name = FLOAT_NAMES[dtype]
    down = _plain_gemms("bfloat16", loop)
    if not fused:
        return [QuantizeSpec(name), *linear_specs(torch.float32, loop), *down]
    specs: list[Spec] = [CountSpec(), QuantizeSpec(name, "sort"), CombineSpec(name), *down]
    specs += heuristics.candidates(SWIGLU, gather=True, loop=loop)
    if inter % SCALE_BLOCK == 0:
        specs.append(QuantizeSpec("float32", "swiglu"))
        specs += [heuristics.unfused(m, loop) for m in heuristics.NARROW]
    return specs


def linear_specs(dtype: torch.dtype, loop: Loop = "hopper") -> list[Spec]:
    """For `FP8Linear`, `quantize` and the GEMMs, with activations and results of this type."""
    return [QuantizeSpec(FLOAT_NAMES[dtype]), *_plain_gemms(FLOAT_NAMES[dtype], loop)]


def router_specs() -> list[Spec]:
    """For `route`, `Router` and `FP8MoE`."""
    return [RouteSpec(), *(QuantizeSpec(name, "route and sort") for name in FLOAT_NAMES.values())]


def all_specs(loop: Loop = "hopper") -> list[Spec]:
    specs = router_specs()
    for dtype in FLOAT_NAMES:
        specs += expert_specs(SCALE_BLOCK, dtype, loop=loop) + linear_specs(dtype, loop)
    return list(dict.fromkeys(specs))
