"""`save_pretrained` for a model with FP8 modules. It writes what `convert` writes."""

import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from moefp8.checkpoint import reader, staging, writer
from moefp8.checkpoint.reader import Stored
from moefp8.checkpoint.writer import Contents, Entry
from moefp8.core.formats import BLOCK_FP8
from moefp8.hf import compat, methods
from moefp8.hf.experts import WEIGHTS
from moefp8.hf.layout import ModelLayout, Reading
from moefp8.hf.saving import checks, origin, unloaded
from moefp8.hf.saving.checks import Formats, State
from moefp8.hf.source.architecture import build_config, float_config, mark_fp8_experts, skeleton_of
from moefp8.hf.source.files import GENERATION_CONFIG

_NO_EFFECT = ("safe_serialization", "save_function", "save_peft_format", "save_original_format")
_HUB = ("repo_id", "token", "private", "commit_message", "create_pr")


class Plan(NamedTuple):
    layout: ModelLayout
    contents: Contents
    settings: dict[str, Any]  # config.json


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
    folder = Path(save_directory)
    hub = {option: options.pop(option) for option in _HUB if option in options}
    if compat.holds_adapters(model):
        is_main_process &= not (dist.is_initialized() and dist.get_rank())  # as transformers has it
        write = functools.partial(_write_adapter, model, state_dict, options)
    else:
        for option, value in options.items():
            if value and option not in _NO_EFFECT:
                raise ValueError(
                    f"save_pretrained of a model with FP8 experts does not take {option}"
                )
        limit = writer.shard_limit("max_shard_size", max_shard_size or "5GB")
        plan = _plan(model, model.state_dict() if state_dict is None else state_dict)
        write = functools.partial(_write, model, plan, limit, folder)
    if not is_main_process:
        return
    upload = compat.start_upload(model, folder, **hub) if push_to_hub else None
    with staging.replacing(folder) as new:
        write(new)
    if upload:
        upload()


def _write_adapter(model: Any, state: State | None, options: dict[str, Any], new: Path) -> None:
    """Of a model that has adapters, transformers writes only those."""
    type(model).save_pretrained(model, new, state_dict=state, **options)


def _write(model: PreTrainedModel, plan: Plan, limit: int, folder: Path, new: Path) -> None:
    """Fill `new`, which is to take the place of the checkpoint in `folder`."""
    layout, contents, settings = plan
    left = _unloaded(model)
    copied = left.entries(layout, folder) if left else {}
    contents.entries += copied.values()
    shards = contents.shards(limit)
    for name, entries in shards.items():
        writer.write_shard(new / name, entries)
    contents.write_index(new, list(shards))
    contents.write_notice(new, folder)
    if model.can_generate():
        writer.write_json(new / GENERATION_CONFIG, _generation_settings(model))
    writer.write_json(new / reader.CONFIG, settings)
    # Plain transformers can load a class that it does not know, if it is handed that class.
    if contents.private or model.config.model_type in CONFIG_MAPPING:
        checks.check_files(new)
    unloaded.set_aside(folder, new, layout, left, copied)
    if left and copied:
        left.follow(folder)
    rivals = {reader.ADAPTER_CONFIG: "whose adapter a load would apply to the weights just saved"}
    if contents.private:
        older = "whose older weights plain transformers would take in place of those just saved"
        rivals |= dict.fromkeys(reader.PICKLES, older)
    for name in filter(lambda name: (folder / name).exists(), rivals):
        message = f"{folder} still holds {name}, {rivals[name]}: move it away"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _unloaded(model: nn.Module) -> unloaded.Unloaded | None:
    source = origin.recall(model)
    return unloaded.recall(model) or (source.unloaded if source else None)


def _generation_settings(model: Any) -> dict[str, Any]:
    """As they are. transformers' own writer refuses some that it reads, such as a lone top_p."""
    settings = json.loads(model.generation_config.to_json_string(use_diff=True))
    settings.pop("compile_config", None)
    return settings


