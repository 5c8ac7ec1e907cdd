"""Quantising the float tensors that transformers' own loader hands over, for FP8ExpertsConfig."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from moefp8.checkpoint import reader
from moefp8.checkpoint.formats import Declared
from moefp8.checkpoint.reader import FLOATS
from moefp8.checkpoint.stored import Weights
from moefp8.checkpoint.weights import check_scaled
from moefp8.core import checks
from moefp8.core.formats import Format
from moefp8.hf import compat
from moefp8.hf.experts import WEIGHTS, ExpertsForm, owner
from moefp8.hf.layout import ModelLayout
from moefp8.hf.layout.numbering import check_numbering

_ADVICE = "Load this checkpoint with moefp8.from_pretrained"


def check_files(layout: ModelLayout, files: Sequence[str]) -> None:
    """Refuse what transformers would misread: it drops scales, and ignores what the index says."""
    paths = [Path(file) for file in files if str(file).endswith(".safetensors")]
    if not paths:
        return
    last = {n: t for path in paths for n, t in reader.read_header(path, reader.open_file(path))}
    layout.locate_all(last)
    stacked = collections.defaultdict(list)
    for name, stored in last.items():
        place = layout.locate(name)
        if place.pattern and layout.owner(place.key) and len(stored.shape) == 2:
            stacked[place.key].append(name)
    for key, names in stacked.items():
        check_numbering(names, key)
    for name, stored in last.items():
        target = layout.state.get(layout.locate(name).key)
        needs_floats = target is not None and target.is_floating_point()
        if (needs_floats or name.endswith("_blocks")) and stored.dtype not in FLOATS:
            raise ValueError(
                f"{name} in {stored.file} is {stored.dtype}, and FP8ExpertsConfig takes only BF16, "
                f"FP16 or FP32 weights. {_ADVICE}"
            )
    if paths[0].parent / reader.SINGLE_FILE in paths or (paths[0].parent / reader.INDEX).exists():
        checkpoint = reader.Checkpoint(paths[0].parent)
        if set(checkpoint.files) != set(paths):  # a variant, which has an index of its own
            return
        weights = Weights(checkpoint, Declared(), layout.knows)
        for name, weight in weights.quantized.items():
            raise ValueError(f"{name} is {weight.format.title} already. {_ADVICE}")
        for name in filter(layout.knows, last):
            if name not in checkpoint.tensors or checkpoint.tensors[name].file != last[name].file:
                raise ValueError(
                    f"transformers would read {name} from {last[name].file}, which is not where "
                    f"{checkpoint.entry.name} puts it. {_ADVICE}"
                )
            if name in weights.listing.scales:
                weights.check(name)


def lend_floats(layer: nn.Module, original: nn.Module, form: ExpertsForm) -> None:
    """Give a placeholder the float module's tensors, by name, for transformers to find."""
    for name in form.tensors:
        *path, last = name.split(".")
        holder = layer
        for step in path:
            if not hasattr(holder, step):
                holder.add_module(step, nn.Module())
            holder = getattr(holder, step)
        setattr(holder, last, original.get_parameter(name))


class QuantizeExperts(compat.ConversionOps):
    """Turns the lent tensors into the layer's own as they arrive, and takes them back."""

    def __init__(self, forms: Mapping[str, ExpertsForm], target: Format) -> None:
        self.forms, self.target = forms, target
        # Raised after loading: transformers only logs what a conversion raises, and names no cause.
        self.faults: list[str] = []
        self._waiting: dict[str, Tensor] = {}  # a gate, for the up that is stored apart from it

    def convert(self, input_dict: dict[str, Any], *args: Any, **options: Any) -> dict[str, Any]:
        model = options["model"]
        result: dict[str, Tensor] = {}
        for key, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            module, name = owner(self.forms, key)  # type: ignore[misc]
            form, leaf = self.forms[module], self.forms[module].tensors[name].leaf
            checks.tensor(key, tensor, checks.FLOATS, model.get_parameter(key).shape)
            if name != leaf:
                _take_back(model.get_submodule(module), name)
                options["missing_keys"].discard(key)
            self._waiting[key], keys = tensor, [f"{module}.{n}" for n in form.names(leaf)]
            if not all(key in self._waiting for key in keys):
                continue
            floats, target = [self._waiting.pop(key) for key in keys], f"{module}.{leaf}"
            if leaf in WEIGHTS:
                try:
                    check_scaled(leaf, floats[0])
                    weight = form.quantize(leaf, self.target, *floats)
                except ValueError as error:
                    self.faults.append(f"{module}.{error}")
                    zeros = [each.new_zeros(()).expand_as(each) for each in floats]
                    weight = form.quantize(leaf, self.target, *zeros)
                result.update(zip(self.target.names(target), weight, strict=False))
            else:
                result[target] = form.bias(leaf, *floats)
        return result


def _take_back(layer: nn.Module, name: str) -> None:
    first, _, rest = name.partition(".")
    if rest:
        _take_back(getattr(layer, first), rest)
    if not rest or not list(getattr(layer, first).parameters()):
        delattr(layer, first)
