"""A model's own names and shapes, and the place of a stored name among them."""

import collections
import functools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from moefp8.core.checks import FLOATS
from moefp8.core.constants import SCALE_BLOCK
from moefp8.hf import compat
from moefp8.hf.experts import DOWN, GATE_UP, WEIGHTS, exclusion, find_experts, owner
from moefp8.hf.layout.linears import only_called

# Quantisation tools rebuild fused experts from nn.Linear layers, and save those.
_SPLIT_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
_GATE, _UP = ("gate_proj", "w1"), ("up_proj", "w3")


class Location(NamedTuple):
    """Where a stored tensor goes."""

    key: str  # in the float model's state dict, or the first of several that it feeds
    known: bool  # whether the model has such a tensor
    pattern: str | None = None  # of the converter through which transformers reshapes it
    slot: int | None = None  # for a split expert: its matrix among those of the FP8 layer's `key`

    @property
    def module(self) -> str:
        return self.key.rpartition(".")[0]


class ModelLayout:
    """The names and shapes of a float model on the meta device, and how files name them."""

    def __init__(
        self,
        skeleton: PreTrainedModel,
        key_mapping: dict[str, str] | None = None,
        dense: bool = False,
    ) -> None:
        """Raises if the model has no experts, unless it may be `dense`."""
        self.skeleton = skeleton
        self.forms = find_experts(skeleton, required=not dense)
        self.state = skeleton.state_dict()
        self.conversions = compat.Conversions(skeleton, key_mapping)
        self._places: dict[str, Location] = {}
        # The FP8 layers' own names, which moefp8's files use. Its first release loaded only the
        # text part of some multimodal models, and named the layers as that does.
        self.own_names = {
            f"{spelling}.{leaf}": (module, leaf)
            for module, form in self.forms.items()
            for spelling in (module.replace("language_model.", ""), module)
            for leaf in (*WEIGHTS, *form.biases)
        }

    def locate_all(self, names: Iterable[str]) -> None:
        """Some renamings depend on the names before, so they must see them in this order."""
        for name in sorted((n for n in names if "weight_scale" not in n), key=compat.natural_order):
            self.locate(name)

    def locate(self, name: str) -> Location:
        if name not in self._places:
            self._places[name] = self._locate(name)
        return self._places[name]

    def knows(self, name: str) -> bool:
        return name in self.own_names or self.locate(name).known

    def _locate(self, name: str) -> Location:
        key, pattern = self.conversions.rename(name, self.state)
        if key not in self.state and (split := _SPLIT_EXPERT.fullmatch(name)):
            prefix, expert, word = split.groups()
            modules = (self.conversions.rename(f"{prefix}.{DOWN}", self.state)[0], f"{prefix}.")
            for module in (key.rpartition(".")[0] for key in modules):
                if form := self.forms.get(module):
                    leaf = GATE_UP if word in _GATE + _UP else DOWN
                    parts = form.parts(leaf)
                    slot = int(expert) * parts + (parts - 1 if word in _UP else 0)
                    return Location(f"{module}.{leaf}", True, slot=slot)
        return Location(key, key in self.state, pattern)

    def owner(self, key: str) -> tuple[str, Any] | None:
        """The experts module that holds this tensor of the float model, and how it holds it."""
        if found := owner(self.forms, key):
            return found[0], self.forms[found[0]].tensors[found[1]]
        return None

    @functools.cached_property
    def tied_experts(self) -> dict[str, str]:
        """Experts modules whose weights are tied to another's, each with that other."""
        pairs = [tuple(map(self.owner, pair)) for pair in compat.ties(self.skeleton).items()]
        return {a[0]: b[0] for a, b in pairs if a and b}

    def excluded(self, patterns: Sequence[str], recorded: Iterable[str] = ()) -> list[str]:
        """The experts modules that match a pattern, or that a checkpoint's config names."""
        kept = {self.own_names.get(f"{name}.{DOWN}", (name,))[0] for name in recorded}
        for name in sorted(kept - self.forms.keys()):
            warnings.warn(f"the config excludes {name}, which this model lacks", stacklevel=1)
        return exclusion.choose(patterns, self.forms, self.tied_experts, kept)

    def takes_fp8_linear(self, place: Location) -> bool:
        """Whether an FP8Linear can stand for this weight's module."""
        if not place.known or place.pattern or not place.key.endswith(".weight"):
            return False
        return (
            place.key not in self._tied
            and not self.stays_float32(place.key)
            and place.module in self._only_called
            and self.skeleton.get_submodule(place.module) is not self._head
        )

    def stays_float32(self, key: str) -> bool:
        return any(re.search(name.replace("*", ".*"), key) for name in self._wide)

    def main_dtype(self, tensors: Iterable[tuple[str, torch.dtype, int]]) -> torch.dtype:
        """The model's type, from the keys, types and sizes of its tensors. Some keep their own."""
        sizes: dict[torch.dtype, int] = collections.Counter()
        for key, dtype, size in tensors:
            if dtype in FLOATS and key in self.state and not self.stays_float32(key):
                sizes[dtype] += size
        return max(sizes, key=sizes.__getitem__, default=torch.bfloat16)

    def worth_quantizing(self, place: Location) -> bool:
        """Whether this is a linear layer's weight that other loaders read right in FP8."""
        routers = re.search(r"(^|\.)(gate|router)(\.|$)", place.module)
        return (
            self.takes_fp8_linear(place)
            and not routers
            and not any(size % SCALE_BLOCK for size in self.state[place.key].shape)
        )

    def float_linears(self, kept: Mapping[str, int], quantized: Iterable[str]) -> list[str]:
        """The linear layers that are not FP8, as the files name them and as the model does.

        `kept` maps the unquantised tensors to their ranks, and `quantized` names the modules.
        """
        modules = dict(self.skeleton.named_modules(remove_duplicate=False))
        names = {name for name, module in modules.items() if isinstance(module, nn.Linear)}
        names -= set(quantized)
        for name, rank in kept.items():
            embedding = isinstance(modules.get(self.locate(name).module), nn.Embedding)
            if rank == 2 and name.endswith(".weight") and not embedding:
                names.add(name.removesuffix(".weight"))
        return sorted(names)

    @functools.cached_property
    def _only_called(self) -> set[str]:
        return only_called(self.skeleton, self.forms)

    @functools.cached_property
    def _tied(self) -> set[str]:
        return {key for pair in compat.ties(self.skeleton).items() for key in pair}

    @functools.cached_property
    def _wide(self) -> set[str]:
        return compat.float32_modules(self.skeleton)

    @functools.cached_property
    def _head(self) -> nn.Module | None:
        return self.skeleton.get_output_embeddings()
