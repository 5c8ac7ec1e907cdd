"""`from_pretrained`: moefp8 reads the files, and transformers builds and places the model."""

import copy
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from moefp8.checkpoint.weights import SCALE_SUFFIX, STORED_FLOATS, Weights, stack_experts
from moefp8.hf import compat
from moefp8.hf.layout import Layout
from moefp8.hf.parallel import RankWeights
from moefp8.hf.quantizer import FP8ExpertsConfig
from moefp8.hf.source import Source, skeleton
from moefp8.reference import Pair

_SHARDING = "moefp8 does not split tensors. Use device_map, or expert_parallel=True"
_REFUSED = {
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config"), _SHARDING),
    **dict.fromkeys(("gguf_file", "state_dict", "variant"), "it reads a model's main safetensors"),
    "quantization_config": "the checkpoint says how it is quantised",
    "ignore_mismatched_sizes": "it fills no weight with random numbers",
}
_DTYPES = dict(zip(STORED_FLOATS, (torch.bfloat16, torch.float16, torch.float32), strict=True))


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    batch_invariant: bool = False,
    expert_parallel: Any = False,
    **options: Any,
) -> Any:
    """Load a causal language model with FP8 experts, from a float or an FP8 checkpoint.

    `options` are those of transformers, such as `device_map`, `dtype` and `revision`.
    With `expert_parallel`, True or a process group, each rank loads only its share of the experts.
    """
    for option, reason in _REFUSED.items():
        if options.pop(option, None) not in (None, False):
            raise ValueError(f"moefp8.from_pretrained does not support {option}: {reason}")
    quantization = FP8ExpertsConfig(batch_invariant)
    source = Source(name_or_folder, options)
    granularities = source.granularities()
    dtypes = [options.pop(spelling, None) for spelling in ("dtype", "torch_dtype")]
    config = _config(source, options)
    layout = Layout(skeleton(config), options.get("key_mapping"))
    weights = Weights(source.checkpoint(), granularities)
    supplier = Supplier(weights, layout)
    if expert_parallel:
        supplier.weights = weights = RankWeights(weights, layout, expert_parallel)

    dtype = next((d for d in (*dtypes, config.dtype) if d not in (None, "auto")), supplier.dtype)
    if type(layout.skeleton.config) is not type(config):  # the text part of a multimodal model
        config = config.get_text_config()
    if options.get("generation_config") is None:
        options["generation_config"] = source.generation_config()
    vars(quantization)["supplier"] = supplier  # the quantiser takes it out again
    result = type(layout.skeleton).from_pretrained(
        None,
        config=config,
        state_dict=supplier.state,
        quantization_config=quantization,
        dtype=dtype,
        **options,
    )
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = source.name
    compat.set_conversions_made(model, layout.used_transforms())
    if isinstance(weights, RankWeights):
        weights.connect(model)
    if weights.requantized:
        warnings.warn(
            f"{len(weights.requantized)} weights, such as {min(weights.requantized)}, have scales "
            "per channel or blocks that span gate and up. They were requantised to 128x128 "
            "blocks, which rounds them a second time: a BF16 original gives better weights",
            stacklevel=2,
        )
    return result


def _config(source: Source, options: dict[str, Any]) -> PreTrainedConfig:
    """The config to build the model from. Options that change it are taken out of `options`."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        config = copy.deepcopy(given)
        vars(config).pop("quantization_config", None)
        return config
    config, others = (source if given is None else Source(given)).config(**options)
    for taken in options.keys() - others.keys():
        del options[taken]
    return config


class _Lazy:
    """A tensor that is made when transformers asks for it, as a safetensors slice is."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make

    def __getitem__(self, index: Any) -> Tensor:
        return self._make()[index]


class Supplier:
    """A checkpoint as the state dict of the FP8 model, read and quantised one weight at a time."""

    def __init__(self, weights: Weights, layout: Layout) -> None:
        self.weights, self.layout = weights, layout
        self.device_map: dict[str, Any] = {"": "cpu"}  # the quantiser sets it once it is known
        self.linears: list[str] = []  # the modules that become FP8Linear
        self.state: dict[str, _Lazy] = {}
        self._waiting: dict[str, Tensor] = {}

        stored = {name: weights.checkpoint.tensors[name] for name in weights.names}
        for name in stored:
            if layout.locate(name).known or name.endswith("pre_quant_scale"):
                weights.check(name)
        groups = layout.group_experts(stored)
        layout.check_complete(stored)
        self.is_fp8 = any(weights.is_fp8(names[0]) for names in groups.values())
        largest = max(
            stored.values(), key=lambda s: (s.dtype in _DTYPES, torch.Size(s.shape).numel())
        )
        self.dtype = _DTYPES.get(largest.dtype, torch.bfloat16)

        for key, names in groups.items():
            self._add_pair(key, functools.partial(self._experts, key, names))
        for name in stored:
            place = layout.locate(name)
            if layout.is_expert_weight(place):
                continue
            if weights.is_fp8(name) and layout.takes_fp8_linear(place):
                self.linears.append(place.module)
                self._add_pair(place.key, functools.partial(self._linear, name), name)
            else:
                self.state[name] = _Lazy(functools.partial(self._floats, name))

    def _add_pair(self, key: str, make: Callable[[], Pair], name: str | None = None) -> None:
        """A weight and its scale are made together, and asked for one after the other."""
        names = (name or key, key + SCALE_SUFFIX)

        def take(wanted: str) -> Tensor:
            if wanted not in self._waiting:
                self._waiting.update(zip(names, make(), strict=True))
            return self._waiting.pop(wanted)

        self.state.update({wanted: _Lazy(functools.partial(take, wanted)) for wanted in names})

    def _experts(self, key: str, names: list[str]) -> Pair:
        place = self.layout.locate(names[0])
        form = self.layout.forms[place.module]
        device = torch.device(compat.get_device(self.device_map, key, valid_torch_device=True))
        tensors = self.weights.checkpoint.tensors
        pieces = (
            piece
            for name in names
            for piece in self.weights.matrices(
                name, self.layout.packing(place, tensors[name]), device
            )
        )
        return stack_experts(pieces, form.experts, form.packing(place.leaf).parts, device)

    def _linear(self, name: str) -> Pair:
        ((data, scale),) = self.weights.matrices(name)
        return data, scale.contiguous()

    def _floats(self, name: str) -> Tensor:
        place, tensor = self.layout.locate(name), self.weights.floats(name)
        form = self.layout.forms.get(place.module)
        if form is None or self.weights.checkpoint.tensors[name].ours:
            return tensor
        return form.bias(place.leaf, tensor)
