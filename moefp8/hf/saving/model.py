"""`save_pretrained` for a model with quantised modules. It writes what `convert` writes."""

import functools
import itertools
import json
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from moefp8.checkpoint import reader, staging, writer
from moefp8.checkpoint.dialects import Misfit
from moefp8.checkpoint.reader import Stored
from moefp8.checkpoint.writer import Contents, Entry
from moefp8.hf import compat, methods
from moefp8.hf.experts import WEIGHTS, exclusion
from moefp8.hf.layout import ModelLayout, Reading
from moefp8.hf.saving import checks, origin, unloaded
from moefp8.hf.saving.checks import Formats, State
from moefp8.hf.saving.output import Output
from moefp8.hf.source.architecture import (
    QUANTIZATION_KEYS,
    build_config,
    float_config,
    mark_excluded,
    model_class,
    sections,
    skeleton_of,
)
from moefp8.hf.source.files import GENERATION_CONFIG

_NO_EFFECT = ("safe_serialization", "save_function", "save_peft_format", "save_original_format")
_HUB = ("repo_id", "token", "private", "commit_message", "create_pr")


class Plan(NamedTuple):
    layout: ModelLayout
    contents: Contents
    settings: dict[str, Any]  # config.json
    files: Mapping[str, Any] = {}  # beside it
    unused: Collection[str] = ()  # those of its tensors that the model did not load


def install_save(model: nn.Module) -> None:
    """Give each transformers model in `model` our save_pretrained."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            methods.override(part, "save_pretrained", save_pretrained)


def uninstall_save(model: nn.Module) -> None:
    """For a model that is plain again."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            methods.withdraw(part, "save_pretrained", save_pretrained)
            methods.override(part, "save_pretrained", save_dequantized)
            origin.forget(part)


def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "5GB",
    **options: Any,
) -> None:
    """Write the model as a checkpoint, in place of any checkpoint in that folder."""
    folder = Path(save_directory)
    hub = _hub_options(push_to_hub, options)
    if compat.holds_adapters(model):
        is_main_process &= _is_first_rank()
        write = functools.partial(_write_adapter, model, state_dict, options)
    else:
        for option, value in options.items():
            if value and option not in _NO_EFFECT:
                raise ValueError(
                    f"save_pretrained of a model with quantised experts does not take {option}"
                )
        limit = writer.shard_limit("max_shard_size", max_shard_size or "5GB")
        plans = _plans(model, state_dict)
        first = next(plans)  # which checks the model
        write = functools.partial(_write, model, itertools.chain([first], plans), limit, folder)
    if is_main_process:
        _replace(model, folder, write, hub)


def save_dequantized(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *args: Any,
    **options: Any,
) -> None:
    """transformers' own save. Left alone, it would mix its files with a quantised checkpoint's."""
    folder, left = Path(save_directory), unloaded.recall(model)
    save = functools.partial(methods.beneath(model, "save_pretrained", save_dequantized), model)
    writes = is_main_process and _is_first_rank() and not compat.holds_adapters(model)
    if left and writes:
        unloaded.warn_of(left.tensors, "a dequantized model is written by transformers")
    if not writes or options.get("variant") or not any(folder.glob("*.safetensors")):
        return save(save_directory, is_main_process, *args, **options)

    def write(new: Path) -> None:
        save(new, is_main_process, *args, **options)
        Contents().write_notice(new, folder)
        layout = ModelLayout(skeleton_of(model), dense=True)  # it may be a tower
        unloaded.set_aside(folder, new, layout, left, ())

    _replace(model, folder, write, _hub_options(options.pop("push_to_hub", False), options))


def _hub_options(push: bool, options: dict[str, Any]) -> dict[str, Any] | None:
    """Takes them out of `options`."""
    hub = {option: options.pop(option) for option in _HUB if option in options}
    return hub if push else None


def _replace(
    model: PreTrainedModel, folder: Path, write: Callable[[Path], None], hub: dict[str, Any] | None
) -> None:
    upload = None if hub is None else compat.start_upload(model, folder, **hub)
    with staging.replacing(folder) as new:
        write(new)
    if upload:
        upload()


