"""Trying a model's own code on copies of its modules, so that the model is never touched."""

import contextlib
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

PLAIN = (bool, int, float, str, type(None))
_MACHINERY = {*vars(nn.Module()), "forward", "_old_forward", "_hf_hook"}  # accelerate adds three


class Unsupported(Exception):
    """Why a module cannot be reproduced. Whoever catches it adds the module's name."""

    def at(self, name: str, module: nn.Module) -> ValueError:
        return ValueError(f"moefp8 cannot reproduce {name} ({type(module).__name__}): {self}")


@contextlib.contextmanager
def trial_run() -> Iterator[None]:
    """On the CPU, apart from the caller's modes and random numbers."""
    try:
        with (
            torch.device("cpu"),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=[]),
        ):
            torch.default_generator.manual_seed(0)
            yield
    except Unsupported:
        raise
    except Exception as error:  # the model's code, which may raise anything
        raise Unsupported(f"a trial run of it failed with {error!r}") from error


def draw(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    if any(isinstance(t, DTensor) for t in tensors.values()):
        raise Unsupported("it is sharded by a tp_plan or by FSDP")
    return tensors


def forward_slot(module: nn.Module) -> str:
    """The name of the module's forward, beneath accelerate's wrapper if it has one."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def restore_forward(module: nn.Module) -> None:
    """Give the module its class's forward again."""
    if (slot := forward_slot(module)) == "forward":
        vars(module).pop(slot, None)
    else:
        vars(module)[slot] = types.MethodType(type(module).forward, module)


def runs_its_class(module: nn.Module, *ours: Any) -> bool:
    """Whether its forward is its class's, or one of the methods `ours`."""
    own = getattr(module, forward_slot(module))
    return getattr(own, "__func__", None) in (type(module).forward, *ours)


def arguments_of(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def shell_of(module: nn.Module) -> Any:
    """A copy of the module with its settings, but no weights and no hooks."""
    shell = object.__new__(type(module))
    nn.Module.__init__(shell)
    vars(shell).update(settings_of(module))
    slots = {**module._parameters, **module._buffers}
    vars(shell).update({key: None for key, tensor in slots.items() if tensor is None})
    for name, child in module.named_children():
        shell.add_module(name, shell_of(child))
    return shell.eval()


def likeness(module: nn.Module) -> tuple[Any, ...]:
    """Equal for two living modules only if their shells and the shapes of their tensors are."""
    parts = tuple(
        (name, type(part), *((k, v if isinstance(v, PLAIN) else (id(v),)) for k, v in own.items()))
        for name, part in module.named_modules()
        for own in [settings_of(part)]
    )
    return parts, tuple((name, tensor.shape) for name, tensor in tensors_of(module).items())


def settings_of(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if key not in _MACHINERY}


def fill(shell: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give a shell and its children these tensors, named as in a state dict."""
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        vars(shell.get_submodule(path))[leaf] = tensor
