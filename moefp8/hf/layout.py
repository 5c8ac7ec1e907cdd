"""Where each tensor of a checkpoint belongs in a model. transformers' own renamings decide."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from moefp8.checkpoint.formats import refuse
from moefp8.checkpoint.reader import Stored
from moefp8.checkpoint.weights import STORED_FLOATS, STORED_FP8, Packing
from moefp8.core.constants import SCALE_BLOCK
from moefp8.hf import compat
from moefp8.hf.compat import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    get_model_conversion_mapping,
    rename_source_key,
)
from moefp8.hf.experts import WEIGHTS, find_experts
from moefp8.hf.linears import only_called


class Place(NamedTuple):
    """Where a stored tensor goes."""

    module: str
    leaf: str
    known: bool  # whether the model has such a tensor
    converted: bool = False  # whether transformers reshapes it on the way
    expert: int | None = None  # set if it is one expert's matrix
    part: int = 0  # 1 for an expert's up projection

    @property
    def key(self) -> str:
        return f"{self.module}.{self.leaf}" if self.module else self.leaf


class Layout:
    """The names and shapes of a float model on the meta device, and how files name them."""

    def __init__(
        self, skeleton: PreTrainedModel, key_mapping: dict[str, str] | None = None
    ) -> None:
        self.skeleton = skeleton
        self.forms = find_experts(skeleton)
        self.state = skeleton.state_dict()
        self.transforms = get_model_conversion_mapping(skeleton, key_mapping)
        self._renamings = [t for t in self.transforms if isinstance(t, WeightRenaming)]
        self._converters = [t for t in self.transforms if isinstance(t, WeightConverter)]
        self._places: dict[str, Place] = {}

    def locate(self, name: str) -> Place:
        if name not in self._places:
            self._places[name] = self._locate(name)
        return self._places[name]

    def _locate(self, name: str) -> Place:
        prefix = self.skeleton.base_model_prefix
        key, pattern = rename_source_key(
            name, self._renamings, self._converters, prefix, self.state
        )
        if key not in self.state and name in self.state:
            key, pattern = name, None
        module, _, leaf = key.rpartition(".")
        if pattern is None or module not in self.forms:
            return Place(module, leaf, key in self.state, converted=pattern is not None)
        converter = next(c for c in self._converters if pattern in c.source_patterns)
        steps = [(type(op), getattr(op, "dim", None)) for op in converter.operations]
        stacking = [(MergeModulelist, 0), (Concatenate, 1)][: len(converter.source_patterns)]
        if steps != stacking or leaf not in WEIGHTS:
            raise ValueError(
                f"moefp8 cannot read or write {name}, which transformers loads through "
                f"{', '.join(step.__name__ for step, _ in steps)}. Load the model with "
                "transformers and call moefp8.replace_experts"
            )
        expert = int(re.findall(r"\.(\d+)\.", name)[-1])
        return Place(module, leaf, True, True, expert, converter.source_patterns.index(pattern))

    def is_expert_weight(self, place: Place) -> bool:
        return place.module in self.forms and place.leaf in WEIGHTS

    def packing(self, place: Place, stored: Stored) -> Packing:
        """How a tensor of expert weights is laid out."""
        form = self.forms[place.module]
        if place.expert is not None:
            return Packing(transposed=form.transposed)
        packing = form.packing(place.leaf)
        return Packing(packing.parts) if stored.ours else packing

    def group_experts(self, tensors: Mapping[str, Stored]) -> dict[str, list[str]]:
        """For each expert weight of the model, the tensors that hold it, in FP8Experts' order.

        Raises if any tensor has the wrong shape or dtype, or any expert is missing.
        """
        found: dict[str, dict[tuple[int | None, int], str]] = {
            f"{module}.{leaf}": {} for module in self.forms for leaf in WEIGHTS
        }
        for name, stored in tensors.items():
            place = self.locate(name)
            is_float = place.known and self.state[place.key].is_floating_point()
            if is_float and stored.dtype not in (*STORED_FLOATS, "F64", STORED_FP8):
                refuse(f"{stored.dtype} ({name})")
            needed = self._stored_shape(place, stored)
            if needed is not None and stored.shape != needed:
                raise ValueError(
                    f"{name} in {stored.file} has shape {list(stored.shape)}, but the config "
                    f"calls for {list(needed)}"
                )
            if self.is_expert_weight(place):
                found[place.key][place.expert, place.part] = name
        return {key: self._in_order(key, names) for key, names in found.items()}

    def _stored_shape(self, place: Place, stored: Stored) -> tuple[int, ...] | None:
        if not self.is_expert_weight(place):
            direct = place.known and not place.converted
            return tuple(self.state[place.key].shape) if direct else None
        form, packing = self.forms[place.module], self.packing(place, stored)
        n, k = form.matrix_shape(place.leaf)
        shape = (k, packing.parts * n) if packing.transposed else (packing.parts * n, k)
        return shape if place.expert is not None else (form.experts, *shape)

    def _in_order(self, key: str, names: dict[tuple[int | None, int], str]) -> list[str]:
        if list(names) == [(None, 0)]:
            return [names[None, 0]]
        module, _, leaf = key.rpartition(".")
        form = self.forms[module]
        slots = [(e, p) for e in range(form.experts) for p in range(form.packing(leaf).parts)]
        for slot in slots:
            if slot not in names:
                raise ValueError(f"the checkpoint lacks expert {slot[0]} of {key}")
        for extra in names.keys() - set(slots):
            raise ValueError(f"{names[extra]} is beyond the config's {form.experts} experts")
        return [names[slot] for slot in slots]

    def check_complete(self, names: Iterable[str]) -> None:
        """Raise if a weight is missing, which transformers would fill with random numbers."""
        places = [self.locate(name) for name in names]
        have = {place.key for place in places}
        tied = self.skeleton.all_tied_weights_keys
        have |= {a for pair in tied.items() for a, b in (pair, pair[::-1]) if b in have}
        optional = compat.optional_keys(self.skeleton)
        for converter in self._converters:  # a tensor that splits is located at its first target
            optional += [
                re.escape(t) for t in converter.target_patterns[1:] if converter.was_used()
            ]
        for key in sorted(self.state.keys() - have, key=dot_natural_key):
            if not any(re.search(pattern, key) for pattern in optional):
                raise ValueError(f"the checkpoint lacks {key}")

    def takes_fp8_linear(self, place: Place) -> bool:
        """Whether an FP8Linear can stand for this weight's module."""
        if not place.known or place.converted or place.leaf != "weight":
            return False
        wide = compat.float32_modules(self.skeleton)
        return (
            place.module in self._only_called
            and self.skeleton.get_submodule(place.module)
            is not self.skeleton.get_output_embeddings()
            and not any(re.search(name.replace("*", ".*"), place.key) for name in wide)
        )

    @functools.cached_property
    def _only_called(self) -> set[str]:
        return only_called(self.skeleton, self.forms)

    def worth_quantizing(self, place: Place) -> bool:
        """Whether this is a linear layer's weight that other loaders read right in FP8."""
        routers = re.search(r"(^|\.)(gate|router)(\.|$)", place.module)
        return (
            self.takes_fp8_linear(place)
            and not routers
            and not any(size % SCALE_BLOCK for size in self.state[place.key].shape)
        )

    def float_linears(self, kept: Mapping[str, int]) -> list[str]:
        """The linear layers among the unquantised tensors `kept`, which maps names to ranks."""
        names = []
        for name, rank in kept.items():
            place = self.locate(name)
            module = self.skeleton.get_submodule(place.module) if place.known else None
            if rank == 2 and name.endswith(".weight") and not isinstance(module, nn.Embedding):
                names.append(name.removesuffix(".weight"))
        head = self.skeleton.get_output_embeddings()  # absent from the files if it is tied
        return names + [name for name, module in self.skeleton.named_modules() if module is head]

    def private_reason(self, quantized: Iterable[str]) -> str | None:
        """Why other loaders would misread these tensors in FP8, if they would."""
        for place in map(self.locate, quantized):
            shape = self.state[place.key].shape[-2:]
            if self.is_expert_weight(place):
                if place.expert is None:
                    return "its experts are fused into 3-D tensors"
                shape = self.forms[place.module].matrix_shape(place.leaf)
            if any(size % SCALE_BLOCK for size in shape):
                return f"{place.module} has a size that is no multiple of {SCALE_BLOCK}"
        return None

    def used_transforms(self) -> list[Any]:
        """The renamings that the located tensors took, which saving undoes."""
        return [transform for transform in self.transforms if transform.was_used()]
