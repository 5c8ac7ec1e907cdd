"""Refusing a save that would not load again as the same model."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moefp8.core import checks
from moefp8.core.activation import Activation
from moefp8.core.formats import BLOCK_FP8, Format
from moefp8.hf import compat
from moefp8.hf.experts import WEIGHTS, ExpertsForm
from moefp8.hf.layout import ModelLayout
from moefp8.hf.source import Source, open_model
from moefp8.layers import FP8Linear, QuantizedExperts

State = Mapping[str, Tensor]
Formats = Mapping[str, Format]  # of each quantised weight, by the key of its codes


def formats_of(model: nn.Module) -> Formats:
    formats: dict[str, Format] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedExperts):
            formats |= {f"{name}.{leaf}": module.format for leaf in WEIGHTS}
        elif isinstance(module, FP8Linear):
            formats[f"{name}.weight"] = BLOCK_FP8
    return formats


def check_state(
    state: State, formats: Formats, layout: ModelLayout, excluded: Collection[str]
) -> None:
    """Raise unless the config describes these weights, so that they would load again."""
    sizes = {key: t.numel() for key, t in layout.state.items() if not layout.owner(key)}
    for module, form in layout.forms.items():
        if module in excluded:
            sizes |= {f"{module}.{n}": layout.state[f"{module}.{n}"].numel() for n in form.tensors}
            continue
        for leaf in (*WEIGHTS, *form.biases):
            key, names = f"{module}.{leaf}", [f"{module}.{name}" for name in form.names(leaf)]
            if leaf in WEIGHTS and names[0] in state and key not in formats:
                raise ValueError(
                    f"cannot save {key}, which is not quantised yet: call replace_experts on the "
                    "whole model"
                )
            sizes[key] = sum(layout.state[name].numel() for name in names)
    for key in formats.keys() & sizes.keys() & state.keys():
        sizes[key] //= formats[key].codes_per_byte
    scales = {name for key, own in formats.items() for name in own.names(key)[1:]}
    for key in sorted(state.keys() ^ (sizes.keys() | scales), key=compat.natural_order):
        raise ValueError(f"cannot save this model: it differs from its config at {key}")
    for key, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(f"cannot save {key}, which is offloaded: use `moefp8 convert`")
        if key not in scales and tensor.numel() != sizes[key]:
            raise ValueError(
                f"cannot save {key}: its shape {list(tensor.shape)} is not the config's"
            )
    for key, own in formats.items():
        _check_weight(key, own, state)


def _check_weight(key: str, own: Format, state: State) -> None:
    """Its tensors are of this format, and hold no value that loading refuses."""
    for name, field in zip(own.names(key), own.fields, strict=True):
        wanted = checks.FLOATS if field.dtype in checks.FLOATS else (field.dtype,)
        tensor = checks.tensor(name, state[name], wanted)
        if tensor.dtype == checks.FP8:  # whose two NaNs are the largest bytes of each sign
            bits = tensor.view(torch.uint8)
            fine = bool(bits.max() < 0xFF and bits.view(torch.int8).max() < 0x7F)
        else:
            fine = not tensor.is_floating_point() or bool(tensor.isfinite().all())
        if not fine:
            raise ValueError(f"cannot save {name}, which holds NaN or infinity")
        if field.dtype == torch.float32 and tensor.min() < 0:  # INT4's scales may be
            raise ValueError(f"cannot save {name}, which holds a negative scale")


def check_layers(model: nn.Module, layout: ModelLayout, excluded: Collection[str]) -> None:
    """The files hold a layer's tensors alone. Loading takes the rest from the config."""
    for name, form in layout.forms.items():
        for key in () if name in excluded else differences(model.get_submodule(name), form):
            raise ValueError(
                f"cannot save {name}: its {key} is not that of the config, which it would be "
                "loaded with"
            )


def differences(layer: nn.Module, form: ExpertsForm) -> list[str]:
    """The layer's settings that are not those of the module that it stands for."""
    settings = form.norm._asdict() if form.norm else {}
    differing = [key for key, value in settings.items() if getattr(layer, key, None) != value]
    same = _same_function(getattr(layer, "activation", None), form.activation)
    return differing if same else [*differing, "activation"]


@torch.no_grad()
def _same_function(first: Any, second: Any) -> bool:
    if first == second:
        return True
    sizes = torch.logspace(-2, 6, 49, dtype=torch.float32, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat((sizes, -sizes))] * 2).T.reshape(2, -1, 2)
    a, b = ((function or Activation())(gate.clone(), up.clone()) for function in (first, second))
    return bool(((a - b).abs() <= 1e-4 * b.abs() + 1e-5 * (1 + up.abs())).all())


def check_files(folder: Path) -> None:
    """Open the files as a load would."""
    try:
        source = Source(folder)
        open_model(source, source.config()[0])
    except ValueError as error:
        raise ValueError(f"cannot save this model, which would not load again: {error}") from None
