"""A trainer's float tensors, written into a quantised model at the addresses that it has."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moefp8.checkpoint.weights import check_scaled, quantize_matrix
from moefp8.core import checks
from moefp8.core.formats import BLOCK_FP8, Weight
from moefp8.hf.experts import WEIGHTS, ExpertsForm, order
from moefp8.layers import ExpertParallel, FP8Linear, QuantizedExperts

# Weights quantised at once. A GPU wants few launches, and a CPU wants to stay in its cache.
GPU_SLAB, CPU_SLAB = 1 << 26, 1 << 20

Named = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def update_weights(model: nn.Module, named_tensors: Named) -> None:
    """Give `model` new weights: any of the plain model's float tensors, under their names there.

    They are quantised as `replace_experts` would, into the memory of the old ones, so graphs keep
    working. A mapping or a list is checked whole before the first write. Any other iterable of
    (name, tensor) is a stream: each is checked and written before the next is asked for.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a loaded transformers model, got {type(model).__name__}")
    if isinstance(named_tensors, str | Tensor) or not isinstance(named_tensors, Iterable):
        raise TypeError(
            "named_tensors must be a mapping or (name, tensor) pairs, such as a model's "
            f"state_dict() or named_parameters(), got {type(named_tensors).__name__}"
        )
    pairs: Any = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    targets, written = _targets(model), 0
    try:
        is_stream = not isinstance(named_tensors, Mapping | Sequence)
        checked = _checked(pairs, targets, is_stream)
        for target, tensors in checked if is_stream else list(checked):
            with torch.inference_mode():  # in which a model may have been loaded
                target.write(*tensors)
            written += len(tensors)
            del tensors
    except BaseException as error:
        mixed = f"{written} tensors were written, so the model has old and new weights"
        error.add_note(f"update_weights: {mixed if written else 'no tensor was written'}")
        raise
    if not written:
        raise ValueError("named_tensors is empty. A generator can be read only once")


@dataclasses.dataclass
class _Plain:
    """A tensor that the model holds as the plain one does."""

    names: list[str]
    own: Tensor

    def check(self, name: str, given: Tensor) -> None:
        own = self.own
        if own.element_size() == 1 and own.dtype != torch.bool:
            raise ValueError(
                f"{name} is {own.dtype} in this model, and moefp8 did not quantise it. Load the "
                "model with moefp8.from_pretrained"
            )
        is_float = own.is_floating_point()
        _check(name, given, own, own.shape, checks.FLOATS if is_float else (own.dtype,))
        if is_float and isinstance(own, nn.Parameter) and own.numel():  # a buffer may be a limit
            _finite_ends(name, given, own.dtype)

    def write(self, given: Tensor) -> None:
        self.own.copy_(given)


@dataclasses.dataclass
class _Linear:
    names: list[str]
    layer: FP8Linear

    def check(self, name: str, given: Tensor) -> None:
        _check(name, given, self.layer.weight, self.layer.weight.shape)
        _finite_ends(name, given)
        check_scaled(name, given)

    def write(self, given: Tensor) -> None:
        weight = quantize_matrix(given.to(self.layer.weight.device))
        for name, tensor in zip(BLOCK_FP8.names("weight"), weight, strict=True):
            self.layer.get_parameter(name).copy_(tensor)