def _plan(model: PreTrainedModel, state: State) -> Plan:
    config, layout = float_config(model.config), ModelLayout(skeleton_of(model))
    formats = checks.formats_of(model)
    checks.check_state(state, formats, layout)
    checks.check_layers(model, layout)
    config.dtype = layout.main_dtype((key, t.dtype, t.numel()) for key, t in state.items())
    config.architectures = [type(model).__name__]
    settings = json.loads(config.to_json_string())
    if (source := origin.recall(model)) and source.covers(layout, state, formats):
        settings["quantization_config"] = source.settings["quantization_config"]
        unchanged = _describes(source.settings, config)
        return Plan(
            layout, Contents(source.entries(state)), source.settings if unchanged else settings
        )
    contents = _contents(model, layout, state, formats)
    if left := _unloaded(model):
        contents.float_linears += (n for n in left.float_linears if not layout.knows(f"{n}.weight"))
    settings["quantization_config"] = contents.quantization_config()
    if set(formats.values()) != {BLOCK_FP8}:
        settings["quantization_config"]["expert_dtype"] = "fp4"
    else:
        mark_fp8_experts(settings)
    return Plan(layout, contents, settings)


def _describes(settings: dict[str, Any], config: PreTrainedConfig) -> bool:
    """Whether the file that a config came from still holds. Other loaders need its spelling."""
    original = build_config(reader.CONFIG, settings, {})[0]
    original.dtype = original.dtype or torch.bfloat16
    return original.to_json_string() == config.to_json_string()


def _contents(
    model: PreTrainedModel, layout: ModelLayout, state: State, formats: Formats
) -> Contents:
    # Undo the conversions that loading made. Quantised weights take part by their shapes alone.
    plain = {key: state[key] for key in layout.state if not layout.owner(key)}
    floats = {key: tensor for key, tensor in plain.items() if key not in formats}
    shapes = {key: tensor for key, tensor in layout.state.items() if key not in floats}
    copies = [
        follower
        for follower, first in layout.tied_experts.items()
        if _shared(state, follower, first)
    ]
    shapes = {k: t for k, t in shapes.items() if (layout.owner(k) or [None])[0] not in copies}
    floats = compat.remove_tied_weights_from_state_dict(floats, model)
    stored = compat.revert_conversions(layout.skeleton, model, floats | shapes)
    if not all(layout.knows(name) for name, tensor in stored.items() if tensor.is_meta):
        # The experts came in our layout, and a conversion for other tensors took their names.
        own = {key: shapes.pop(key) for key in list(shapes) if layout.owner(key)}
        stored = compat.revert_conversions(layout.skeleton, model, floats | shapes) | own

    headers = {n: Stored(Path("the model"), "", tuple(t.shape), False) for n, t in stored.items()}
    layout.locate_all(headers)
    try:
        reading = Reading(layout, headers)
    except ValueError as error:
        raise ValueError(f"cannot save this model, which would not load again: {error}") from None
    groups, kept, linears = _experts(reading, state, formats), {}, []
    for name in reading.others:
        place, groups[name] = layout.locate(name), {name: stored[name]}
        if not stored[name].is_meta:
            kept[name] = stored[name].dim()
        elif place.known and not place.pattern:
            groups[name] = {name + f.suffix: state[place.key + f.suffix] for f in BLOCK_FP8.fields}
            linears.append(place.module)
        else:
            raise ValueError(f"cannot save {name} in FP8: transformers reshapes it as it loads")
    entries = [
        Entry(sum(tensor.nbytes for tensor in groups[name].values()), groups[name].copy)
        for name in sorted(groups, key=compat.natural_order)
    ]
    private = reading.private_reason(linears)
    for other in set(formats.values()) - {BLOCK_FP8}:
        private = f"its {other.title} experts have moefp8's layout"
    return Contents(entries, layout.float_linears(kept, linears), private)


def _shared(state: State, follower: str, first: str) -> bool:
    keys = [(f"{follower}.{leaf}", f"{first}.{leaf}") for leaf in WEIGHTS]
    return all(state[a].data_ptr() == state[b].data_ptr() for a, b in keys)


def _experts(reading: Reading, state: State, formats: Formats) -> dict[str, dict[str, Tensor]]:
    """Each stored weight of the experts with its scale, and their small tensors."""
    groups = {}
    for (module, leaf), stacks in reading.stacks.items():
        key, parts = f"{module}.{leaf}", reading.layout.forms[module].parts(leaf)
        held = {field.suffix: state[key + field.suffix] for field in formats[key].fields}
        if not reading.per_expert(module) or formats[key] != BLOCK_FP8:
            groups[key] = {key + end: tensor for end, tensor in held.items()}
            continue
        for stack in stacks:
            expert, part = divmod(stack.slots[0, 0], parts)
            pieces = {end: tensor[expert].chunk(parts)[part] for end, tensor in held.items()}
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
