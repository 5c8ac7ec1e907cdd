"""Which experts modules stay as they are."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from moefp8.core.formats import Format

_MARK = "_moefp8_excluded"


def patterns(exclude: Any) -> tuple[str, ...]:
    """The option `exclude`: one glob pattern, or several."""
    several = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    given = tuple(exclude) if several else () if exclude is None else (exclude,)
    if not all(isinstance(pattern, str) for pattern in given):
        raise TypeError(f"exclude must be glob patterns such as '*.layers.0.*', got {exclude!r}")
    return given


def choose(
    patterns: Sequence[str], modules: Collection[str], tied: Mapping[str, str], kept: Iterable[str]
) -> list[str]:
    """The modules that match or are `kept` already, and those that share their weights."""
    chosen = set(kept)
    for pattern in patterns:
        if not (found := [name for name in modules if fnmatchcase(name, pattern)]):
            raise ValueError(
                f"exclude has {pattern!r}, which matches no experts module. They have names "
                f"such as {next(iter(modules))!r}"
            )
        chosen.update(found)
    firsts = {tied.get(name, name) for name in chosen}
    names = [name for name in modules if tied.get(name, name) in firsts]
    if names and len(names) == len(modules):
        raise ValueError(f"exclude={list(patterns)} leaves no experts to quantise")
    return names


def check_floats(module: str, held: Format | None) -> None:
    if held:
        raise ValueError(
            f"exclude keeps float experts as they are, and {module} is {held.title} already"
        )


def mark(model: nn.Module, names: Iterable[str]) -> None:
    """So that saving can tell them from modules that a swap has missed."""
    for name in names:
        vars(model.get_submodule(name))[_MARK] = True


def marked(model: nn.Module) -> list[str]:
    return [name for name, part in model.named_modules() if _MARK in vars(part)]


def unmark(model: nn.Module) -> None:
    for part in model.modules():
        vars(part).pop(_MARK, None)