def _is_first_rank() -> bool:
    """transformers writes from no other."""
    return not (dist.is_initialized() and dist.get_rank())


def _write_adapter(model: Any, state: State | None, options: dict[str, Any], new: Path) -> None:
    """Of a model that has adapters, transformers writes only those."""
    type(model).save_pretrained(model, new, state_dict=state, **options)


def _write(
    model: PreTrainedModel, plans: Iterator[Plan], limit: int, folder: Path, new: Path
) -> None:
    """Fill `new`, which is to take the place of the checkpoint in `folder`."""
    left = _unloaded(model)
    for plan in plans:
        layout, contents, settings, files, unused = plan
        copied = left.entries(layout, folder, unused) if left else {}
        contents.entries += copied.values()
        shards = contents.shards(limit)
        try:
            for name, entries in shards.items():
                writer.write_shard(new / name, entries)
            break
        except Misfit:  # only a weight's values tell, and the last plan holds any
            for file in new.iterdir():
                file.unlink()
    source = origin.recall(model)
    if source and files is not source.files and (coded := unloaded.companions(copied)):
        warnings.warn(
            f"tensors that the model did not load, such as {min(coded)}, are copied in the format "
            "that they came in, which the new quantization_config does not describe",
            stacklevel=3,
        )
    contents.write_index(new, list(shards))
    contents.write_notice(new, folder)
    if model.can_generate():
        writer.write_json(new / GENERATION_CONFIG, _generation_settings(model))
    for name, value in {**files, reader.CONFIG: settings}.items():
        writer.write_json(new / name, value)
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


def _plans(model: PreTrainedModel, given: State | None) -> Iterator[Plan]:
    """The best first: as the model's own files were, as a standard has it, or in our layout."""
    config, layout = float_config(model.config), ModelLayout(skeleton_of(model))
    formats, excluded = checks.formats_of(model), exclusion.marked(model)
    state = dict(model.state_dict() if given is None else given)
    checks.check_state(state, formats, layout, excluded)
    checks.check_layers(model, layout, excluded)
    for name in () if given is None else sorted(layout.forms.keys() - excluded):
        errors: list[str] = []
        layout.forms[name].rearranged(model.get_submodule(name), state, f"{name}.", errors)
        for error in errors:
            raise ValueError(f"cannot save this state_dict: {error}")
    config.dtype = layout.main_dtype((key, t.dtype, t.numel()) for key, t in state.items())
    config.architectures = [type(model).__name__]
    settings = json.loads(config.to_json_string())
    source = origin.recall(model)
    if source and (entries := source.entries(model, layout, state, formats)):
        own = dict(source.settings)
        if not _describes(own, config, model):
            found = (
                {k: part[k]} for part in sections(own) for k in QUANTIZATION_KEYS if part.get(k)
            )
            own = settings | next(found, {})
        mark_excluded(own, excluded)
        yield Plan(layout, Contents(entries), own, source.files, source.unused)

    try:
        stored, reading = _stored(model, model, layout, state, formats, excluded)
    except ValueError:  # its files' names needed a `key_mapping`, so it gets the usual ones
        stored, reading = _stored(model, skeleton_of(model), layout, state, formats, excluded)
    reading.exclude(excluded, lambda name: None)
    linears = [name for name in reading.others if stored[name].is_meta]
    for name in linears:
        if not layout.locate(name).known or layout.locate(name).pattern:
            raise ValueError(f"cannot save {name} in FP8: transformers reshapes it as it loads")
    floats = {name: tensor for name, tensor in stored.items() if not tensor.is_meta}
    ranks, left = {name: t.dim() for name, t in floats.items()}, _unloaded(model)
    names = layout.float_linears(ranks, (layout.locate(name).module for name in linears))
    names += (n for n in (left.float_linears if left else ()) if not layout.knows(f"{n}.weight"))
    modules = {
        module: formats[f"{module}.{WEIGHTS[0]}"]
        for module in layout.forms
        if module not in excluded
    }
    for misfit in (None, "its scales are not such as compressed-tensors holds"):
        output = Output(reading, modules, linears, misfit)
        output.describe(settings, names, left.names if left else ())
        yield Plan(layout, Contents(_entries(output, state, floats), output.private), settings)


