"""Models of real size with random weights, for tests and timings that download nothing."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from moefp8.core.formats import BLOCK_FP8, Format, format_named
from moefp8.hf import compat
from moefp8.hf.experts import WEIGHTS, ExpertsForm, find_experts
from moefp8.hf.source import skeleton
from moefp8.hf.swap import replace_experts
from moefp8.layers import QuantizedExperts
from moefp8.layers.offloading import Offloader

# Each layer adds little to the embedding. With transformers' own initialisation, attention soon
# makes all tokens alike, and they all choose the same few experts.
_GAIN = 0.5


@torch.no_grad()
def random_model(
    config: PreTrainedConfig,
    device: torch.device | str,
    fp8: bool = False,
    *,
    mxfp4: bool = False,
    format: str | None = None,
    precision: str | None = None,
    offloader: Offloader | None = None,
) -> Any:
    """A BF16 model, built on `device`.

    With `format`, for which `fp8` and `mxfp4` are short, its experts are quantised. In FP8, each
    layer's are before the next layer's exist. In other formats they never exist as floats.
    An `offloader` takes each layer as it is made.
    """
    format = format or ("mxfp4" if mxfp4 else "fp8" if fp8 or precision else None)
    target = format_named(format) if format else None
    model = skeleton(config).eval().requires_grad_(False)
    forms = find_experts(model)
    inside = tuple(f"{name}." for name in forms)
    for name in [name for name, _ in model.named_modules() if not name.startswith(inside)]:
        module = model.get_submodule(name)
        if name in forms:
            if not target:
                random_experts(module, forms[name], device)
            else:
                forms[name].check(name, target)
                layer = _layer(module, forms[name], target, device, precision=precision)
                forms[name].install(model, name, layer)
                if offloader:
                    offloader.take(name, layer)
            continue
        module.to_empty(device=device, recurse=False)
        compat.init_weights(model, module)
        weight = module._parameters.get("weight")
        if weight is not None and weight.dim() == 2:
            embedding = isinstance(module, nn.Embedding)
            weight.normal_(std=1.0 if embedding else _GAIN / weight.shape[1] ** 0.5)
    model.tie_weights()
    return replace_experts(model) if target else model


@torch.no_grad()
def random_experts(module: nn.Module, form: ExpertsForm, device: torch.device | str) -> None:
    """Give a transformers experts module on the meta device random weights."""
    module.to_empty(device=device).requires_grad_(False)
    for name, weight in module.named_parameters():
        leaf = form.tensors[name].leaf
        inputs = form.matrix_shape(leaf)[1] if leaf in WEIGHTS else 100
        for expert in form.stacked(weight):
            expert.normal_(std=inputs**-0.5)


@torch.no_grad()
def _layer(
    module: nn.Module, form: ExpertsForm, target: Format, device: torch.device | str, **options: Any
) -> QuantizedExperts:
    """With weights of `random_experts`' size.

    Rounding to four bits is slow, so each expert has a random choice of one matrix's rows.
    """
    if target == BLOCK_FP8:
        random_experts(module, form, device)
        return form.build(module, **options)
    for leaf in form.biases:
        holder, _, name = form.names(leaf)[0].rpartition(".")
        empty = torch.empty_like(module.get_parameter(*form.names(leaf)), device=device)
        setattr(module.get_submodule(holder), name, nn.Parameter(empty.normal_(std=0.1)))
    weights = []
    for leaf in WEIGHTS:
        experts, n, k = form.leaf_shape(leaf)
        pool = target.quantize(torch.randn(2 * n, k, device=device) * k**-0.5)
        rows = torch.rand(experts, 2 * n, device=device).argsort()[:, :n]
        weights.append(pool.at(rows))
    return form.holding(module, weights, **options)
