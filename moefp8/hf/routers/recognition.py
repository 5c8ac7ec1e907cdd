"""Finding the router of each expert layer, and what its tensors are for."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from moefp8.hf.experts import holds_experts
from moefp8.hf.experts.callers import ScaledInputs
from moefp8.hf.experts.shell import (
    PLAIN,
    Unsupported,
    arguments_of,
    forward_slot,
    likeness,
    runs_its_class,
    settings_of,
    tensors_of,
    trial_run,
)
from moefp8.hf.routers.form import CHOICE_BIAS, Path, Routed, RouterForm
from moefp8.hf.routers.trial import Roles, Trial
from moefp8.layers import ExpertParallel, QuantizedExperts

_OTHERS = "With strict=False, the routers that can be reproduced are replaced"


def expert_sites(model: nn.Module) -> Iterator[str]:
    """The name of each experts module, ours or not."""
    for path, block in model.named_modules():
        for leaf, part in () if isinstance(block, ExpertParallel) else block.named_children():
            name = f"{path}.{leaf}".lstrip(".")
            if isinstance(part, QuantizedExperts | ExpertParallel) or holds_experts(name, part):
                yield name


def find_router(
    model: nn.Module, site: str, known: Mapping[nn.Module, RouterForm]
) -> tuple[nn.Module, RouterForm]:
    """The router beside the experts `site`, and its form. `known` are the routers found so far."""
    path = site.rpartition(".")[0]
    block, experts = model.get_submodule(path), model.get_submodule(site)
    if not isinstance(experts, QuantizedExperts | ExpertParallel):
        raise ValueError(
            f"{site} is not QuantizedExperts, and may not take int32 ids and float32 gates: "
            "call replace_experts first"
        )
    holders = {leaf: _holder(part) for leaf, part in block.named_children()}
    rows = {leaf: len(h[1]) for leaf, h in holders.items() if h is not None}
    found = [leaf for leaf in rows if rows[leaf] == experts.num_experts]
    if len(found) != 1:  # LongCat also scores experts that have no weights
        found = [leaf for leaf in rows if leaf in ("gate", "router")]
    if len(found) != 1:
        raise ValueError(
            f"moefp8 cannot find the router of {site}: {len(found)} modules beside it have one "
            f"weight with a row for each expert. {_OTHERS}"
        )
    router = block.get_submodule(found[0])
    owner = getattr(getattr(block, forward_slot(block)), "__self__", None)
    try:
        return router, _form(router, isinstance(owner, ScaledInputs), known)
    except Unsupported as reason:
        name = f"{path}.{found[0]}".lstrip(".")
        raise Unsupported(f"{reason}. {_OTHERS}").at(name, router) from None


def _holder(module: nn.Module) -> tuple[Path, Tensor] | None:
    """Where the module's one matrix is: in itself, or in its only linear layer."""
    weight = getattr(module, "weight", None)
    if isinstance(weight, Tensor):
        return ((), weight) if weight.dim() == 2 else None
    linears = [(name, c) for name, c in module.named_children() if isinstance(c, nn.Linear)]
    return ((linears[0][0],), linears[0][1].weight) if len(linears) == 1 else None


def _form(router: nn.Module, spread: bool, known: Mapping[nn.Module, RouterForm]) -> RouterForm:
    roles = _roles(router, spread)
    if not runs_its_class(router, Routed.forward):
        raise Unsupported("its forward was replaced")
    for key, value in vars(router).items():
        if not (isinstance(value, PLAIN) or key.startswith("_") or key in ("config", "forward")):
            raise Unsupported(f"it holds {key}, in which a later change would go unseen")
    build = _build(router)
    for other, form in reversed(list(known.items())):  # layers are mostly alike
        if _build(other) == build and form.describes(router):
            return form
    with trial_run():
        return Trial(router, roles).form()


def _build(router: nn.Module) -> tuple[Any, ...]:
    """All that a trial sees, but for the plain settings, of which a form has those that count."""
    held = {key: id(v) for key, v in settings_of(router).items() if not isinstance(v, PLAIN)}
    children = {name: likeness(child) for name, child in router.named_children()}
    return type(router), held, children, {name: t.shape for name, t in tensors_of(router).items()}


def _roles(router: nn.Module, spread: bool) -> Roles:
    """What each tensor is for, by transformers' names. The trial shows whether that is so."""
    paths = {tuple(name.split(".")) for name in tensors_of(router)}

    def take(*names: str) -> Path:
        path = min((path for path in paths if path[-1] in names), default=())
        paths.discard(path)
        return path

    holder = (_holder(router) or [()])[0]
    paths -= {(*holder, "weight"), (*holder, "bias")}
    bias, table = take(CHOICE_BIAS, "expert_bias"), take("tid2eid")
    factors, normed = take("per_expert_scale"), bool(take("scale"))
    if paths:
        raise Unsupported(f"it has other weights too, such as {'.'.join(min(paths))}")
    _, *more = arguments_of(router)
    bias_given = len(more) == 1 and more[0].endswith("bias")
    if len(more) != (bias_given or bool(table)):
        raise Unsupported("its forward takes more than the hidden states and a bias")
    return Roles(holder, bias, bias_given, table, factors, normed, spread)
