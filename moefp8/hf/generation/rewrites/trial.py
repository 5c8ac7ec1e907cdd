"""Trying new modules against the model's own, in the steps after a short prompt.

The model runs as it would without us: its weights, its attention and its cache. Each new module
then runs in a replica, on our cache, and gets the tensors that the model's own module got.

A new module may name children as `untried`. They do not run: their input is checked, and they give
the model's own result. That is for those that magnify a last bit, as a choice of experts does.
"""

import collections
import copy
import functools
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from moefp8.hf.generation import replica
from moefp8.hf.generation.step import CACHE_NAMES, Request, Step
from moefp8.layers import FP8Linear
from moefp8.reference import FP8

# The prompt is short, so that a wrong key from the first step shows in the second.
ROWS, PROMPT, STEPS = 2, 5, 2

_log = logging.getLogger("moefp8")


@torch.no_grad()
def passing(
    model: Any,
    so_far: nn.Module,
    proposals: Mapping[str, nn.Module],
    steps: int = STEPS,
    padding: int = 0,
) -> list[str]:
    """The names of the proposals that were called, and always gave the model's own result.

    The last row's prompt begins with `padding` tokens.
    """
    if not proposals:
        return []
    sites = {name: _Site(name) for name in proposals}
    own, tried = replica.copy_tree(model), replica.copy_tree(so_far)
    tokens = torch.arange(ROWS * (PROMPT + steps), device=model.device).view(ROWS, -1)
    mask = torch.ones_like(tokens)
    mask[-1, :padding] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)

    def inputs(start: int, stop: int) -> dict[str, Any]:
        given = {"input_ids": tokens + 3, "position_ids": positions}  # past most special tokens
        masks = {"attention_mask": mask[:, :stop]} if padding else {}
        return {name: t[:, start:stop].contiguous() for name, t in given.items()} | masks

    try:
        output = own.forward(**inputs(0, PROMPT), use_cache=True)
        cache = next({name: output[name]} for name in CACHE_NAMES if name in output)
        request = Request.of(
            {**inputs(PROMPT, PROMPT + 1), **copy.deepcopy(cache), "use_cache": True}
        )
        for name, site in sites.items():
            site.install(own, tried, proposals[name])
        step = Step(tried, request)
        step.take(request)
        for position in range(PROMPT, PROMPT + steps):
            given = inputs(position, position + 1)
            own.forward(**given, **cache, use_cache=True)
            step.run(given["input_ids"])
    except Exception:  # the model's code, which may raise anything
        _log.debug("A rewrite could not be tried", exc_info=True)
        return []
    return [name for name, site in sites.items() if site.passed()]


class _Site:
    """One module of the model, and what is to take its place."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.waiting: collections.deque[Any] = collections.deque()  # calls of the model's own
        self.verdicts: list[bool] = []
        self.untried: list[_Site] = []

    def install(self, own: nn.Module, tried: nn.Module, proposal: nn.Module) -> None:
        for child in getattr(proposal, "untried", ()):
            self.untried.append(site := _Site(f"{self.name}.{child}"))
            replica.put(own, site.name, through(site.record, own.get_submodule(site.name)))
            stand_in = through(site.replay, proposal.get_submodule(child))
            proposal = replica.shallow_copy(proposal, **{child: stand_in})
        replica.put(own, self.name, through(self.record, own.get_submodule(self.name)))
        replica.put(tried, self.name, through(self.compare, proposal))

    def record(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        given = _cloned((args, kwargs))
        result = module.forward(*args, **kwargs)
        self.waiting.append((*given, _cloned(result)))
        return result

    def compare(self, proposal: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """The model's own result goes on, so that no other site is blamed for this one."""
        own_args, own_kwargs, expected = self.waiting.popleft()
        args = tuple(map(_forced, args, own_args))
        kwargs = {key: _forced(value, own_kwargs.get(key)) for key, value in kwargs.items()}
        try:
            got = proposal.forward(*args, **kwargs)
            same = _agrees(got, expected, _first(own_args, own_kwargs), proposal)
        except Exception:
            _log.debug(f"A rewrite of {self.name} raised", exc_info=True)
            same = False
        self.verdicts.append(same)
        return expected

    def replay(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        own_args, own_kwargs, expected = self.waiting.popleft()
        self.verdicts.append(
            _close(_first(args, kwargs), _first(own_args, own_kwargs), None, module)
        )
        return expected

    def passed(self) -> bool:
        if not all(self.verdicts):
            _log.debug(f"A rewrite of {self.name} failed its trial")
        agreed = bool(self.verdicts) and all(self.verdicts) and not self.waiting
        return agreed and all(site.passed() for site in self.untried)


def _first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return [*args, *kwargs.values()][0]


def through(function: Any, module: nn.Module) -> nn.Module:
    outer = replica.shallow_copy(module)
    outer.forward = functools.partial(function, module)
    return outer


def _cloned(tree: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, tree)


def _forced(argument: Any, own: Any) -> Any:
    """The model's own tensor. Masks and caches stay ours."""
    return own.clone() if isinstance(argument, Tensor) and isinstance(own, Tensor) else argument


def _agrees(got: Any, expected: Any, x: Any, module: nn.Module) -> bool:
    """After its first result, a module may give None, as ours do for attention's weights."""
    first, *others = zip(tree_leaves(got), tree_leaves(expected), strict=True)
    others = [pair for pair in others if pair[0] is not None]
    return _close(*first, x, module) and all(_close(*pair, None, module) for pair in others)


def _close(got: Tensor, expected: Tensor, x: Any = None, module: nn.Module | None = None) -> bool:
    """Within the tolerance: of the result, or of what it adds to its input `x` if less."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if not got.is_floating_point():
        return torch.equal(got.sort().values, expected.sort().values)  # a choice, in any order
    wide = expected.float()
    size = wide.norm()
    if isinstance(x, Tensor) and x.shape == wide.shape:
        size = size.minimum((wide - x).norm())
    return bool((got - wide).norm() < size * tolerance(module, got.dtype))


def tolerance(module: nn.Module | None, dtype: torch.dtype) -> float:
    """Half of the digits of the dtype, or of FP8 where the module rounds activations to that."""
    rounds = module is not None and any(isinstance(part, FP8Linear) for part in module.modules())
    return torch.finfo(FP8 if rounds else dtype).eps ** 0.5 / 2
