"""How the tensors of one transformers module become those of a quantised layer, and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from moefp8.checkpoint.weights import Matrix, Packing, quantized, stack_experts
from moefp8.core.activation import Activation
from moefp8.core.formats import BLOCK_FP8, Format, Weight
from moefp8.hf.experts.activations import Gate
from moefp8.hf.experts.callers import Call, adapt
from moefp8.hf.experts.order import Rearranged, gate_first
from moefp8.layers import QuantizedExperts

# The parameters of QuantizedExperts, which are called leaves here.
GATE_UP, DOWN = WEIGHTS = "gate_up_proj", "down_proj"
GATE_UP_BIAS, DOWN_BIAS = BIASES = "gate_up_proj_bias", "down_proj_bias"
NORM = "norm_weight"
_KEPT = "_moefp8_form"


class Held(NamedTuple):
    """What one of a module's own tensors holds."""

    leaf: str
    packing: Packing | None = None  # of one expert's slice; None if it stays a float tensor
    part: int = 0  # the first of the leaf's matrices in it: 1 if it holds up without gate


class Norm(NamedTuple):
    """The layer's options for an RMS norm of each expert's result."""

    norm_eps: float
    norm_first: bool


@dataclasses.dataclass(frozen=True)
class ExpertsForm:
    """What it takes to build the QuantizedExperts that stands for one transformers module."""

    experts: int
    hidden: int
    inter: int
    tensors: Mapping[str, Held]  # by their names in the module
    activation: Activation | Gate | None  # None is plain SwiGLU
    flat: bool = False  # whether a weight is [E * rows, columns]
    norm: Norm | None = None
    call: Call = Call.ROUTED

    @staticmethod
    def of(layer: nn.Module) -> "ExpertsForm | None":
        """The one that installed this layer."""
        return vars(layer).get(_KEPT)

    @property
    def fused(self) -> bool:
        return not isinstance(self.activation, Gate)

    @property
    def transposed(self) -> bool:
        return self.packing(GATE_UP).transposed

    @property
    def interleaved(self) -> bool:
        return self.packing(GATE_UP).interleaved

    @property
    def biases(self) -> tuple[str, ...]:
        """The leaves that stay float tensors: biases, and a norm's weight."""
        return tuple(held.leaf for held in self.tensors.values() if held.packing is None)

    @property
    def rearranged(self) -> Rearranged:
        moved = {
            leaf: packing
            for leaf in WEIGHTS
            if leaf in self.tensors and (packing := self.packing(leaf)) != Packing(packing.parts)
        }
        alternates = self.interleaved and GATE_UP_BIAS in self.tensors
        return Rearranged(moved, GATE_UP_BIAS if alternates else None)

    def names(self, leaf: str) -> list[str]:
        """The module's tensors that fill a leaf, in order."""
        return [name for name, held in self.tensors.items() if held.leaf == leaf]

    def packing(self, leaf: str) -> Packing:
        """Of the tensor that fills a weight, or of each of them."""
        return next(h.packing for h in self.tensors.values() if h.leaf == leaf and h.packing)

    def parts(self, leaf: str) -> int:
        """How many matrices each expert has in a weight."""
        return len(self.names(leaf)) * self.packing(leaf).parts

    def matrix_shape(self, leaf: str) -> tuple[int, int]:
        """[N, K] of one expert's gate, up or down."""
        return (self.inter, self.hidden) if leaf == GATE_UP else (self.hidden, self.inter)

    def stored_shape(self, leaf: str) -> tuple[int, ...]:
        """Of the tensor that fills a weight, or of each of them."""
        (n, k), packing = self.matrix_shape(leaf), self.packing(leaf)
        rows, columns = (k, packing.parts * n) if packing.transposed else (packing.parts * n, k)
        return (self.experts * rows, columns) if self.flat else (self.experts, rows, columns)

    def stacked(self, weight: Tensor) -> Tensor:
        """One of the module's weights as [E, rows, columns]."""
        return weight.unflatten(0, (self.experts, -1)) if self.flat else weight

    def leaf_shape(self, leaf: str) -> tuple[int, int, int]:
        """Of the floats that a weight of the layer stands for."""
        n, k = self.matrix_shape(leaf)
        return self.experts, self.parts(leaf) * n, k

    def matrices(self, leaf: str, *weights: Tensor) -> list[Tensor]:
        """Views [N, K] of the module's tensors `names(leaf)`, in the layer's order."""
        experts = zip(*(self.stacked(weight.detach()) for weight in weights), strict=True)
        return [w for expert in experts for held in expert for w in self.packing(leaf).split(held)]

    def quantize(self, leaf: str, target: Format, *weights: Tensor) -> Weight:
        """A weight of the layer, from the module's tensors `names(leaf)`."""
        parts, name = self.parts(leaf), " or ".join(self.names(leaf))
        if weights[0].is_meta:
            return target.empty(self.leaf_shape(leaf), "meta", parts)
        matrices = (Matrix(name, *each) for each in enumerate(self.matrices(leaf, *weights)))
        rounded = quantized(matrices, parts, target)
        return stack_experts(rounded, self.experts, parts, weights[0].device)

    def bias(self, leaf: str, bias: Tensor) -> Tensor:
        """One of `biases`, in the layer's order."""
        return gate_first(bias) if leaf == GATE_UP_BIAS and self.interleaved else bias

    def restore(self, name: str, tensor: Tensor) -> Tensor:
        """The module's tensor `name`, from the values of the leaf that it fills."""
        leaf, packing, part = self.tensors[name]
        if leaf in (GATE_UP, GATE_UP_BIAS) and self.interleaved:
            tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        if packing is None:
            return tensor
        tensor = tensor.chunk(len(self.names(leaf)), 1)[part]
        tensor = tensor.mT if packing.transposed else tensor
        return tensor.flatten(0, 1) if self.flat else tensor

    def check(self, name: str, target: Format) -> None:
        """Raise unless the module of this name could be quantised to `target`."""
        if self.hidden % target.multiple or self.inter % target.multiple:
            raise ValueError(
                f"{target.title} needs widths that are multiples of {target.multiple}, and {name} "
                f"has {self.hidden} and {self.inter}"
            )

    def weights_of(self, module: nn.Module, leaf: str) -> list[Tensor]:
        return [module.get_parameter(name) for name in self.names(leaf)]

    def build(
        self, module: nn.Module, target: Format = BLOCK_FP8, **options: Any
    ) -> QuantizedExperts:
        """Quantise `module`. One on the meta device gives a placeholder to load into."""
        weights = [self.quantize(leaf, target, *self.weights_of(module, leaf)) for leaf in WEIGHTS]
        return self.holding(module, weights, **options)

    def holding(
        self, module: nn.Module, weights: Sequence[Weight], **options: Any
    ) -> QuantizedExperts:
        """The layer that stands for `module`, with these for its weights."""
        layer = QuantizedExperts.of(*weights, **self._options(module) | options)
        self.rearranged.guard(layer)
        return layer.train(module.training)

    def _options(self, module: nn.Module) -> dict[str, Any]:
        options: dict[str, Any] = {"activation": self.activation}
        for leaf in self.biases:
            bias = self.bias(leaf, module.get_parameter(*self.names(leaf)))
            # A placeholder may be for one rank's share of the experts.
            options[leaf.replace("_proj", "")] = bias[: self.experts] if bias.dim() > 1 else bias
        return options | (self.norm._asdict() if self.norm else {})

    def adopt(self, layer: QuantizedExperts) -> None:
        """Take a layer that was put in the module's place by hand, if it has the same tensors."""
        sizes = layer.num_experts, layer.hidden_size, layer.intermediate_size
        biases = {leaf for leaf in (*BIASES, NORM) if getattr(layer, leaf) is not None}
        if sizes == (self.experts, self.hidden, self.inter) and biases == set(self.biases):
            vars(layer)[_KEPT] = self
            self.rearranged.guard(layer)

    def install(self, model: nn.Module, name: str, layer: nn.Module) -> None:
        """Put `layer` in the module's place, and make the module's block fit it."""
        vars(layer)[_KEPT] = self
        model.set_submodule(name, layer)
        adapt(self.call, model.get_submodule(name.rpartition(".")[0]), layer)


def owner(forms: Mapping[str, ExpertsForm], key: str) -> tuple[str, str] | None:
    """The experts module that holds this key of a float model, and the key's name in it."""
    module = key
    while module := module.rpartition(".")[0]:
        if module in forms:
            name = key.removeprefix(f"{module}.")
            return (module, name) if name in forms[module].tensors else None
    return None
