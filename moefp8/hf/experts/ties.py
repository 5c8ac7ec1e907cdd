"""Experts that two modules share, as an encoder and a decoder may, stay shared in FP8."""

from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel

from moefp8.hf import compat


def shared_experts(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Modules that hold the very weights of an earlier one, each with that one."""
    first: dict[tuple[int, ...], str] = {}
    owners = {
        name: first.setdefault(tuple(map(id, model.get_submodule(name).parameters())), name)
        for name in names
    }
    return {name: other for name, other in owners.items() if name != other}


def share(layer: nn.Module, other: nn.Module) -> None:
    for leaf, parameter in other.named_parameters(recurse=False):
        setattr(layer, leaf, parameter)


def declare(model: PreTrainedModel, follower: str, source: str) -> None:
    """Have transformers tie all that the FP8 layers hold, where it tied the float weights."""
    ties = compat.ties(model)
    for key in [key for key in ties if key.startswith(f"{follower}.")]:
        del ties[key]
    for leaf, _ in model.get_submodule(follower).named_parameters(recurse=False):
        ties[f"{follower}.{leaf}"] = f"{source}.{leaf}"
