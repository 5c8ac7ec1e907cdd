"""`expert_memory`: transformers loads all else, and then each layer's experts are placed."""

from typing import Any

import torch
from torch import nn

from moefp8.hf.experts import ties
from moefp8.hf.loading.supplier import Supplier
from moefp8.layers.offloading import Offloader, layers_of
from moefp8.offload.budget import size_of


class Offloading:
    def __init__(self, gpu: int | str, host: int | str | None, device_map: Any) -> None:
        self.gpu = size_of("expert_memory", gpu)
        self.host = None if host is None else size_of("host_memory", host)
        self.device = _one_device(device_map)

    def before_loading(self, model: nn.Module, supplier: Supplier) -> None:
        """Plan, or refuse. The placeholders lose their weights, so transformers looks for none."""
        stored = {module for module, _ in supplier.reading.stacks}
        self.stored_as = {module: module for module in stored}
        for pair in supplier.reading.layout.tied_experts.items():
            if len(stored.intersection(pair)) == 1:  # if both are stored, they may differ
                absent, present = sorted(pair, key=stored.__contains__)
                ties.share(model.get_submodule(absent), model.get_submodule(present))
                self.stored_as[absent] = present
        self.offloader = Offloader(model, self.device, self.gpu, self.host, "expert_memory")
        self.layers = layers_of(model)
        for layer in (layer for layers in self.layers.values() for layer in layers):
            layer._parameters.update(dict.fromkeys(layer.exact))

    def after_loading(self, supplier: Supplier) -> None:
        for name, layers in self.layers.items():
            self.offloader.load(name, supplier.on_host(self.stored_as[name]), *layers)


def _one_device(device_map: Any) -> torch.device:
    if device_map in (None, "auto"):
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    named = device_map.values() if isinstance(device_map, dict) else [device_map]
    try:
        (device,) = {torch.empty(0, device=each).device for each in named}
        if device.type in ("cuda", "cpu"):
            return device
    except (RuntimeError, AssertionError, ValueError):
        pass
    raise ValueError(
        f"with expert_memory, device_map must name one device of this machine, got {device_map!r}"
    )