def _describes(settings: dict[str, Any], config: PreTrainedConfig, model: nn.Module) -> bool:
    """Whether the file that a config came from still holds. Other loaders need its spelling."""
    original = build_config(reader.CONFIG, settings, {})[0]
    if isinstance(model, model_class(original)):
        original.architectures = config.architectures
    original.dtype = original.dtype or torch.bfloat16
    for key in original.sub_configs:  # loading gives each part the type of the whole
        if (part := getattr(original, key, None)) is not None:
            part.dtype = getattr(config, key).dtype
    return original.to_json_string() == config.to_json_string()


def _stored(
    model: PreTrainedModel,
    named_as: nn.Module,
    layout: ModelLayout,
    state: State,
    formats: Formats,
    excluded: Collection[str],
) -> tuple[dict[str, Tensor], Reading]:
    """Undo the conversions that loaded `named_as`. Quantised weights take part by shape alone."""
    plain = {key: state[key] for key in layout.state if not layout.owner(key)}
    names = (f"{module}.{name}" for module in excluded for name in layout.forms[module].tensors)
    plain |= {key: state[key] for key in names}
    floats = {key: tensor for key, tensor in plain.items() if key not in formats}
    shapes = {key: tensor for key, tensor in layout.state.items() if key not in floats}
    copies = [
        follower
        for follower, first in layout.tied_experts.items()
        if follower not in excluded
        and all(origin.is_shared(state, f"{follower}.{w}", f"{first}.{w}") for w in WEIGHTS)
    ]
    shapes = {k: t for k, t in shapes.items() if (layout.owner(k) or [None])[0] not in copies}
    floats = compat.remove_tied_weights_from_state_dict(floats, model)
    stored = compat.revert_conversions(layout.skeleton, named_as, floats | shapes)
    if not all(layout.knows(name) for name, tensor in stored.items() if tensor.is_meta):
        # The experts came in our layout, and a conversion for other tensors took their names.
        own = {key: shapes.pop(key) for key in list(shapes) if layout.owner(key)}
        stored = compat.revert_conversions(layout.skeleton, named_as, floats | shapes) | own
    headers = {n: Stored(Path("the model"), "", tuple(t.shape), False) for n, t in stored.items()}
    layout.locate_all(headers)
    try:
        return stored, Reading(layout, headers)
    except ValueError as error:
        raise ValueError(f"cannot save this model, which would not load again: {error}") from None


def _entries(output: Output, state: State, floats: State) -> list[Entry]:
    reading, layout = output.reading, output.reading.layout
    groups = {name: {name: tensor} for name, tensor in floats.items()}
    records = [
        origin.Coded(layout.locate(name).key, weight, weight.whole, weight.shape[0])
        for name, weight in output.linears.items()
    ]
    for module, leaf in reading.stacks:
        key, rows = f"{module}.{leaf}", layout.forms[module].matrix_shape(leaf)[0]
        if (module, leaf) in output.experts:
            records += (origin.Coded(key, *each, rows) for each in output.experts[module, leaf])
        else:
            groups[key] = {name: state[name] for name in output.formats[module].names(key)}
    for (module, leaf), name in reading.small.items():
        key, form = f"{module}.{leaf}", layout.forms[module]
        if module in reading.excluded:
            continue
        if (module, WEIGHTS[0]) in output.experts:  # under the model's name, and so in its order
            groups[key] = {name: form.restore(form.names(leaf)[0], state[key])}
        else:
            groups[key] = {key: state[key]}
    entries = {
        name: Entry(sum(tensor.nbytes for tensor in group.values()), group.copy)
        for name, group in groups.items()
    }
    for record in records:
        produce = functools.partial(record.tensors, state)
        entries[record.stored.name] = Entry(record.stored.size, produce)
    return [entries[name] for name in sorted(entries, key=compat.natural_order)]
