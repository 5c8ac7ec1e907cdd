"""Overriding a method of one model, without the model referring to itself.

A bound method kept on the model would be a cycle, and its weights would outlive `del model`. A weak
reference would be dead by the call in `load().save_pretrained(...)`. So the model keeps only the
plain function, and its class binds that on each look-up. Other instances behave as before.
"""

import types
from collections.abc import Callable
from typing import Any

_KEPT = "_moefp8_{}"
PLAIN_CLASS = "_moefp8_plain_class"  # on the subclass that `optimize` makes


def override(model: Any, name: str, function: Callable[..., Any]) -> None:
    """Make `model.name(...)` call `function(model, ...)`, in copies and pickles of it too."""
    kind = type(model)
    # No pickle can name that subclass, so it is passed over unless it would hide the method.
    owner = kind if name in vars(kind) else vars(kind).get(PLAIN_CLASS, kind)
    vars(model).pop(name, None)
    vars(model)[_KEPT.format(name)] = _Override(owner, name, function)


class _Override:
    def __init__(self, owner: type, name: str, function: Callable[..., Any]) -> None:
        self.owner, self.name, self.function = owner, name, function
        if not isinstance(vars(owner).get(name), _Method):
            setattr(owner, name, _Method(owner, name))

    def __reduce__(self) -> tuple[Any, ...]:  # another process must prepare the class again
        return _Override, (self.owner, self.name, self.function)


class _Method:
    def __init__(self, owner: type, name: str) -> None:
        self.owner: Any = owner
        self.name, self.own = name, vars(owner).get(name)

    def __get__(self, model: Any, kind: type) -> Any:
        if model is not None and (kept := vars(model).get(_KEPT.format(self.name))):
            return types.MethodType(kept.function, model)
        if self.own is not None:
            return self.own.__get__(model, kind)
        return getattr(super(self.owner, kind if model is None else model), self.name)