@dataclasses.dataclass
class _Leaf:
    """One weight or bias of an experts layer, which holds the experts `share`."""

    names: list[str]
    layer: QuantizedExperts
    form: ExpertsForm
    leaf: str
    share: slice

    def check(self, name: str, given: Tensor) -> None:
        own = self.layer.get_parameter(self.leaf)
        if self.leaf not in WEIGHTS:
            shape = (self.form.experts, own.shape[1]) if own.dim() > 1 else own.shape
            _check(name, given, own, shape)
            _finite_ends(name, given, own.dtype)
            return
        _check(name, given, own, self.form.stored_shape(self.leaf))
        ends, target = _finite_ends(name, given), self.layer.format
        check_scaled(name, given)
        try:
            target.round(ends.repeat(1, target.multiple))
        except ValueError as error:
            raise ValueError(f"{name} cannot be held in {target.title}: {error}") from None

    def write(self, *given: Tensor) -> None:
        own, form, leaf = self.layer.get_parameter(self.leaf), self.form, self.leaf
        if leaf not in WEIGHTS:
            bias: Any = given[0][self.share] if given[0].dim() > 1 else given[0]
            if leaf == form.rearranged.bias and not order.is_marked(given[0]):
                bias = order.ordered_bias(bias, own, form.bias(leaf, bias))
            own.copy_(bias)
            return
        stacks, (_, n, k) = [form.stacked(t)[self.share] for t in given], form.leaf_shape(leaf)
        step = max(1, (CPU_SLAB if own.is_cpu else GPU_SLAB) // (n * k))
        for first in range(0, len(stacks[0]), step):
            slabs = [stack[first : first + step].to(own.device) for stack in stacks]
            self.layer.overwrite(leaf, first, self._rounded(slabs))

    def _rounded(self, slabs: list[Tensor]) -> Weight:
        packing, parts = self.form.packing(self.leaf), self.form.parts(self.leaf)
        if len(slabs) == 1 and not packing.interleaved:
            rows = slabs[0].mT if packing.transposed else slabs[0]
        else:
            rows = torch.cat([part for slab in slabs for part in packing.split(slab)], 1)
        return self.layer.format.round_parts(rows, parts)


_Target = _Plain | _Linear | _Leaf


def _targets(model: nn.Module) -> dict[str, _Target]:
    """By the plain model's names."""
    targets: list[_Target] = []
    todo: list[tuple[str, Any]] = [("", model)]
    while todo:
        prefix, module = todo.pop()
        if isinstance(module, QuantizedExperts | ExpertParallel):
            targets += _leaves(prefix, module)
            continue
        own = module._parameters | module._buffers
        if isinstance(module, FP8Linear):
            targets.append(_Linear([prefix + "weight"], module))
            own = {"bias": module.bias}
        targets += [_Plain([prefix + name], t) for name, t in own.items() if t is not None]
        todo += [(f"{prefix}{n}.", m) for n, m in module._modules.items() if m is not None]
        if "base_layer" in module._modules:  # an adapter of PEFT's has taken its place
            todo.append((prefix, module.base_layer))
    return {name: target for target in targets for name in target.names}


def _leaves(prefix: str, module: Any) -> Iterator[_Leaf]:
    if (form := ExpertsForm.of(module)) is None:
        raise ValueError(
            f"{prefix[:-1] or 'model'} was built by hand or pickled by an earlier moefp8, so the "
            "layout of its float weights is unknown. Call replace_experts on the whole model"
        )
    layer, share = module, slice(None)
    if isinstance(module, ExpertParallel):
        layer, share = module.local, slice(module.share.start, module.share.stop)
    for leaf in (*WEIGHTS, *form.biases):
        yield _Leaf([prefix + name for name in form.names(leaf)], layer, form, leaf, share)


def _checked(
    pairs: Iterable[Any], targets: Mapping[str, _Target], is_stream: bool
) -> Iterator[tuple[_Target, list[Tensor]]]:
    """Each target with all of its tensors. Only DBRX has two for one."""
    waiting: dict[str, Tensor] = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(
                f"named_tensors must hold (name, tensor) pairs, got a {type(pair).__name__}"
            )
        name, given = pair
        if name not in targets:
            nearest = difflib.get_close_matches(name, targets, 1)
            raise ValueError(
                f"{name} is no tensor of the plain model. update_weights takes the names of "
                "transformers' own state_dict()" + "".join(f", such as {n}" for n in nearest)
            )
        target = targets[name]
        with torch.no_grad():
            target.check(name, given)
            waiting[name] = given
            if (missing := set(target.names) - waiting.keys()) and is_stream:
                waiting[name] = given.clone()  # its buffer may be used again
        del pair, given  # so that a stream need not hold two tensors at once
        if not missing:
            yield target, [waiting.pop(each) for each in target.names]
    for name in waiting:
        others = " and ".join(other for other in targets[name].names if other != name)
        raise ValueError(f"{name} is quantised together with {others}, which did not come")


def _check(
    name: str, given: Any, own: Tensor, shape: Sequence[int], dtypes: Any = checks.FLOATS
) -> None:
    if own.is_meta or isinstance(own, DTensor):
        raise ValueError(f"{name} is sharded, or offloaded by device_map, and cannot be updated")
    if isinstance(given, DTensor):
        raise TypeError(f"{name} is a shard: pass its full_tensor()")
    if checks.tensor(name, given, dtypes, shape).is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values")


def _finite_ends(name: str, given: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    ends = torch.stack((given.amin(), given.amax())).cpu()  # `aminmax` would copy a view
    if not ends.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    if not ends.to(dtype).isfinite().all():
        raise ValueError(f"{name} holds {float(ends.abs().max()):g}, which overflows {dtype}")
    return ends
