"""How the tensors of one transformers module become those of an FP8 layer, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from moefp8.checkpoint.weights import Packing, quantize_matrix, stack_experts
from moefp8.core.activation import Activation
from moefp8.core.checks import FP8
from moefp8.core.constants import MX_GROUP, blocks
from moefp8.core.formats import FP8Tensor
from moefp8.hf.experts.activations import Gate
from moefp8.hf.experts.callers import Call, adapt
from moefp8.hf.experts.order import Rearranged, gate_first
from moefp8.layers import FP4Experts, FP8Experts

# The parameters of FP8Experts, which are called leaves here.
GATE_UP, DOWN = WEIGHTS = "gate_up_proj", "down_proj"
GATE_UP_BIAS, DOWN_BIAS = BIASES = "gate_up_proj_bias", "down_proj_bias"
NORM = "norm_weight"

Layer = TypeVar("Layer", bound=FP8Experts)


class Held(NamedTuple):
    """What one of a module's own tensors holds."""

    leaf: str
    packing: Packing | None = None  # of one expert's slice; None if it stays a float tensor
    part: int = 0  # the first of the leaf's matrices in it: 1 if it holds up without gate


class Norm(NamedTuple):
    """FP8Experts' options for an RMS norm of each expert's result."""

    norm_eps: float
    norm_first: bool


@dataclasses.dataclass(frozen=True)
class ExpertsForm:
    """What it takes to build the FP8Experts that stands for one transformers module."""

    experts: int
    hidden: int
    inter: int
    tensors: Mapping[str, Held]  # by their names in the module
    activation: Activation | Gate | None  # None is plain SwiGLU
    flat: bool = False  # whether a weight is [E * rows, columns]
    norm: Norm | None = None
    call: Call = Call.ROUTED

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

    def quantize(self, leaf: str, *weights: Tensor) -> FP8Tensor:
        """A weight of the layer, from the module's tensors `names(leaf)`."""
        packing = self.packing(leaf)
        experts = zip(*(self.stacked(weight.detach()) for weight in weights), strict=True)
        matrices = (w for expert in experts for held in expert for w in packing.split(held))
        pieces = map(quantize_matrix, matrices)
        data, scale = stack_experts(pieces, self.experts, self.parts(leaf), weights[0].device)
        if not scale.isfinite().all():
            raise ValueError(f"{' or '.join(self.names(leaf))} holds NaN or infinity")
        return FP8Tensor(data, scale)

    def bias(self, leaf: str, bias: Tensor) -> Tensor:
        """One of `biases`, in FP8Experts' order."""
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

    def build(self, module: nn.Module, **options: Any) -> FP8Experts:
        """Quantise `module`. One on the meta device gives a placeholder to load into."""
        tensors: list[Tensor] = []
        for leaf in WEIGHTS:
            own = [module.get_parameter(name) for name in self.names(leaf)]
            tensors += self._placeholder(leaf) if own[0].is_meta else self.quantize(leaf, *own)
        options |= self._options(module)
        return self._standing_for(module, FP8Experts(*tensors, **options))

    def _standing_for(self, module: nn.Module, layer: Layer) -> Layer:
        weights = {
            leaf: packing
            for leaf in WEIGHTS
            if leaf in self.tensors and (packing := self.packing(leaf)) != Packing(packing.parts)
        }
        alternates = self.interleaved and GATE_UP_BIAS in self.tensors
        Rearranged(weights, GATE_UP_BIAS if alternates else None).guard(layer)
        return layer.train(module.training)

    def _options(self, module: nn.Module) -> dict[str, Any]:
        options: dict[str, Any] = {"activation": self.activation}
        for leaf in self.biases:
            bias = self.bias(leaf, module.get_parameter(*self.names(leaf)))
            # A placeholder may be for one rank's share of the experts.
            options[leaf.replace("_proj", "")] = bias[: self.experts] if bias.dim() > 1 else bias
        return options | (self.norm._asdict() if self.norm else {})

    def build_mxfp4(self, module: nn.Module, *weights: Tensor, **options: Any) -> FP4Experts:
        """The layer with these codes and scales for weights. Without them, a placeholder."""
        shapes = [
            (self.experts, self.parts(leaf) * n, k // per_byte)
            for leaf in WEIGHTS
            for n, k in [self.matrix_shape(leaf)]
            for per_byte in (2, MX_GROUP)
        ]
        tensors = weights or [torch.empty(s, dtype=torch.uint8, device="meta") for s in shapes]
        return self._standing_for(module, FP4Experts(*tensors, **self._options(module) | options))

    def install(self, model: nn.Module, name: str, layer: nn.Module) -> None:
        """Put `layer` in the module's place, and make the module's block fit it."""
        model.set_submodule(name, layer)
        adapt(self.call, model.get_submodule(name.rpartition(".")[0]), layer)

    def _placeholder(self, leaf: str) -> FP8Tensor:
        (n, k), parts = self.matrix_shape(leaf), self.parts(leaf)
        scales = (self.experts, parts * blocks(n), blocks(k))
        return FP8Tensor(
            torch.empty((self.experts, parts * n, k), dtype=FP8, device="meta"),
            torch.empty(scales, dtype=torch.float32, device="meta"),
        )


def owner(forms: Mapping[str, ExpertsForm], key: str) -> tuple[str, str] | None:
    """The experts module that holds this key of a float model, and the key's name in it."""
    module = key
    while module := module.rpartition(".")[0]:
        if module in forms:
            name = key.removeprefix(f"{module}.")
            return (module, name) if name in forms[module].tensors else None
    return None
