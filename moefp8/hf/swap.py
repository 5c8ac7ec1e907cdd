"""Swapping the experts of a model that is already loaded."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from accelerate.hooks import add_hook_to_module, remove_hook_from_module
from torch import nn
from transformers import PreTrainedModel

from moefp8.checkpoint.weights import check_scaled
from moefp8.core.formats import BLOCK_FP8, format_named
from moefp8.hf.experts import WEIGHTS, ExpertsForm, exclusion, find_experts, ties
from moefp8.hf.loading.adapter import guard_biases
from moefp8.hf.loading.quantizer import FP8ExpertsConfig, FP8ExpertsQuantizer, check_wish
from moefp8.hf.saving import install_save, unloaded
from moefp8.hf.source.architecture import skeleton_of
from moefp8.layers import QuantizedExperts

Model = TypeVar("Model", bound=nn.Module)


def replace_experts(
    model: Model,
    precision: str | None = None,
    format: str = "fp8",
    exclude: Iterable[str] = (),
    *,
    batch_invariant: bool = False,
) -> Model:
    """Quantise a transformers model's experts to `format`, in place, and return the model.

    `precision` is that of `QuantizedExperts`. If it is given, layers that are quantised already
    take it too. The experts modules that match a glob pattern in `exclude` stay as they are, in
    later calls too.
    A model that cannot be reproduced raises ValueError and is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a loaded transformers model, got {type(model).__name__}")
    config = FP8ExpertsConfig(batch_invariant, precision, format, exclude)
    target = format_named(format)
    swapped = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedExperts)}
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not isinstance(quantizer, FP8ExpertsQuantizer):
        raise ValueError(
            f"model is already quantised, by {type(quantizer).__name__}. Its checkpoint loads "
            "with moefp8.from_pretrained, and replace_experts takes a model in BF16, FP16 or FP32"
        )
    forms = find_experts(model, required=not swapped)
    tied = ties.shared_experts(model, forms)
    excluded = exclusion.choose(config.exclude, [*forms, *swapped], tied, exclusion.marked(model))
    for name in excluded:
        exclusion.check_floats(name, swapped[name].format if name in swapped else None)
        del forms[name]
    if not forms and target != BLOCK_FP8:
        check_wish(target, [layer.format for layer in swapped.values()], "this model")
    for name in forms:
        forms[name].check(name, target)
        if any(weight.is_meta for weight in model.get_submodule(name).parameters()):
            raise ValueError(
                f"{name} has no weights: they are offloaded or on the meta device. "
                "moefp8.from_pretrained quantises experts as they load, in half the memory"
            )
        _check_values(name, model.get_submodule(name), forms[name])
    sites: dict[int, list[str]] = {}  # layers may share one module
    for name, module in model.named_modules(remove_duplicate=False):
        sites.setdefault(id(module), []).append(name)

    # Saving is set up first, so that a swap that runs out of memory cannot be saved half done.
    whole = isinstance(model, PreTrainedModel) and model.base_model is not model
    for name in () if whole else forms:
        # A part may belong to a model that we cannot see, with which it shares only the config.
        if (shared := getattr(model.get_submodule(name), "config", None)) is not None:
            shared.quantization_config = config
    if isinstance(model, PreTrainedModel):
        vars(model)["hf_quantizer"] = FP8ExpertsQuantizer(config)
    install_save(model)
    guard_biases(model)
    for part in model.modules():
        unloaded.remember_by_name(part)
    exclusion.mark(model, excluded)
    if isinstance(model, PreTrainedModel):
        _adopt(model, {n: layer for n, layer in swapped.items() if not ExpertsForm.of(layer)})
    for layer in swapped.values():
        layer.batch_invariant = batch_invariant
        if precision not in (None, layer.precision):
            layer.precision = precision
            layer.settle()
    for name, form in forms.items():
        original = model.get_submodule(name)
        layer = form.build(original, target, name=name, **config.options())
        if name in tied:
            ties.share(layer, model.get_submodule(tied[name]))
        hook: Any = getattr(original, "_hf_hook", None)
        if hook is not None:  # accelerate's, which brings inputs to this layer's device
            remove_hook_from_module(original)
            vars(original).pop("forward", None)  # a cycle, which would keep the float weights alive
            add_hook_to_module(layer, hook)
        for site in sites[id(original)]:
            form.install(model, site, layer)
    return model


def _adopt(model: PreTrainedModel, layers: Mapping[str, QuantizedExperts]) -> None:
    """Those that were put in by hand learn how the plain model holds its tensors."""
    forms = {}
    with contextlib.suppress(Exception):  # the model's code, which may raise anything
        forms = find_experts(skeleton_of(model)) if layers else {}
    for name in layers.keys() & forms.keys():
        forms[name].adopt(layers[name])


@torch.no_grad()
def _check_values(module_name: str, module: nn.Module, form: ExpertsForm) -> None:
    for name in (name for leaf in WEIGHTS for name in form.names(leaf)):
        weight = form.stacked(module.get_parameter(name))
        if not all(end.isfinite() for end in weight.aminmax()):
            raise ValueError(f"{module_name}.{name} holds NaN or infinity")
        check_scaled(f"{module_name}.{name}", weight)
