"""Overriding a method of one model. This is the one way in which moefp8 does so.

A bound method kept on the model would be a cycle, and its weights would outlive `del model`. A weak
reference would be dead by the call in `load().save_pretrained(...)`. So the model keeps only the
plain function, and gets a subclass of the same name that binds it on each look-up. Nothing else is
changed: `type(model).name` is the method as it was, and `type(model)(config)` an ordinary model.
"""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, Self

Function = Callable[..., Any]
_KEPT = "_moefp8_{}"  # on the model: the method's overrides, the latest last
_PLAIN_CLASS = "_moefp8_plain_class"  # on the subclass
# transformers looks models and their source up by these, and writes them into checkpoints.
_IDENTITY = ("__module__", "__qualname__", "__doc__", "__firstlineno__")


def override(model: Any, name: str, function: Function) -> None:
    """Make `model.name(...)` call `function(model, ...)`, in copies and pickles of it too.

    To repeat an override changes nothing, even if another has come since.
    """
    kind = _subclass(getattr(model, _PLAIN_CLASS, model.__class__))
    if not isinstance(model, kind):  # another library may have put its own subclass on top
        model.__class__ = kind
    _bind(kind, name)
    vars(model).pop(name, None)
    vars(model)[_KEPT.format(name)] = tuple(dict.fromkeys((*_overrides(model, name), function)))


def beneath(model: Any, name: str, function: Function) -> Function:
    """The function that this override hides."""
    earlier = (getattr(getattr(model, _PLAIN_CLASS), name), *_overrides(model, name))
    return earlier[earlier.index(function) - 1]


def restore(model: Any, name: str) -> None:
    """Take back all overrides of this method."""
    del vars(model)[_KEPT.format(name)]


def withdraw(model: Any, name: str, function: Function) -> None:
    """Take back one override, if the model has it."""
    if function in (kept := _overrides(model, name)):
        vars(model)[_KEPT.format(name)] = tuple(other for other in kept if other is not function)


def _overrides(model: Any, name: str) -> tuple[Function, ...]:
    return vars(model).get(_KEPT.format(name), ())


@functools.cache
def _subclass(plain: Any) -> type:
    def reduce(model: Any, protocol: int) -> Any:
        """No pickle can name the subclass."""
        if type(model) is not kind:
            return plain.__reduce_ex__(model, protocol)
        names = [name for name, member in vars(kind).items() if isinstance(member, _Method)]
        return _blank, (plain, names), model.__getstate__()

    members = {key: getattr(plain, key) for key in _IDENTITY if hasattr(plain, key)}
    members |= {_PLAIN_CLASS: plain, "__reduce_ex__": reduce}
    kind = type(plain)(plain.__name__, (plain,), members)
    return kind


def _blank(plain: type, names: Iterable[str]) -> object:
    """What a pickle or a copy is filled into. Pickles name this function."""
    for name in names:
        _bind(_subclass(plain), name)
    return object.__new__(_subclass(plain))


def _bind(owner: type, name: str) -> None:
    if not isinstance(vars(owner).get(name), _Method):
        setattr(owner, name, _Method(owner, name))


class _Method:
    def __init__(self, owner: type, name: str) -> None:
        self.owner: Any = owner
        self.name, self.own = name, vars(owner).get(name)

    def __get__(self, model: Any, kind: type) -> Any:
        if model is not None and (kept := _overrides(model, self.name)):
            return types.MethodType(kept[-1], model)
        if self.own is not None:
            return self.own.__get__(model, kind)
        return getattr(super(self.owner, kind if model is None else model), self.name)


class _Override(tuple[Function, ...]):
    """An override in the pickles of version 0.2.

    They name transformers' class and give us no hold on the model, so that class must bind it.
    """

    pickled: tuple[Any, ...]

    def __new__(cls, owner: type, name: str, function: Function) -> Self:
        _bind(owner, name)
        self = super().__new__(cls, (function,))
        self.pickled = owner, name, function
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Override, self.pickled
