"""The names and the dialect in which quantised weights are written, if they have none yet.

FP8 alone is written as DeepSeek-V3's. With four bits, all is written as compressed-tensors does.
Both give each expert linear layers of its own. What neither can hold keeps the layer's layout.
"""

import collections
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from moefp8.checkpoint import dialects
from moefp8.checkpoint.dialects import Misfit, Quantized
from moefp8.checkpoint.dialects.fp8 import ScaledFP8
from moefp8.checkpoint.weights import Stack
from moefp8.checkpoint.writer import Private
from moefp8.core.constants import SCALE_BLOCK
from moefp8.core.formats import BLOCK_FP8, SCALE_SUFFIX, Format
from moefp8.hf.experts import BIASES, GATE_UP, WEIGHTS
from moefp8.hf.layout import Leaf, Reading
from moefp8.hf.source.architecture import mark_excluded, mark_fp8_experts, stop_transformers

_EXPERT = re.compile(r".*?\.(\d+)\.(?:\w+\.)*experts\.\d+\.\w+")  # by its layer's number
_FUSED = re.compile(rf"(.+\.experts)\.({'|'.join(WEIGHTS)})")


class Output:
    """`experts` has the tensors for each weight of a layer, unless it keeps the layer's layout."""

    def __init__(
        self,
        reading: Reading,
        formats: Mapping[str, Format],
        linears: Iterable[str],
        misfit: str | None = None,
    ) -> None:
        """`formats` are the experts modules', and `linears` the stored names of other FP8 weights.

        `misfit` is a reason for which compressed-tensors will not do.
        """
        self.reading, self.formats, linears = reading, formats, list(linears)
        self.compressed = set(formats.values()) != {BLOCK_FP8}
        self.private: Private | None = None
        try:
            if misfit:
                raise Misfit(misfit)
            self.experts = self._spelt_experts(reading.stacks)
        except Misfit as reason:
            self.compressed, self.private = False, Private(str(reason))
            self.experts = self._spelt_experts(filter(self._stays, reading.stacks))
        shapes = reading.tensors
        self.linears = {name: self._spelt(name, shapes[name].shape, BLOCK_FP8) for name in linears}
        self.private = self.private or self._beyond_transformers()

    def _stays(self, leaf: Leaf) -> bool:
        """Whether the source's tensors can be FP8 as they lie."""
        is_fp8 = not self.compressed and self.formats[leaf[0]] == BLOCK_FP8
        return is_fp8 and self.reading.per_expert(leaf[0])

    def _spelt_experts(self, leaves: Iterable[Leaf]) -> dict[Leaf, list[tuple[Quantized, Stack]]]:
        return {
            leaf: [
                (self._spelt(stack.name, self._shape(leaf, stack), self.formats[leaf[0]]), stack)
                for stack in self._linear_layers(leaf)
            ]
            for leaf in leaves
        }

    def _shape(self, leaf: Leaf, stack: Stack) -> tuple[int, int]:
        n, k = self.reading.layout.forms[leaf[0]].matrix_shape(leaf[1])
        return (k, n) if stack.packing.transposed else (stack.packing.parts * n, k)

    def _spelt(self, name: str, shape: Any, held: Format) -> Quantized:
        if self.compressed:
            return dialects.compressed(name, shape, held)
        return ScaledFP8.in_blocks(name, shape, SCALE_SUFFIX)

    def _linear_layers(self, leaf: Leaf) -> list[Stack]:
        """The source's own, or else those into which quantisation tools split fused experts."""
        layout, stacks = self.reading.layout, self.reading.stacks[leaf]
        form = layout.forms[leaf[0]]
        if self._stays(leaf):
            return stacks
        if set(form.biases) & set(BIASES):
            raise Misfit("its experts have biases")
        if all(len(self.reading.tensors[s.name].shape) == 2 and s.count == 1 for s in stacks):
            turned = any(s.packing.transposed or s.packing.interleaved for s in stacks)
            if turned or (self.formats[leaf[0]] == BLOCK_FP8 and stacks[0].packing.parts > 1):
                raise Misfit("its experts are no plain linear layers")
            return stacks
        module = _stored_module(stacks[0].name)
        words = ("gate", "up")[-form.parts(GATE_UP) :] if leaf[1] == GATE_UP else ("down",)
        names = [f"{module}.{e}.{w}_proj.weight" for e in range(form.experts) for w in words]
        if layout.locate(names[0]).module != leaf[0] or not layout.knows(names[0]):
            raise Misfit("its experts are fused into 3-D tensors")
        return [Stack(name, slots={(0, 0): slot}) for slot, name in enumerate(names)]

    def _weights(self) -> list[Quantized]:
        experts = (weight for each in self.experts.values() for weight, _ in each)
        return [*experts, *self.linears.values()]

    def _beyond_transformers(self) -> Private | None:
        """Why transformers would misread these standard files, with no error."""
        weights, layout = self._weights(), self.reading.layout
        for weight in weights:
            if weight.format == BLOCK_FP8 and any(size % SCALE_BLOCK for size in weight.shape):
                return Private(f"{weight.name} has a size that is no multiple of {SCALE_BLOCK}")
        if any(layout.locate(weight.name).slot is not None for weight in weights):
            return Private("transformers takes this model's experts only as floats", vllm=True)
        own, *others = {weight.format for weight in weights}
        if self.compressed and (others or self.reading.excluded):
            return Private("transformers misreads four bits beside other formats", vllm=True)
        for field in own.fields[2:]:
            return Private(f"transformers does not read {own.title}'s {field.name}", vllm=True)
        return None

    def describe(
        self, settings: dict[str, Any], float_linears: Iterable[str], unloaded: Iterable[str]
    ) -> None:
        """Give config.json its quantization_config. `unloaded` are tensors carried as they are."""
        small, excluded = set(self.formats.values()) - {BLOCK_FP8}, self.reading.excluded
        floats = {found[1] for name in unloaded if (found := _FUSED.fullmatch(name))}
        for module, kept in excluded.items():
            floats |= {module, *(_stored_module(s.name) for each in kept.values() for s in each)}
        names = sorted({*float_linears, *floats})
        if not small:
            mark_fp8_experts(settings)
        mark_excluded(settings, excluded)
        stop_transformers(settings, bool(self.private))
        if self.compressed:
            names += (rf"re:{re.escape(module)}\..*" for module in sorted(floats))
            settings["quantization_config"] = _compressed_config(self._weights(), names)
            return
        # vLLM builds these under another name, and would take them for FP8.
        names += [name.replace(".mamba.", ".mixer.") for name in names if ".mamba." in name]
        standard = self.experts.keys() == self.reading.stacks.keys()
        settings["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic" if standard else "moefp8",  # at which servers stop
            "weight_block_size": [SCALE_BLOCK, SCALE_BLOCK],
            "modules_to_not_convert": names,  # as transformers spells it
            "ignored_layers": names,  # as vLLM and SGLang do
        } | ({"expert_dtype": min(own.name for own in small)} if small else {})


def _stored_module(name: str) -> str:
    """The experts module, as files name it, that holds this stored tensor."""
    block = name.partition(".experts.")[0] if ".experts." in name else name.rsplit(".", 2)[0]
    return f"{block}.experts"


def _compressed_config(weights: Iterable[Quantized], ignored: list[str]) -> dict[str, Any]:
    modules = collections.defaultdict(list)
    for weight in weights:
        modules[json.dumps(weight.group_config())].append(weight.name.removesuffix(".weight"))
    groups = [{"targets": _targets(names)} | json.loads(key) for key, names in modules.items()]
    packings = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }


def _targets(modules: list[str]) -> list[str]:
    """Experts go by their layers' numbers alone, since servers rename the rest."""
    found = {name: _EXPERT.fullmatch(name) for name in modules}
    layers = sorted({match[1] for match in found.values() if match}, key=int)
    pattern = rf"re:.*\.({'|'.join(layers)})\.(\w+\.)*experts\.\d+\.\w+$"
    return [pattern] * bool(layers) + [name for name, match in found.items() if not match]
