"""A layer that runs its own forward, around stand-ins which hand their results on by name.

A job runs when the first of its modules is called, and the others then only take their results.
Where a job has made a result needless, as by adding the residual itself, the layer's own code gets
NaN. Nothing reads what it makes of that, so the compiler drops it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moefp8.hf.generation import replica
from moefp8.hf.generation.obstacles import Obstacle
from moefp8.hf.generation.rewrites.fusing import pieces, stream
from moefp8.hf.generation.rewrites.fusing.flow import Call
from moefp8.hf.generation.rewrites.fusing.jobs import Job

Held = dict[str, Tensor]  # [T, N], for one call of a layer
Forward = Callable[..., Any]
_INPUT = "+0"  # of the layer. The stream is "+1" after the first addition


def rewrite(whole: Call, kwargs: dict[str, Any]) -> nn.Module | None:
    """`kwargs` are those of the watched call."""
    found = pieces.of(whole)
    if not found:
        return None
    links, held, roles = stream.links(whole), Held(), dict[str, Any]()
    sums = {link.total: f"+{i}" for i, link in enumerate(links, 1)}
    sums |= {whole.x: _INPUT} if links else {}
    left = {link.term: link for link in links}
    for piece in found:
        roles |= {call.name: _Taker.of(call, held) for call in piece.calls}
        names, first = [call.name for call in piece.calls], roles[piece.first.name]
        link = left.get(piece.calls[0].y)
        if link and all(o.makers[0].stop <= piece.first.start for o in links[: links.index(link)]):
            names[0], first.residual = sums[link.total], sums[left.pop(link.term).before]
        first.job, first.names, first.source = piece.job, tuple(names), sums.get(piece.first.x)
    for link in links:
        for call in link.readers:
            roles.setdefault(call.name, _Reader(held, sums[link.total]))
    for link in left.values():
        name = link.makers[0].name
        roles[name] = _Adder(held, sums[link.before], sums[link.total], roles.get(name))
    roles[""] = _Layer(held, sums.get(whole.y), _tensors_among(kwargs))
    tree = replica.copy_tree(whole.module)
    for name, role in roles.items():
        module: Any = tree.get_submodule(name)
        vars(module).update(fused_role=role, unfused_forward=vars(module).pop("forward", None))
        module.__class__ = _standing_in(module.__class__)
    return tree


@functools.cache
def _standing_in(kind: Any) -> Any:
    """A subclass, since the layer's code may ask a module for its class, or for anything else."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self.unfused_forward
        own = functools.partial(kind.forward, self) if own is None else own
        return self.fused_role.run(own, args, kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})


@dataclasses.dataclass(eq=False)
class _Layer:
    held: Held
    total: str | None  # its result, if the additions are ours
    tensors: tuple[str, ...]

    def run(self, own: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(name not in self.tensors for name in _tensors_among(kwargs)):
            raise Obstacle("a layer takes a tensor that it did not take in its trial")
        if self.total is not None:
            self.held[_INPUT] = _input(args, kwargs).flatten(0, -2)
        result = own(*args, **kwargs)
        if self.total is not None:
            y = self.held[self.total].view_as(_output(result))
            result = y if isinstance(result, Tensor) else (y, *result[1:])
        self.held.clear()
        return result


@dataclasses.dataclass(eq=False)
class _Taker:
    """For a module whose result comes from a job."""

    held: Held
    name: str
    shape: tuple[int, ...]
    others: int | None  # results after the first, if they are a tuple
    job: Job | None = None
    names: tuple[str, ...] = ()  # of the job's results
    source: str | None = None  # its input, in place of the argument
    residual: str | None = None

    @classmethod
    def of(cls, call: Call, held: Held) -> "_Taker":
        *leading, width = _output(call.returned).shape
        others = None if isinstance(call.returned, Tensor) else len(call.returned) - 1
        return cls(held, call.name, (*(1 if n == 1 else -1 for n in leading), width), others)

    def run(self, own: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, held = _input(args, kwargs).flatten(0, -2), self.held
        if self.job is not None:
            rows = x if self.source is None else held[self.source]
            results = self.job.run(rows, None if self.residual is None else held[self.residual])
            held.update(zip(self.names, results, strict=False))
        size = len(x), self.shape[-1]
        y = (held[self.name] if self.name in held else x.new_full(size, torch.nan)).view(self.shape)
        return y if self.others is None else (y, *[None] * self.others)


@dataclasses.dataclass(eq=False)
class _Reader:
    """For a module that keeps its own code, and reads the stream."""

    held: Held
    source: str

    def run(self, own: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return own(self.held[self.source].view_as(_input(args, kwargs)))


@dataclasses.dataclass(eq=False)
class _Adder:
    """For a module whose result is added to the stream, where no job does that."""

    held: Held
    before: str
    total: str
    inner: _Taker | _Reader | None

    def run(self, own: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = own(*args, **kwargs) if self.inner is None else self.inner.run(own, args, kwargs)
        self.held[self.total] = self.held[self.before] + _output(result).flatten(0, -2)
        return result


def _tensors_among(kwargs: dict[str, Any]) -> tuple[str, ...]:
    return tuple(name for name, value in kwargs.items() if isinstance(value, Tensor))


def _input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return [*args, *kwargs.values()][0]


def _output(result: Any) -> Any:
    return result if isinstance(result, Tensor) else result[0]
