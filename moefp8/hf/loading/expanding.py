"""`model.dequantize()`: transformers' own modules again, with the values that ours stood for."""

import torch
from accelerate.hooks import add_hook_to_module
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from moefp8.core import checks
from moefp8.core.formats import FP8Tensor
from moefp8.hf import compat, methods
from moefp8.hf.experts import WEIGHTS, ExpertsForm, exclusion, find_experts, ties
from moefp8.hf.experts.callers import ScaledInputs
from moefp8.hf.experts.shell import forward_slot, restore_forward
from moefp8.hf.generation import decoder
from moefp8.hf.loading.adapter import load_adapter
from moefp8.hf.routers.form import Routed
from moefp8.hf.saving import uninstall_save
from moefp8.hf.saving.checks import differences
from moefp8.hf.source.architecture import skeleton_of
from moefp8.layers import FP8Linear, QuantizedExperts


@torch.no_grad()
def dequantize(model: PreTrainedModel, dtype: torch.dtype | None) -> PreTrainedModel:
    """In place, and one layer at a time. What is refused is left as it was."""
    if dtype is not None and dtype not in checks.FLOATS:
        raise ValueError(f"dtype must be bfloat16, float16 or float32, got {dtype!r}")
    plain = skeleton_of(model).train(model.training)
    forms = find_experts(plain)
    floats = (t for t in model.parameters() if t.dim() > 1 and t.dtype in checks.FLOATS)
    dtype = dtype or next(floats).dtype
    sites: dict[QuantizedExperts | FP8Linear, list[str]] = {}  # layers may share one module
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedExperts | FP8Linear):
            sites.setdefault(module, []).append(name)
            _check(name, module, forms.get(name))
    _share_configs(plain, model)

    vars(model).pop(decoder.ATTRIBUTE, None)  # its graphs would keep the old layers alive
    tied = ties.shared_experts(model, [names[0] for names in sites.values() if names[0] in forms])
    while sites:
        layer, names = sites.popitem()
        if isinstance(layer, FP8Linear):
            module = _linear(layer, dtype)
        else:
            module = _experts(layer, plain.get_submodule(names[0]), forms[names[0]], dtype)
        if (hook := getattr(layer, "_hf_hook", None)) is not None:
            add_hook_to_module(module, hook)
        for name in names:
            model.set_submodule(name, module)
    for follower, first in tied.items():
        ties.share(model.get_submodule(follower), model.get_submodule(first))
    for part in model.modules():
        owner = getattr(getattr(part, forward_slot(part)), "__self__", None)
        if isinstance(owner, Routed | ScaledInputs):
            restore_forward(part)
    _forget(model, plain)
    return model


def _check(name: str, layer: nn.Module, form: ExpertsForm | None) -> None:
    if any(tensor.is_meta for tensor in layer.parameters()):
        raise ValueError(f"cannot dequantize {name}, which is offloaded")
    if isinstance(layer, QuantizedExperts):
        if form is None:
            raise ValueError(
                f"cannot dequantize {name}, for which the config has no module. With "
                "expert_parallel, a model holds only this rank's experts"
            )
        if layer.cache and layer.down_proj.is_cuda:
            raise ValueError(f"cannot dequantize {name}, which is offloaded: call .cpu() first")
        for key in differences(layer, form):
            raise ValueError(f"cannot dequantize {name}: its {key} is not that of the config")


def _share_configs(plain: nn.Module, model: nn.Module) -> None:
    """The new modules must follow the model's configs, and not the skeleton's copies."""
    pairs = [(plain.config, model.config)]
    for copy, own in pairs:
        parts = (key for key, part in vars(copy).items() if isinstance(part, PreTrainedConfig))
        pairs += [(getattr(copy, key), getattr(own, key)) for key in parts]
    owns = {id(copy): own for copy, own in pairs}
    for module in plain.modules():
        if id(vars(module).get("config")) in owns:
            module.config = owns[id(module.config)]


def _linear(layer: FP8Linear, dtype: torch.dtype) -> nn.Module:
    linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    weight = FP8Tensor(layer.weight.data, layer.weight_scale_inv.data).dequantize(dtype)
    linear.weight = nn.Parameter(weight)
    linear.bias = None if layer.bias is None else nn.Parameter(layer.bias.to(dtype))  # type: ignore[assignment]
    return linear.train(layer.training)


def _experts(
    layer: QuantizedExperts, module: nn.Module, form: ExpertsForm, dtype: torch.dtype
) -> nn.Module:
    device = layer.down_proj.device
    leaves: dict[str, Tensor] = {leaf: getattr(layer, leaf).to(dtype) for leaf in form.biases}
    for leaf, weight in zip(WEIGHTS, layer.weights(), strict=True):
        leaves[leaf] = torch.empty(form.leaf_shape(leaf), dtype=dtype, device=device)
        for expert, values in enumerate(leaves[leaf]):  # float32 is twice the size
            parts = weight.at(expert).split(form.parts(leaf), 0)
            torch.cat([part.dequantize(dtype).to(device) for part in parts], out=values)
    for name, held in form.tensors.items():
        holder, _, last = name.rpartition(".")
        tensor = form.restore(name, leaves[held.leaf]).contiguous()
        setattr(module.get_submodule(holder), last, nn.Parameter(tensor))
    return module


def _forget(model: PreTrainedModel, plain: PreTrainedModel) -> None:
    """All that says that the model is quantised."""
    exclusion.unmark(model)
    uninstall_save(model)
    compat.ties(model).clear()
    compat.ties(model).update(compat.ties(plain))
    for part in model.modules():
        methods.withdraw(part, "load_adapter", load_adapter)
        compat.unmark_quantized(part)
