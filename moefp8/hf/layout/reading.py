"""One checkpoint's tensors, sorted into a model's places and checked against them."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NoReturn

import torch
from torch import Tensor

from moefp8.checkpoint.dialects import integers
from moefp8.checkpoint.formats import refuse
from moefp8.checkpoint.reader import FLOATS, Stored
from moefp8.checkpoint.stored import Weights
from moefp8.checkpoint.weights import PLAIN, Packing, Stack
from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.core.formats import BLOCK_FP8, Format
from moefp8.hf import compat
from moefp8.hf.experts import WEIGHTS, exclusion
from moefp8.hf.layout.model import ModelLayout
from moefp8.hf.layout.tracing import Tracer, refuse_shape

Leaf = tuple[str, str]  # an experts module, and a parameter of the layer that stands for it


class Incomplete(ValueError):
    """A weight is missing, which transformers would fill with random numbers."""


class Reading:
    """Raises if a tensor has the wrong shape, or one that the model needs is missing."""

    def __init__(
        self, layout: ModelLayout, tensors: Mapping[str, Stored], own: bool = False
    ) -> None:
        """With `own`, quantised experts under the layers' names are in those layers' layout."""
        self.layout, self.tensors = layout, tensors
        self.stacks: dict[Leaf, list[Stack]] = collections.defaultdict(list)
        self.small: dict[Leaf, str] = {}  # biases and norm weights
        self.own: set[str] = set()  # the names that are in the layers' layout
        self.others: list[str] = []  # not of the experts, or not of the model at all
        self.excluded: dict[str, dict[str, list[Stack]]] = {}  # by module and leaf
        self._have: set[str] = set()
        converted: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
        ours = {
            module
            for name, (module, leaf) in layout.own_names.items()
            if own and leaf in WEIGHTS and name in tensors and tensors[name].dtype not in FLOATS
        }
        for name in sorted(tensors, key=compat.natural_order):
            place = layout.locate(name)
            if name in layout.own_names and layout.own_names[name][0] in ours:
                self._add_own(name, *layout.own_names[name])
            elif place.slot is not None:
                self._add_split(name, place.module, place.key.rpartition(".")[2], place.slot)
            elif place.known and place.pattern:
                converted[place.key][name] = tensors[name]
            elif place.known:
                self._add_plain(name, place.key)
            else:
                self.others.append(name)
        tracer = Tracer(layout)
        for key, sources in converted.items():
            self._add_converted(key, sources, tracer)
        self._check_complete()

    @classmethod
    def of(cls, layout: ModelLayout, weights: Weights) -> "Reading":
        for name in weights.tensors:
            place = layout.locate(name)
            target = layout.state.get(place.key)
            if layout.knows(name) and (target is None or target.is_floating_point()):
                weights.check(name)
        try:
            return cls(layout, weights.tensors, _in_own_layout(layout, weights))
        except ValueError:
            for name in sorted(filter(layout.knows, weights.checkpoint.unlisted)):
                entry = weights.checkpoint.entry
                raise ValueError(f"{entry} does not list {name}, which the model needs") from None
            raise

    def exclude(self, modules: Iterable[str], format_of: Callable[[str], Format | None]) -> None:
        """Move these modules' weights from `stacks` to `excluded`. They must be floats."""
        for module in modules:
            kept = {w: self.stacks.pop((module, w)) for w in WEIGHTS if (module, w) in self.stacks}
            self.excluded[module] = kept
            for stack in (stack for stacks in kept.values() for stack in stacks):
                exclusion.check_floats(module, format_of(stack.name))

    def formats(self, weights: Weights, floats: Format) -> dict[str, Format]:
        """Of each experts module's layer, which `weights` then gives. Floats become `floats`."""
        names: dict[str, list[str]] = collections.defaultdict(list)
        for (module, _), stacks in self.stacks.items():
            names[module] += (stack.name for stack in stacks)
        formats = {}
        for module, own in names.items():
            kinds = {weights.format_of(name): name for name in own}
            if set(kinds) == {None}:
                self.layout.forms[module].check(module, floats)
                formats[module] = floats
            elif common := integers.common(kind or BLOCK_FP8 for kind in kinds):
                formats[module] = common
                for name in weights.quantized.keys() & own:
                    weights.hold_in(name, common)
            else:
                _refuse_mixture((kind.title if kind else "floats", n) for kind, n in kinds.items())
        for pair in self.layout.tied_experts.items():
            if pair[0] not in self.excluded:
                stored = next(formats[module] for module in pair if module in formats)
                formats = dict.fromkeys(pair, stored) | formats
        return formats

    def per_expert(self, module: str) -> bool:
        """Whether each of the module's matrices is a tensor of its own."""
        return all(
            len(self.tensors[stack.name].shape) == 2 and stack.count * stack.packing.parts == 1
            for leaf in WEIGHTS
            for stack in self.stacks[module, leaf]
        )

    def in_layer_order(self, leaf: Leaf, tensor: Tensor) -> Tensor:
        """A small tensor as the layer holds it."""
        if self.small[leaf] in self.own:
            return tensor
        return self.layout.forms[leaf[0]].bias(leaf[1], tensor)

    def _expect(self, name: str, shape: Iterable[int]) -> None:
        if self.tensors[name].shape != tuple(shape):
            refuse_shape(name, self.tensors[name], tuple(shape))

    def _add_own(self, name: str, module: str, leaf: str) -> None:
        form = self.layout.forms[module]
        self.own.add(name)
        if leaf in WEIGHTS:
            (n, k), parts = form.matrix_shape(leaf), form.parts(leaf)
            self._expect(name, (form.experts, parts * n, k))
            slots = dict(_slots(form.experts, parts, parts))
            self.stacks[module, leaf].append(Stack(name, Packing(parts), form.experts, True, slots))
        else:
            self._expect(name, self.layout.state[f"{module}.{form.names(leaf)[0]}"].shape)
            self.small[module, leaf] = name

    def _add_split(self, name: str, module: str, leaf: str, slot: int) -> None:
        self._expect(name, self.layout.forms[module].matrix_shape(leaf))
        self.stacks[module, leaf].append(Stack(name, PLAIN, slots={(0, 0): slot}))

    def _add_plain(self, name: str, key: str) -> None:
        self._expect(name, self.layout.state[key].shape)
        if (found := self.layout.owner(key)) is None:
            self._have.add(key)
            self.others.append(name)
            return
        module, held = found
        form = self.layout.forms[module]
        if held.packing is None:
            self.small[module, held.leaf] = name
            return
        slots = dict(_slots(form.experts, held.packing.parts, form.parts(held.leaf), held.part))
        self.stacks[module, held.leaf].append(Stack(name, held.packing, form.experts, slots=slots))

    def _add_converted(self, key: str, sources: dict[str, Stored], tracer: Tracer) -> None:
        layout = self.layout
        if layout.owner(key):
            for target, stacks in tracer.stacks(key, sources).items():
                module, held = layout.owner(target)  # type: ignore[misc]
                self.stacks[module, held.leaf] += stacks
            return
        self.others += sources
        given = [
            (name, layout.locate(name).pattern or "", torch.empty(stored.shape, device="meta"))
            for name, stored in sources.items()
        ]
        described = ", ".join(f"{name} {list(stored.shape)}" for name, stored in sources.items())
        try:
            made = layout.conversions.run(key, given, layout.skeleton)
        except Exception as error:  # transformers' code, which may raise anything
            raise ValueError(f"{key} cannot be made from {described}: {error}") from error
        for target in made.keys() & layout.state.keys():
            if made[target].shape != (needed := layout.state[target].shape):
                raise ValueError(
                    f"{described} would give {target} the shape {list(made[target].shape)}, but "
                    f"the config calls for {list(needed)}"
                )
            self._have.add(target)

    def _check_complete(self) -> None:
        layout = self.layout
        filled = {module for module, _ in self.stacks}
        tied = {
            a for pair in layout.tied_experts.items() for a, b in (pair, pair[::-1]) if b in filled
        }
        for module, form in layout.forms.items():
            if module in filled or module not in tied:
                for leaf in WEIGHTS:
                    self._check_slots(module, leaf)
                for leaf in form.biases:
                    if (module, leaf) not in self.small:
                        raise Incomplete(f"the checkpoint lacks {module}.{form.names(leaf)[0]}")
        self.stacks = dict(self.stacks)

        have, ties = self._have, compat.ties(layout.skeleton)
        have |= {source for target, source in ties.items() if target in have}
        have |= {target for target, source in ties.items() if source in have}
        optional = compat.optional_keys(layout.skeleton)
        for key in sorted(layout.state.keys() - have, key=compat.natural_order):
            if not layout.owner(key) and not any(re.search(pattern, key) for pattern in optional):
                raise Incomplete(f"the checkpoint lacks {key}")

    def _check_slots(self, module: str, leaf: str) -> None:
        form = self.layout.forms[module]
        parts = form.parts(leaf)
        taken: dict[int, str] = {}
        for stack in self.stacks[module, leaf]:
            for slot in stack.slots.values():
                if slot >= form.experts * parts:
                    raise ValueError(f"{stack.name} is beyond the config's {form.experts} experts")
                if taken.setdefault(slot, stack.name) != stack.name:
                    raise ValueError(
                        f"the checkpoint is ambiguous: both {taken[slot]} and {stack.name} hold "
                        f"expert {slot // parts} of {module}.{leaf}"
                    )
        for slot in range(form.experts * parts):
            if slot not in taken:
                raise Incomplete(f"the checkpoint lacks expert {slot // parts} of {module}.{leaf}")


