"""`save_pretrained` for a model with FP8 modules. It writes what `convert` writes."""

import copy
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moefp8.checkpoint import reader, writer
from moefp8.checkpoint.weights import SCALE_SUFFIX
from moefp8.checkpoint.writer import Contents, Entry
from moefp8.hf import compat, methods
from moefp8.hf.compat import dot_natural_key
from moefp8.hf.layout import Layout, Place
from moefp8.reference import FP8

_SHARD = "-?????-of-?????.safetensors"
_WEIGHT_FILES = (*reader.ENTRY_POINTS, f"model{_SHARD}", f"moefp8{_SHARD}")
_NO_EFFECT = ("safe_serialization", "save_peft_format", "save_original_format", "token")


def install_save(model: nn.Module) -> None:
    """Give each transformers model in `model` our save_pretrained."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            methods.override(part, "save_pretrained", save_pretrained)


def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    max_shard_size: int | str = "5GB",
    **options: Any,
) -> None:
    """Write the model as an FP8 checkpoint, in place of any checkpoint in that folder."""
    for option, value in options.items():
        if value and option not in _NO_EFFECT:
            raise ValueError(f"save_pretrained of a model with FP8 experts does not take {option}")
    contents, config = _plan(model)
    if not is_main_process:
        return
    folder = Path(save_directory)
    folder.mkdir(parents=True, exist_ok=True)
    # What the folder holds stays until everything new is on disk.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
        new = Path(staging)
        shards = contents.shards(compat.convert_file_size_to_int(max_shard_size))
        for name, entries in shards.items():
            writer.write_shard(new / name, entries)
        contents.write_index(new, list(shards))
        if model.can_generate():
            model.generation_config.save_pretrained(new)
        writer.write_json(new / reader.CONFIG, config)
        written = sorted(new.iterdir(), key=lambda file: file.name == reader.CONFIG)
        stale = {file for pattern in _WEIGHT_FILES for file in folder.glob(pattern)}
        # With no config, a folder that is half old and half new cannot be loaded.
        (folder / reader.CONFIG).unlink(missing_ok=True)
        for file in stale:
            file.unlink()
        for file in written:
            file.replace(folder / file.name)
    contents.write_notice(folder)


def _plan(model: PreTrainedModel) -> tuple[Contents, dict[str, Any]]:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    with torch.device("meta"):
        layout = Layout(type(model)(copy.deepcopy(config)))
    state = model.state_dict()
    _check_state(state, layout)
    scales = {key: state.pop(key + SCALE_SUFFIX) for key in layout.state if state[key].dtype == FP8}
    floats = {key: tensor for key, tensor in state.items() if key not in scales}
    floats = compat.remove_tied_weights_from_state_dict(floats, model)

    # Undo the renamings that loading made. FP8 weights take part by their shapes alone.
    made = compat.conversions_made(model)
    steps = [step for transform in made or () for step in getattr(transform, "operations", ())]
    dequantized = any(hasattr(step, "hf_quantizer") for step in steps)
    compat.set_conversions_made(layout.skeleton, None if dequantized else made)
    shapes = {key: layout.state[key] for key in scales}
    stored = compat.revert_weight_conversion(layout.skeleton, floats | shapes)

    contents, kept, quantized = Contents(), {}, []
    for name in sorted(stored, key=dot_natural_key):
        place, tensors = layout.locate(name), {name: stored[name]}
        if stored[name].is_meta:
            if place.key not in scales:
                raise ValueError(f"cannot save {name}: it would not be found again under that name")
            tensors = _fp8_tensors(name, place, layout, state[place.key], scales[place.key])
            quantized.append(name)
        elif place.module in layout.forms:
            tensors = {place.key: stored[name]}
        else:
            kept[name] = stored[name].dim()
        contents.entries.append(Entry(sum(t.nbytes for t in tensors.values()), tensors.copy))
    contents.float_linears = layout.float_linears(kept)
    contents.private = layout.private_reason(quantized)
    settings = json.loads(config.to_json_string())
    return contents, settings | {"quantization_config": contents.quantization_config()}


def _check_state(state: dict[str, Tensor], layout: Layout) -> None:
    """Raise unless the config describes these weights, so that they would load again."""
    scales = {key + SCALE_SUFFIX for key, tensor in state.items() if tensor.dtype == FP8}
    for key in sorted(state.keys() ^ (layout.state.keys() | scales), key=dot_natural_key):
        raise ValueError(f"cannot save this model: it differs from its config at {key}")
    for key, tensor in state.items():
        place = Place(*key.rpartition(".")[::2], known=True)
        if tensor.is_meta:
            raise ValueError(f"cannot save {key}, which is offloaded: use `moefp8 convert`")
        if key in scales:
            if not tensor.isfinite().all():
                raise ValueError(f"cannot save {key}, which holds NaN or infinity")
        elif tensor.numel() != layout.state[key].numel():
            raise ValueError(
                f"cannot save {key}: its shape {list(tensor.shape)} is not the config's"
            )
        elif layout.is_expert_weight(place) and tensor.dtype != FP8:
            raise ValueError(f"cannot save {key}, which is not FP8 yet: call replace_experts again")


def _fp8_tensors(
    name: str, place: Place, layout: Layout, data: Tensor, scale: Tensor
) -> dict[str, Tensor]:
    """The stored form of the FP8 weight, or of the part of it, that is called `name`."""
    if place.expert is not None:
        form = layout.forms[place.module]
        parts = form.packing(place.leaf).parts
        data, scale = (t[place.expert].chunk(parts)[place.part] for t in (data, scale))
        if form.transposed:
            data, scale = data.T, scale.T
    elif layout.is_expert_weight(place):
        name = place.key
    return {name: data, name + SCALE_SUFFIX: scale}
