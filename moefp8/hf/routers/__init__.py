"""Making a transformers model's routers choose their experts with `route`."""

from typing import Any, TypeVar

from torch import nn

from moefp8.core import checks
from moefp8.core.routing import RoutingRule
from moefp8.hf.experts.shell import forward_slot
from moefp8.hf.routers.form import CHOICE_BIAS, Cast, Logits, Returns, Routed, RouterForm
from moefp8.hf.routers.recognition import expert_sites, find_router

__all__ = ["replace_routers"]

Model = TypeVar("Model", bound=nn.Module)


def replace_routers(model: Model, *, strict: bool = True) -> Model:
    """Make the routers of a model with FP8 experts use `route`, in place, and return the model.

    A model with a router that cannot be reproduced raises ValueError and is left as it was. With
    `strict=False`, such a router keeps its own code and the others are replaced.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a loaded transformers model, got {type(model).__name__}")
    checks.flag("strict", strict)
    forms: dict[nn.Module, RouterForm] = {}
    for name in expert_sites(model):
        try:
            router, form = find_router(model, name, forms)
        except ValueError:
            if strict:
                raise
        else:
            forms[router] = form
    if strict and not forms:
        raise ValueError(f"{type(model).__name__} has no routers: none of its modules has experts")
    for router, form in forms.items():
        vars(router)[forward_slot(router)] = Routed(router, form).forward
    return model


_Routed = Routed  # its name in the pickles of version 0.1


class _Form:
    """Turns the record in those pickles into a RouterForm."""

    def __new__(cls, *fields: Any) -> Any:
        settings, leaves, upcast, widen, flatten, ids_first, options = fields
        cast = Cast.FLOAT32 if upcast else Cast.NONE
        return RouterForm(
            tuple(((name,), value) for name, value in settings.items()),
            Logits(cast=cast, bias="bias" in leaves, widen=widen, flatten=flatten),
            Returns.IDS_FIRST if ids_first else Returns.LOGITS_FIRST,
            RoutingRule(**options),
            bias=(CHOICE_BIAS,) if CHOICE_BIAS in leaves else (),
        )
