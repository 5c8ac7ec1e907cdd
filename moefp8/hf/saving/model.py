"""`save_pretrained` for a model with FP8 modules. It writes what `convert` writes."""

import copy
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from moefp8.checkpoint import reader, staging, writer
from moefp8.checkpoint.reader import Stored
from moefp8.checkpoint.weights import SCALE_SUFFIX
from moefp8.checkpoint.writer import Contents, Entry
from moefp8.core.checks import FP8
from moefp8.hf import compat, methods
from moefp8.hf.experts import WEIGHTS
from moefp8.hf.layout import ModelLayout, Reading
from moefp8.hf.saving import origin
from moefp8.hf.source.architecture import build_config, float_config, mark_fp8_experts
from moefp8.hf.source.files import GENERATION_CONFIG

_NO_EFFECT = ("safe_serialization", "save_function", "save_peft_format", "save_original_format")
_HUB = ("repo_id", "token", "private", "commit_message", "create_pr")
State = Mapping[str, Tensor]


def install_save(model: nn.Module) -> None:
    """Give each transformers model in `model` our save_pretrained."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            methods.override(part, "save_pretrained", save_pretrained)


def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "5GB",
    **options: Any,
) -> None:
    """Write the model as an FP8 checkpoint, in place of any checkpoint in that folder."""
    if compat.holds_adapters(model):  # of which transformers writes only the adapters
        return type(model).save_pretrained(
            model, save_directory, is_main_process, state_dict, push_to_hub, **options
        )
    for option, value in options.items():
        if value and option not in (*_NO_EFFECT, *_HUB):
            raise ValueError(f"save_pretrained of a model with FP8 experts does not take {option}")
    limit = writer.shard_limit("max_shard_size", max_shard_size or "5GB")
    contents, config = _plan(model, model.state_dict() if state_dict is None else state_dict)
    if not is_main_process:
        return None
    folder = Path(save_directory)
    hub = {option: options[option] for option in _HUB if option in options}
    upload = compat.start_upload(model, folder, **hub) if push_to_hub else None
    with staging.replacing(folder) as new:
        shards = contents.shards(limit)
        for name, entries in shards.items():
            writer.write_shard(new / name, entries)
        contents.write_index(new, list(shards))
        if model.can_generate():
            writer.write_json(new / GENERATION_CONFIG, _generation_settings(model))
        writer.write_json(new / reader.CONFIG, config)
    contents.write_notice(folder)
    if contents.private and (left := [p for p in reader.PICKLES if (folder / p).exists()]):
        warnings.warn(
            f"{folder} still holds {left[0]}, whose older weights plain transformers would take in "
            "place of those just saved: move it away",
            RuntimeWarning,
            stacklevel=2,
        )
    if source := origin.recall(model):
        source.unloaded.follow(folder)
    return upload() if upload else None


def _generation_settings(model: Any) -> dict[str, Any]:
    """As they are. transformers' own writer refuses some that it reads, such as a lone top_p."""
    settings = json.loads(model.generation_config.to_json_string(use_diff=True))
    settings.pop("compile_config", None)
    return settings


def _plan(model: PreTrainedModel, state: State) -> tuple[Contents, dict[str, Any]]:
    config = float_config(model.config)
    with torch.device("meta"):
        layout = ModelLayout(type(model)(copy.deepcopy(config)))
    _check_state(state, layout)
    config.dtype = layout.main_dtype((key, t.dtype, t.numel()) for key, t in state.items())
    config.architectures = [type(model).__name__]
    settings = json.loads(config.to_json_string())
    if (source := origin.recall(model)) and source.covers(layout, state):
        settings["quantization_config"] = source.settings["quantization_config"]
        unchanged = _describes(source.settings, config)
        return Contents(source.entries(state)), source.settings if unchanged else settings
    contents = _contents(model, layout, state)
    settings["quantization_config"] = contents.quantization_config()
    if any(state[f"{module}.{WEIGHTS[0]}"].dtype != FP8 for module in layout.forms):
        settings["quantization_config"]["expert_dtype"] = "fp4"
    else:
        mark_fp8_experts(settings)
    return contents, settings


def _describes(settings: dict[str, Any], config: PreTrainedConfig) -> bool:
    """Whether the file that a config came from still holds. Other loaders need its spelling."""
    original = build_config(reader.CONFIG, settings, {})[0]
    original.dtype = original.dtype or torch.bfloat16
    return original.to_json_string() == config.to_json_string()


