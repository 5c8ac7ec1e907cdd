"""`offload_experts`, which moves a model's experts into host memory."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from moefp8.core import checks
from moefp8.core.experts import parts_of
from moefp8.core.formats import BLOCK_FP8, Weight
from moefp8.layers import placing
from moefp8.layers.base import frozen
from moefp8.layers.quantized import QuantizedExperts
from moefp8.offload import Cache, budget
from moefp8.offload.budget import Need
from moefp8.offload.cache import MOST_EXPERTS
from moefp8.offload.rows import Layout
from moefp8.offload.staging import Group

Model = TypeVar("Model", bound=nn.Module)


def offload_experts(
    model: Model, gpu_memory: int | str, *, host_memory: int | str | None = None
) -> Model:
    """Keep the experts in pinned host memory, and those in use in `gpu_memory`. In place.

    Sizes are bytes, or text such as "40GB". `host_memory` is by default nine tenths of what is
    free. The experts that it has no room for stay on the GPU, within `gpu_memory`.
    A model on the CPU can be offloaded first, and moved to the GPU afterwards.
    """
    gpu = budget.size_of("gpu_memory", gpu_memory)
    host = None if host_memory is None else budget.size_of("host_memory", host_memory)
    found = layers_of(model)
    layers = [ties[0] for ties in found.values()]
    if any(layer.cache for layer in layers):
        raise ValueError("the model's experts are offloaded already")
    devices = {p.device for layer in layers for p in layer.parameters(recurse=False)}
    if len(devices) > 1 or not {device.type for device in devices} <= {"cuda", "cpu"}:
        places = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"the experts must be on one GPU or on the CPU, and are on {places}")
    (device,) = devices
    if host is None and device.type == "cpu":  # they make room as they move
        host = budget.free_host_memory(expert_bytes(model, device) - gpu)
    offloader = Offloader(model, device, gpu, host)
    for name, ties in found.items():
        offloader.take(name, *ties)
    return model


def layers_of(model: nn.Module) -> dict[str, list[QuantizedExperts]]:
    """Each with any later ones that are tied to it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    names, found = dict[int, str](), dict[str, list[QuantizedExperts]]()
    for name, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            found.setdefault(names.setdefault(id(module.down_proj), name), []).append(module)
    if not found:
        raise ValueError(
            "the model has no quantised experts: load it with moefp8.from_pretrained, or call "
            "moefp8.replace_experts first"
        )
    return found


class Offloader:
    """A plan for the experts of a model, which may still be on the meta device."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        gpu: int,
        host: int | None = None,
        argument: str = "gpu_memory",
    ) -> None:
        """Raises if they do not fit. `argument` is the user's name for `gpu`."""
        layers = {name: ties[0] for name, ties in layers_of(model).items()}
        for layer in layers.values():
            checks.integer("the number of a layer's experts", layer.num_experts, 1, MOST_EXPERTS)
        needs = [_need(layer, device) for layer in layers.values()]
        host = budget.free_host_memory() if host is None else host
        for layer in layers.values():
            if layer.down_proj.is_meta and layer.why_widened(device):  # its originals come too
                host -= sum(getattr(layer, name).nbytes for name in layer.exact)
        self.plan, self.device = budget.plan(needs, _top_k(model), gpu, host, argument), device
        moving = (name for name, layer in layers.items() if layer.num_experts > self.plan.slots)
        self.layouts = {name: _layout(layers[name], device) for name in moving}
        row = max((layout.size for layout in self.layouts.values()), default=0)
        self.group = Group(self.plan.staged, row)

    def take(self, name: str, layer: QuantizedExperts, *tied: QuantizedExperts) -> None:
        """Offload the layer of this name, if the plan says so."""
        if name in self.layouts:
            self._fill(name, layer.as_record()[:2], layer, *tied)

    def load(self, name: str, weights: Sequence[Weight], *layers: QuantizedExperts) -> None:
        """The same for a placeholder, with its weights on the CPU."""
        first, own = layers[0], layers[0].format
        tensors = dict(zip(first.exact, (t for w in weights for t in own.tensors(w)), strict=True))
        if name not in self.layouts:
            held = {key: frozen(tensor.to(self.device)) for key, tensor in tensors.items()}
            for layer in layers:
                layer._parameters.update(held)
            return
        if reason := first.why_widened(self.device):
            for label, weight in zip(first._labels(), weights, strict=True):
                own.review(weight, label)
            parts = parts_of(first.activation), 1
            weights = placing.widened(type(first).__name__, reason, weights, parts, first._labels())
            for layer in layers:
                layer._originals = tensors
        self._fill(name, weights, *layers)

    def _fill(self, name: str, weights: Sequence[Weight], *layers: QuantizedExperts) -> None:
        sizes = layers[0].num_experts, self.plan.slots, self.plan.kept
        index = list(self.layouts).index(name)
        cache = Cache(self.layouts[name], *sizes, self.group, index, self.device)
        cache.write_all(weights)
        for layer in layers:
            layer._parameters.update({key: layers[0]._parameters[key] for key in layer.exact})
            layer.use(cache)


def _layout(layer: QuantizedExperts, device: torch.device) -> Layout:
    record = layer.as_record()
    held = BLOCK_FP8 if layer.why_widened(device) else record.format
    return Layout.of(held, layer.hidden_size, layer.intermediate_size, record.parts)


def _need(layer: QuantizedExperts, device: torch.device) -> Need:
    layout = _layout(layer, device)
    own = layer.named_parameters(recurse=False)
    vectors = sum(tensor.nbytes for name, tensor in own if name not in layer.exact)
    return Need(layer.num_experts, layout.size, layer.num_experts * layout.unpadded, vectors)


def _top_k(model: Any) -> int:
    """From the routers or the config. A bare layer does not say, and then this is 1."""
    said = [getattr(module, "top_k", None) for module in model.modules()]
    said.append(getattr(getattr(model, "config", None), "num_experts_per_tok", None))
    return max([count for count in said if type(count) is int] + [1])


def expert_bytes(model: nn.Module, device: torch.device) -> int:
    """What they take there if they are not offloaded."""
    needs = (_need(ties[0], device) for ties in layers_of(model).values())
    return sum(need.whole + need.vectors for need in needs)


def hit_counts(model: nn.Module) -> tuple[int, int]:
    """The experts that calls have needed, and those of them that were on the GPU."""
    layers = (module for module in model.modules() if isinstance(module, QuantizedExperts))
    counts = [cache.counts for cache in {layer.cache for layer in layers} if cache is not None]
    needed, missed = torch.stack(counts).sum(0).tolist() if counts else (0, 0)
    return needed, needed - missed
