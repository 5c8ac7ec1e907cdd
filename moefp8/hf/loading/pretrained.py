"""`from_pretrained`: moefp8 reads the files, and transformers builds and places the model."""

import functools
import math
import os
import warnings
from collections.abc import Iterable
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from moefp8.checkpoint.reader import DTYPES
from moefp8.core.formats import BLOCK_FP8, format_named
from moefp8.hf import compat
from moefp8.hf.loading.adapter import Applier
from moefp8.hf.loading.offloading import Offloading
from moefp8.hf.loading.parallel import Ranks
from moefp8.hf.loading.quantizer import FP8ExpertsConfig, check_wish
from moefp8.hf.loading.supplier import Lazy, Supplier
from moefp8.hf.saving import origin, unloaded
from moefp8.hf.source import Opened, Source, open_model
from moefp8.hf.source.architecture import float_config

_SHARDING = "moefp8 does not split tensors. Use device_map, or expert_parallel=True"
_REFUSED = {
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config"), _SHARDING),
    **dict.fromkeys(("gguf_file", "state_dict", "variant"), "it reads a model's main safetensors"),
    "quantization_config": "the checkpoint says how it is quantised",
    "ignore_mismatched_sizes": "it fills no weight with random numbers",
}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    precision: str | None = None,
    format: str | None = None,
    exclude: Iterable[str] = (),
    expert_memory: int | str | None = None,
    *,
    batch_invariant: bool = False,
    expert_parallel: Any = False,
    host_memory: int | str | None = None,
    **options: Any,
) -> Any:
    """Load a model with its experts as they are quantised. Float ones become `format`.

    That is FP8 by default. The experts modules that match a glob pattern in `exclude` stay floats,
    as do those that were excluded when the checkpoint was written.
    `precision` is that of `QuantizedExperts`.
    `options` are those of transformers, such as `device_map`, `dtype` and `revision`.
    A PEFT adapter is loaded with its base model.
    With `expert_parallel`, True or a process group, each rank loads only its share of the experts.
    `expert_memory` and `host_memory` give what `offload_experts` would, and load no more than that.
    """
    for option, reason in _REFUSED.items():
        if options.pop(option, None) not in (None, False):
            raise ValueError(f"moefp8.from_pretrained does not support {option}: {reason}")
    quantization = FP8ExpertsConfig(
        batch_invariant, precision, "fp8" if format is None else format, exclude
    )
    offloading = None
    if expert_memory is not None:
        if expert_parallel:
            raise ValueError("expert_memory is for one GPU, and cannot go with expert_parallel")
        offloading = Offloading(expert_memory, host_memory, options.get("device_map"))
        options["device_map"] = offloading.device
    elif host_memory is not None:
        raise ValueError("host_memory needs expert_memory")
    source = Source(name_or_folder, options)
    source.declared()
    dtypes = [options.pop(spelling, None) for spelling in ("dtype", "torch_dtype")]
    config = _config(source, options)
    target = format_named(quantization.format)
    opened = open_model(source, config, options.get("key_mapping"), target, quantization.exclude)
    weights, layout = opened.weights, opened.reading.layout
    adapter_name = options.pop("adapter_name", "default")
    excluded = opened.reading.excluded
    adapter = source.adapter and Applier(source.adapter, layout, excluded, adapter_name)
    forms = {name: form for name, form in layout.forms.items() if name not in excluded}
    ranks = Ranks(forms, expert_parallel) if expert_parallel else None
    supplier = Supplier(weights, opened.reading, ranks.shares if ranks else {}, target)
    if format is not None:
        check_wish(target, supplier.formats.values(), source.name)

    kind = type(layout.skeleton)
    if options.get("generation_config") is None and layout.skeleton.can_generate():
        settings = getattr(kind, "generation_config_class", GenerationConfig)
        options["generation_config"] = source.generation_config(settings)
    vars(quantization).update(supplier=supplier, offloading=offloading)  # the quantiser takes them
    result = kind.from_pretrained(
        None,
        config=opened.config,
        state_dict=supplier.state(with_experts=not offloading),
        quantization_config=quantization,
        dtype=_dtype(opened, *dtypes, config.dtype),
        **options,
    )
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = source.files.name
    conversions = layout.conversions.used()
    unloaded.remember(model, layout, source.files.folder, weights.checkpoint, weights.listing.taken)
    four_bits = any(weight.format != BLOCK_FP8 for weight in weights.quantized.values())
    if four_bits and not ranks and not options.get("key_mapping"):
        origin.remember(model, weights, opened.reading, source)
    if adapter:
        adapter.apply(model)
    compat.set_conversions_made(model, conversions)
    if ranks:
        ranks.connect(model)
    if weights.requantized:
        warnings.warn(
            f"{len(weights.requantized)} weights, such as {min(weights.requantized)}, have scales "
            "per channel or group, or blocks that span gate and up. They were requantised to "
            "128x128 blocks, which rounds them a second time: a BF16 original gives better weights",
            stacklevel=2,
        )
    if weights.rescaled:
        warnings.warn(
            f"{len(weights.rescaled)} INT4 weights, such as {min(weights.rescaled)}, have scales "
            "in float32. Those were rounded to BF16",
            stacklevel=2,
        )
    return result


def load_unquantized(opened: Opened, **options: Any) -> Any:
    """The float model as transformers builds it, from just the tensors that moefp8 would read."""
    weights, layout = opened.weights, opened.reading.layout
    names = filter(layout.knows, weights.tensors)
    kind: Any = type(layout.skeleton)
    model, report = kind.from_pretrained(
        None,
        config=opened.config,
        state_dict={name: Lazy(functools.partial(weights.floats, name)) for name in names},
        dtype=_dtype(opened, opened.config.dtype),
        output_loading_info=True,
        **options,
    )
    for key in sorted(report["missing_keys"]):
        raise ValueError(f"transformers does not find {key} in {weights.checkpoint.folder}")
    if opened.adapter:
        Applier(opened.adapter, layout, ()).apply(model)
    return model


def _dtype(opened: Opened, *wishes: Any) -> Any:
    """The first that was asked for, or else that of the tensors."""
    for wish in wishes:
        if wish not in (None, "auto"):
            return wish
    layout = opened.reading.layout
    return layout.main_dtype(
        (layout.locate(name).key, DTYPES[stored.dtype], math.prod(stored.shape))
        for name, stored in opened.weights.tensors.items()
        if stored.dtype in DTYPES
    )


def _config(source: Source, options: dict[str, Any]) -> PreTrainedConfig:
    """The config to build the model from. Options that change it are taken out of `options`."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return float_config(given)
    config, others = (source if given is None else Source(given)).config(**options)
    for taken in options.keys() - others.keys():
        del options[taken]
    return config