def _check_state(state: State, layout: ModelLayout) -> None:
    """Raise unless the config describes these weights, so that they would load again."""
    sizes = {key: t.numel() for key, t in layout.state.items() if not layout.owner(key)}
    for module, form in layout.forms.items():
        for leaf in (*WEIGHTS, *form.biases):
            key, names = f"{module}.{leaf}", [f"{module}.{name}" for name in form.names(leaf)]
            if leaf in WEIGHTS and names[0] in state and state[names[0]].element_size() > 1:
                raise ValueError(f"cannot save {key}, which is not FP8 yet: call replace_experts")
            packed = key in state and state[key].dtype == torch.uint8  # two weights to a byte
            sizes[key] = sum(layout.state[name].numel() for name in names) // (2 if packed else 1)
    quantized = [key for key, t in state.items() if t.dtype == FP8 or _is_codes(key, t, layout)]
    scales = {key + SCALE_SUFFIX for key in quantized}
    for key in sorted(state.keys() ^ (sizes.keys() | scales), key=compat.natural_order):
        raise ValueError(f"cannot save this model: it differs from its config at {key}")
    for key, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(f"cannot save {key}, which is offloaded: use `moefp8 convert`")
        if key in scales:
            if not tensor.isfinite().all():
                raise ValueError(f"cannot save {key}, which holds NaN or infinity")
        elif tensor.numel() != sizes[key]:
            raise ValueError(
                f"cannot save {key}: its shape {list(tensor.shape)} is not the config's"
            )


def _is_codes(key: str, tensor: Tensor, layout: ModelLayout) -> bool:
    return tensor.dtype == torch.uint8 and key in layout.own_names


def _contents(model: PreTrainedModel, layout: ModelLayout, state: State) -> Contents:
    # Undo the conversions that loading made. Quantised weights take part by their shapes alone.
    plain = {key: state[key] for key in layout.state if not layout.owner(key)}
    floats = {key: tensor for key, tensor in plain.items() if tensor.dtype != FP8}
    shapes = {key: tensor for key, tensor in layout.state.items() if key not in floats}
    copies = [
        follower
        for follower, first in layout.tied_experts.items()
        if _shared(state, follower, first)
    ]
    shapes = {k: t for k, t in shapes.items() if (layout.owner(k) or [None])[0] not in copies}
    floats = compat.remove_tied_weights_from_state_dict(floats, model)
    stored = compat.revert_conversions(layout.skeleton, model, floats | shapes)

    headers = {n: Stored(Path("the model"), "", tuple(t.shape), False) for n, t in stored.items()}
    layout.locate_all(headers)
    try:
        reading = Reading(layout, headers)
    except ValueError as error:
        raise ValueError(f"cannot save this model, which would not load again: {error}") from None
    groups, kept, linears = _experts(reading, state), {}, []
    for name in reading.others:
        place, groups[name] = layout.locate(name), {name: stored[name]}
        if not stored[name].is_meta:
            kept[name] = stored[name].dim()
        elif place.known and not place.pattern:
            groups[name] = {name + end: state[place.key + end] for end in ("", SCALE_SUFFIX)}
            linears.append(place.module)
        else:
            raise ValueError(f"cannot save {name} in FP8: transformers reshapes it as it loads")
    entries = [
        Entry(sum(tensor.nbytes for tensor in groups[name].values()), groups[name].copy)
        for name in sorted(groups, key=compat.natural_order)
    ]
    mxfp4 = any(_is_codes(key, tensor, layout) for key, tensor in state.items())
    private = "its MXFP4 experts have moefp8's layout" if mxfp4 else reading.private_reason(linears)
    return Contents(entries, layout.float_linears(kept, linears), private)


def _shared(state: State, follower: str, first: str) -> bool:
    keys = [(f"{follower}.{leaf}", f"{first}.{leaf}") for leaf in WEIGHTS]
    return all(state[a].data_ptr() == state[b].data_ptr() for a, b in keys)


def _experts(reading: Reading, state: State) -> dict[str, dict[str, Tensor]]:
    """Each stored weight of the experts with its scale, and their small tensors."""
    groups = {}
    for (module, leaf), stacks in reading.stacks.items():
        key, parts = f"{module}.{leaf}", reading.layout.forms[module].parts(leaf)
        pair = {end: state[key + end] for end in ("", SCALE_SUFFIX)}
        if not reading.per_expert(module) or pair[""].dtype != FP8:
            groups[key] = {key + end: tensor for end, tensor in pair.items()}
            continue
        for stack in stacks:
            expert, part = divmod(stack.slots[0, 0], parts)
            pieces = {end: tensor[expert].chunk(parts)[part] for end, tensor in pair.items()}
            groups[stack.name] = {
                stack.name + end: piece.T if stack.packing.transposed else piece
                for end, piece in pieces.items()
            }
    for (module, leaf), name in reading.small.items():
        key, form = f"{module}.{leaf}", reading.layout.forms[module]
        if reading.per_expert(module):  # under the model's name, and so in its order
            groups[key] = {name: form.restore(form.names(leaf)[0], state[key])}
        else:
            groups[key] = {key: state[key]}
    return groups
