"""Which linear layers an FP8Linear can stand for, found by running the model without its weights.

Code that reads a layer's weight instead of calling the layer would miss the scales.
"""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

_PROMPT = 4  # tokens


def only_called(skeleton: nn.Module, experts: Iterable[str]) -> set[str]:
    """The nn.Linear modules that a prompt and a decoding step call, and never look into.

    One that the trial does not reach is left out: it stays a float layer, which is always right.
    """
    model = _hollow(skeleton, experts)
    for part in model.modules():  # the whole first, then any part that it did not reach
        takes_text = "input_ids" in inspect.signature(part.forward).parameters
        if isinstance(part, PreTrainedModel) and takes_text and not any(_spies(part, "called")):
            _try(part)

    # Layers of one class run the same code, so what one shows holds for all.
    def role(name: str) -> tuple[type, str]:
        parent, _, child = name.rpartition(".")
        return type(model.get_submodule(parent)), child

    safe = {*map(role, _spies(model, "called"))} - {*map(role, _spies(model, "read"))}
    return {name for name, m in model.named_modules() if isinstance(m, _Spy) and role(name) in safe}


class _Spy(nn.Linear):
    called = read = False

    def __getattr__(self, name: str) -> Any:
        self.read |= name == "weight"
        return super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        self.called = True
        return x.new_zeros(*x.shape[:-1], self.out_features)


class _NoProducts(TorchFunctionMode):
    """Gives the products of weights their shapes, without the work of multiplying zeros."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.linear, F.embedding, torch.bmm):
            return func(*args, **kwargs or {})
        shapes = [arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args]
        return torch.zeros_like(func(*shapes, **kwargs or {}), device="cpu")


def _spies(model: nn.Module, flag: str) -> list[str]:
    return [name for name, m in model.named_modules() if isinstance(m, _Spy) and getattr(m, flag)]


def _hollow(skeleton: nn.Module, experts: Iterable[str]) -> nn.Module:
    """A copy on the CPU that takes no memory: each tensor is one zero, repeated."""
    model = copy.deepcopy(skeleton).eval()
    for module in model.modules():
        tensors: Any
        for tensors in (module._parameters, module._buffers):
            for leaf, t in tensors.items():
                if t is not None:
                    tensors[leaf] = torch.zeros((), dtype=t.dtype, device="cpu").expand(t.shape)
        if type(module) is nn.Linear:
            module.__class__ = _Spy
    for name in experts:
        vars(model.get_submodule(name))["forward"] = lambda x, *_, **__: torch.zeros_like(x)
    return model


@torch.no_grad()
def _try(model: nn.Module) -> None:
    with (
        contextlib.suppress(Exception),  # the model's code, which may raise anything
        warnings.catch_warnings(action="ignore"),
        torch.device("cpu"),
        _NoProducts(),
        torch.random.fork_rng(devices=[]),
    ):
        ids = torch.ones(1, _PROMPT, dtype=torch.long)
        cache = model(input_ids=ids, use_cache=True).past_key_values
        model(input_ids=ids[:, :1], past_key_values=cache, use_cache=True)