def check_kinds(layout: ModelLayout, kinds: Mapping[str, str]) -> None:
    """Raise if two of one layer's experts differ. `kinds` is by the stored names of modules."""
    layers: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for module, kind in kinds.items():
        place = layout.locate(name := f"{module}.weight")
        if place.known and place.module in layout.forms:
            layers[place.module].setdefault(kind, name)
    for found in layers.values():
        if len(found) > 1:
            _refuse_mixture(found.items())


def _refuse_mixture(kinds: Iterable[tuple[str, str]]) -> NoReturn:
    each = (f"{kind} ({name})" for kind, name in kinds)
    refuse(f"{' and '.join(each)} within one layer's experts")


def _slots(
    experts: int, held: int, parts: int, first: int = 0
) -> Iterator[tuple[tuple[int, int], int]]:
    """Of a tensor that holds `held` of each expert's `parts` matrices, from the `first` on."""
    return (((e, p), e * parts + first + p) for e in range(experts) for p in range(held))


def _in_own_layout(layout: ModelLayout, weights: Weights) -> bool:
    """Whether fused experts lie as moefp8 writes them. Its files say so, until they are resaved."""
    named = {
        name: layout.own_names[name]
        for name in layout.own_names.keys() & weights.tensors.keys()
        if layout.own_names[name][1] in WEIGHTS and name in weights.quantized
    }
    if not named or any(weights.tensors[name].ours for name in named):
        return bool(named)
    ours = theirs = alike = True
    for name, (module, leaf) in named.items():
        form, shape = layout.forms[module], weights.tensors[name].shape
        (n, k), parts = form.matrix_shape(leaf), form.parts(leaf)
        grid = weights.quantized[name].parts["scale"].shape
        ours &= (shape, grid) == (
            (form.experts, parts * n, k),
            (form.experts, parts * blocks(n), blocks(k)),
        )
        original = layout.state.get(layout.locate(name).key)
        theirs &= original is not None and original.shape == shape
        theirs &= grid == (*shape[:1], *map(blocks, shape[1:]))
        alike &= form.packing(leaf) == Packing(parts) and (parts == 1 or n % SCALE_BLOCK == 0)
    if ours and theirs and not alike and not weights.declared.foreign:
        name = min(named)
        raise ValueError(
            f"{name} in {weights.tensors[name].file} is ambiguous: its shape and its scales fit "
            "both moefp8's layout and the model's own, and the file has lost the name and the "
            "metadata that would tell. Use the files as moefp8 wrote them"
        )
    return ours and not theirs
