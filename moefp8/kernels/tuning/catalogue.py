"""The kernels that a module can ask for, at any token count: what `precompile` builds."""

import itertools
from typing import get_args

import torch

from moefp8.core.constants import SCALE_BLOCK
from moefp8.core.experts import Experts, is_fusable
from moefp8.kernels.config.spec import (
    ACTIVATIONS,
    BF16,
    GATED,
    SWIGLU,
    ActivateSpec,
    CombineSpec,
    CountSpec,
    Epilogue,
    Finishes,
    Float,
    Loop,
    Operand,
    ProjectSpec,
    QuantizeSpec,
    RouteSpec,
    Spec,
)
from moefp8.kernels.config.staging import STAGINGS
from moefp8.kernels.runtime.launch import FLOAT_NAMES
from moefp8.kernels.tuning import band_choice, expanding_choice, heuristics, strip_choice
from moefp8.kernels.tuning.form import PLAIN, Form, form_of


def _plain_gemms(out: Float, loop: Loop) -> list[Spec]:
    witnesses = [heuristics.WITNESS] if loop == "blackwell" else []
    return [*heuristics.candidates(Epilogue(out), loop=loop), *witnesses]


def form_specs(form: Form, inter: int, dtype: torch.dtype, loop: Loop) -> list[Spec]:
    name = FLOAT_NAMES[dtype]
    specs: list[Spec] = [CountSpec(), CombineSpec(name, form.finish)]
    if form.expands and (loop == "hopper" or form.operand == "bf16"):
        specs += expanding_choice.variants(form, form.epilogue, True, loop)
        specs += expanding_choice.variants(form, BF16, False, loop)
    else:  # for FP8 operands, other loops get the weights in FP8
        form = Form(form.epilogue, form.finish)
        specs += heuristics.candidates(form.epilogue, True, loop) + _plain_gemms("bfloat16", loop)
    specs.append(QuantizeSpec(name, "sort", form.operand))
    if loop == "hopper" and not form.expands and form.finish != "norm":
        specs += band_choice.TILES
    if strip_choice.takes(form, loop, name):
        specs += strip_choice.specs(form, name)
    if (slim := heuristics.slim_tiles(inter, loop, form)) and form.epilogue.activation:
        specs += [*slim, ActivateSpec(form.epilogue.activation)]
    return specs


def _unfused_specs(dtype: torch.dtype, loop: Loop) -> list[Spec]:
    down = _plain_gemms("bfloat16", loop)
    return [QuantizeSpec(FLOAT_NAMES[dtype]), *linear_specs(torch.float32, loop), *down]


def layer_specs(layer: Experts, dtype: torch.dtype, loop: Loop = "hopper") -> list[Spec]:
    """For `experts.as_record()`, which may be on the meta device, on activations of this type."""
    if not is_fusable(layer.activation):
        return _unfused_specs(dtype, loop)
    return form_specs(form_of(layer), layer.sizes[2], dtype, loop)


def expert_specs(
    inter: int, dtype: torch.dtype, fused: bool = True, loop: Loop = "hopper"
) -> list[Spec]:
    """For `FP8Experts` with plain SwiGLU or, if not `fused`, any gated activation and biases."""
    if fused:
        return form_specs(PLAIN, inter, dtype, loop)
    forms = Form(GATED), Form(SWIGLU, "bias")
    others = [spec for form in forms for spec in form_specs(form, inter, dtype, loop)]
    return list(dict.fromkeys(_unfused_specs(dtype, loop) + others))


def parallel_specs(layer: Experts, dtype: torch.dtype, loop: Loop = "hopper") -> list[Spec]:
    """For `ExpertParallel`, which sends tokens in FP8 and runs the layer on them in float32."""
    return [QuantizeSpec(FLOAT_NAMES[dtype]), *layer_specs(layer, torch.float32, loop)]


def masked_specs(layer: Experts, dtype: torch.dtype, loop: Loop = "hopper") -> list[Spec]:
    """For `masked_experts`, with results of this type."""
    first = heuristics.masked_candidates(form_of(layer), loop)
    return [*first, *_plain_gemms(FLOAT_NAMES[dtype], loop)]


def served_specs(layer: Experts, dtype: torch.dtype, loop: Loop = "hopper") -> list[Spec]:
    """For any shard of the layer in a server, which pads it to whole blocks, in either format."""
    if not is_fusable(layer.activation) or layer.norm:
        return []
    form = form_of(layer)
    masked = [] if form.expands else masked_specs(layer, dtype, loop)
    return form_specs(form, SCALE_BLOCK, dtype, loop) + masked


def linear_specs(dtype: torch.dtype, loop: Loop = "hopper") -> list[Spec]:
    """For `FP8Linear`, `quantize` and the GEMMs, with activations and results of this type."""
    return [QuantizeSpec(FLOAT_NAMES[dtype]), *_plain_gemms(FLOAT_NAMES[dtype], loop)]


def router_specs(loop: Loop = "hopper") -> list[Spec]:
    """For `route`, `Router`, `FP8MoE` and the products of a decoding step."""
    kinds = itertools.product(FLOAT_NAMES.values(), get_args(Operand))
    specs: list[Spec] = [QuantizeSpec(name, "route and sort", operand) for name, operand in kinds]
    products = [ProjectSpec("bfloat16"), ProjectSpec("float16")] * (loop == "hopper")
    return [RouteSpec(), *specs, *products]


def all_specs(loop: Loop = "hopper") -> list[Spec]:
    specs = router_specs(loop)
    for epilogue in ACTIVATIONS:
        specs += heuristics.masked_candidates(Form(epilogue), loop)
    for dtype in FLOAT_NAMES:
        specs += linear_specs(dtype, loop)
        for form in itertools.product(ACTIVATIONS, get_args(Finishes), STAGINGS, get_args(Operand)):
            specs += form_specs(Form(*form), SCALE_BLOCK, dtype, loop)
    return list(dict.fromkeys(specs))
