"""Which stored matrix each expert's gate, up and down is, for any of transformers' conversions.

The conversion is run on a miniature of the stored tensors in which every element is its own
address. Reading the addresses off the result tells where each matrix came from, and how it lay.
So the real weights never pass through the conversion: they are read one at a time, and FP8 ones
keep their bytes and scales.
"""

import bisect
import itertools
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from moefp8.checkpoint.reader import Stored
from moefp8.checkpoint.weights import Packing, Stack
from moefp8.hf.layout.model import ModelLayout
from moefp8.hf.layout.numbering import check_numbering

_PACKINGS = [
    Packing(parts, transposed, interleaved)
    for parts, interleaved in ((1, False), (2, False), (2, True))
    for transposed in (False, True)
]
_SMALL = (3, 5, 7, 11, 13)  # none is twice another

Traced = dict[int, tuple[Packing, dict[tuple[int, int], int]]]  # by position among the sources


def refuse_shape(name: str, stored: Stored, needed: Sequence[int]) -> NoReturn:
    raise ValueError(
        f"{name} in {stored.file} has shape {list(stored.shape)}, but the config calls for "
        f"{list(needed)}"
    )


class Tracer:
    """Layers are mostly alike, so it keeps what it has found."""

    def __init__(self, layout: ModelLayout) -> None:
        self.layout = layout
        self._found: dict[Any, list[Traced]] = {}

    def stacks(self, key: str, sources: Mapping[str, Stored]) -> dict[str, list[Stack]]:
        """For each expert weight that the converter for `key` makes, the tensors that hold it."""
        layout, names = self.layout, list(sources)
        patterns = [layout.locate(name).pattern or "" for name in names]
        targets = layout.conversions.targets(key, patterns[0])
        self._check(targets, sources)
        shapes = [stored.shape for stored in sources.values()]
        likeness = (*patterns, *shapes, *(self._likeness(target) for target in targets))
        if likeness not in self._found:
            self._found[likeness] = self._trace(targets, sources, patterns)
        return {
            target: [
                Stack(names[i], packing, math.prod(shapes[i][:-2]), slots=slots)
                for i, (packing, slots) in traced.items()
            ]
            for target, traced in zip(targets, self._found[likeness], strict=True)
        }

    def _held(self, target: str) -> tuple[Any, Any]:
        found = self.layout.owner(target)
        if found is None or found[1].packing is None:
            raise ValueError(f"transformers makes {target} together with experts' weights")
        return self.layout.forms[found[0]], found[1]

    def _likeness(self, target: str) -> tuple[Any, ...]:
        held = self._held(target)[1]
        return self.layout.state[target].shape, held.leaf, held.packing, held.part

    def _check(self, targets: list[str], sources: Mapping[str, Stored]) -> None:
        """Name a tensor that is missing, or of a size that no conversion could put right."""
        forms = [self._held(target) for target in targets]
        sizes = [
            sorted((parts * n, k))
            for form, held in forms
            for n, k in [form.matrix_shape(held.leaf)]
            for parts in (1, form.parts(held.leaf))
        ]
        form, held = forms[0]
        for name, stored in sources.items():
            if sorted(stored.shape[-2:]) not in sizes or stored.shape[:-2] not in (
                (),
                (form.experts,),
            ):
                whole = self.layout.state[targets[0]].shape
                refuse_shape(
                    name, stored, form.matrix_shape(held.leaf) if len(stored.shape) < 3 else whole
                )
        if all(len(stored.shape) == 2 for stored in sources.values()):
            check_numbering(sources, targets[0], sum(form.experts for form, _ in forms))

    def _trace(
        self, targets: list[str], sources: Mapping[str, Stored], patterns: list[str]
    ) -> list[Traced]:
        # Sizes that are equal, or one twice the other, stay so: conversions depend on that.
        small: dict[int, int] = {}
        sizes = {
            size for t in targets for size in (self._held(t)[0].hidden, self._held(t)[0].inter)
        }
        for size, stand_in in zip(sorted(sizes), _SMALL, strict=False):
            small.setdefault(2 * size, 2 * small.setdefault(size, stand_in))

        def shrunk(shape: Sequence[int]) -> tuple[int, ...]:
            return (*shape[:-2], small[shape[-2]], small[shape[-1]])

        shapes = [shrunk(stored.shape) for stored in sources.values()]
        starts = [0, *itertools.accumulate(map(math.prod, shapes))]
        addresses = torch.arange(starts[-1], dtype=torch.float64, device="cpu")
        labels = [
            addresses[a:b].view(s) for a, b, s in zip(starts, starts[1:], shapes, strict=False)
        ]
        wanted = {
            t: torch.empty(shrunk(self.layout.state[t].shape), device="meta") for t in targets
        }
        model = types.SimpleNamespace(get_parameter=wanted.__getitem__)
        given = zip(sources, patterns, labels, strict=True)
        try:
            made = self.layout.conversions.run(targets[0], given, model)
            fits = all(made[target].shape == wanted[target].shape for target in targets)
        except Exception:  # transformers' code, which may raise anything
            fits = False
        if not fits:
            odd = min(
                sources, key=lambda n: [s.shape for s in sources.values()].count(sources[n].shape)
            )
            raise ValueError(
                f"{odd} in {sources[odd].file} has shape {list(sources[odd].shape)}: it and the "
                f"{len(sources) - 1} tensors that go with it do not make {targets[0]}, of shape "
                f"{list(self.layout.state[targets[0]].shape)}"
            )
        return [self._read_off(target, made[target], labels, starts) for target in targets]

    def _read_off(
        self, target: str, made: Tensor, labels: list[Tensor], starts: list[int]
    ) -> Traced:
        form, held = self._held(target)
        traced: Traced = {}
        for expert, matrices in enumerate(made):
            for number, matrix in enumerate(held.packing.split(matrices), held.part):
                first = int(matrix[0, 0])
                source = bisect.bisect_right(starts, first) - 1
                stack = labels[source].view(-1, *labels[source].shape[-2:])
                index = (first - starts[source]) // stack[0].numel()
                for packing in (traced[source][0],) if source in traced else _PACKINGS:
                    same = [matrix.equal(piece) for piece in packing.split(stack[index])]
                    if any(same):
                        slots = traced.setdefault(source, (packing, {}))[1]
                        slots[index, same.index(True)] = expert * form.parts(held.leaf) + number
                        break
                else:
                    raise ValueError(
                        f"moefp8 cannot read {target}, whose matrices transformers rearranges. "
                        "Load the model with transformers and call moefp8.replace_experts"
                    )
        return traced
