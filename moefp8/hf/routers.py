"""Making a transformers model's routers choose their experts with `route`."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moefp8.hf.experts import Unsupported, forward_slot, holds_experts, shell_of
from moefp8.hf.swap import Model
from moefp8.layers import ExpertParallel, FP8Experts
from moefp8.routing import route

_CHOICE_BIAS = "e_score_correction_bias"
_PLAIN = (bool, int, float, str, type(None))


class _Form(NamedTuple):
    """What a router computes, for as long as it has these settings."""

    settings: dict[str, Any]
    leaves: tuple[str, ...]
    upcast: bool  # the product is in float32
    widen: bool  # the logits are returned in float32
    flatten: bool
    ids_first: bool  # Granite's order in transformers 5.17
    options: dict[str, Any]


def replace_routers(model: Model) -> Model:
    """Make the routers of a model with FP8 experts use `route`, in place, and return the model.

    A model with a router that cannot be reproduced raises ValueError and is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a loaded transformers model, got {type(model).__name__}")
    forms: dict[nn.Module, _Form] = {}
    known: dict[str, _Form] = {}
    for name, router in _routers(model):
        try:
            forms[router] = _form(router, known)
        except Unsupported as reason:
            kind = type(router).__name__
            raise ValueError(f"moefp8 cannot reproduce {name} ({kind}): {reason}") from None
    if not forms:
        raise ValueError(f"{type(model).__name__} has no routers: none of its modules has experts")
    for router, form in forms.items():
        vars(router)[forward_slot(router)] = _Routed(router, form).forward
    return model


class _Routed:
    """Its bound method is the router's new forward.

    A method bound to the router itself would be lost in a pickle, and `torch.compile` would compile
    each layer's partial anew. It holds its router weakly, so that `del model` frees both.
    """

    def __init__(self, router: Any, form: _Form) -> None:
        self.router: Any = weakref.ref(router)
        self.form = form

    def __getstate__(self) -> dict[str, Any]:
        return {"router": self.router(), "form": self.form}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.router, self.form = weakref.ref(state["router"]), state["form"]

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        router, form = self.router(), self.form
        for name, value in form.settings.items():
            if getattr(router, name) != value:  # the trial says nothing about other settings
                return type(router).forward(router, hidden_states)
        logits = _logits(router, form, hidden_states)
        bias = getattr(router, _CHOICE_BIAS) if _CHOICE_BIAS in form.leaves else None
        ids, gates = route(logits, bias=bias, **form.options)
        return (ids, gates, logits) if form.ids_first else (logits, gates, ids)


def _logits(router: Any, form: _Form, x: Tensor) -> Tensor:
    weight, bias = router.weight, router.bias if "bias" in form.leaves else None
    if form.upcast:
        x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
    logits = F.linear(x.flatten(0, -2) if form.flatten and x.dim() > 2 else x, weight, bias)
    return logits.float() if form.widen else logits


def _routers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Beside each experts module, the module whose weight has a row for each expert."""
    for path, block in model.named_modules():
        parts = {f"{path}.{leaf}".lstrip("."): part for leaf, part in block.named_children()}
        for name, part in () if isinstance(block, ExpertParallel) else parts.items():
            if isinstance(part, FP8Experts | ExpertParallel):
                shape = (part.num_experts, part.hidden_size)
                weights = {key: getattr(module, "weight", None) for key, module in parts.items()}
                found = [key for key, w in weights.items() if getattr(w, "shape", None) == shape]
                if len(found) != 1:
                    raise ValueError(
                        f"moefp8 cannot find the router of {name}: {len(found)} modules beside it "
                        f"have a weight of shape {list(shape)}"
                    )
                yield found[0], parts[found[0]]
            elif holds_experts(name, part):
                raise ValueError(
                    f"{name} is not FP8Experts, and may not take int32 ids and float32 gates: "
                    "call replace_experts first"
                )


def _form(router: nn.Module, known: dict[str, _Form]) -> _Form:
    tensors = {**dict(router.named_parameters()), **dict(router.named_buffers())}
    if others := sorted(tensors.keys() - {"weight", "bias", _CHOICE_BIAS}):
        raise Unsupported(f"it has other weights too, such as {others[0]}")
    if any(isinstance(t, DTensor) for t in tensors.values()):
        raise Unsupported("it is sharded by a tp_plan or by FSDP")
    own = getattr(router, forward_slot(router))
    if getattr(own, "__func__", None) not in (type(router).forward, _Routed.forward):
        raise Unsupported("its forward was replaced")
    if len(inspect.signature(type(router).forward).parameters) != len(("self", "x")):
        raise Unsupported("its forward takes more than the hidden states")

    shell = shell_of(router)
    vars(shell).update(dict.fromkeys([*router._parameters, *router._buffers] - tensors.keys()))
    plain = {key: value for key, value in vars(shell).items() if isinstance(value, _PLAIN)}
    settings = {key: value for key, value in plain.items() if not key.startswith("_")}
    for key in (*vars(shell), *shell._modules):
        if key not in plain and not key.startswith("_"):
            raise Unsupported(f"it holds {key}, in which a later change would go unseen")
    shapes = {leaf: tensor.shape for leaf, tensor in tensors.items()}
    if (key := repr((id(type(router)), plain, shapes))) not in known:  # layers are mostly alike
        try:
            with torch.device("cpu"), torch.random.fork_rng(devices=[]):
                known[key] = _trial(shell, settings, shapes)
        except Unsupported:
            raise
        except Exception as error:  # the model's code, which may raise anything
            raise Unsupported(f"a trial run of it failed with {error!r}") from error
    return known[key]


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _trial(shell: Any, settings: dict[str, Any], shapes: dict[str, torch.Size]) -> _Form:
    """The form that gives what the router's own forward does, on random weights."""
    generator, hidden = torch.Generator().manual_seed(0), shapes["weight"][1]
    draw = functools.partial(torch.randn, generator=generator, dtype=torch.float32)
    weights = {leaf: draw(shape) for leaf, shape in shapes.items()}
    if (bias := weights.get(_CHOICE_BIAS)) is not None:
        bias.mul_(0.2).sub_(1)  # negative, to show a router that masks dropped groups with zero
    sizes = torch.logspace(-1, 0.9, 512, dtype=torch.float32)  # out to where a clamp would show
    x = draw(len(sizes), hidden) * sizes[:, None] / hidden**0.5

    vars(shell).update(weights)
    result = shell.forward(x)
    if not isinstance(result, tuple) or len(result) != len(("logits", "gates", "ids")):
        raise Unsupported("its forward does not return (logits, gates, expert ids)")
    ids_first = not result[0].is_floating_point()
    logits, gates, ids = result[::-1] if ids_first else result
    options = _options(settings, logits, bias, ids, gates)

    def same_logits(form: _Form, rows: Tensor, dtype: torch.dtype, autocast: bool) -> bool:
        vars(shell).update({leaf: weight.to(dtype) for leaf, weight in weights.items()})
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            try:
                expected = shell.forward(rows)[2 if ids_first else 0]
            except RuntimeError:  # most routers take neither mixed dtypes nor every shape
                return True
            got = _logits(shell, form, rows)
        return got.dtype == expected.dtype and torch.equal(got, expected)

    few, half, full = x[63::64], torch.bfloat16, torch.float32
    cases = [(few.to(half), half, False), (few.to(half), full, False), (few, full, True)]
    cases += [(few, full, False), (few.view(2, -1, hidden), full, False)]
    for upcast, widen, flatten in itertools.product((False, True), repeat=3):
        form = _Form(settings, tuple(shapes), upcast, widen, flatten, ids_first, options)
        with contextlib.suppress(RuntimeError):  # this form cannot take what the router can
            if all(same_logits(form, *case) for case in cases):
                return form
    raise Unsupported("its logits are not a plain product of the hidden states and its weight")


def _options(
    settings: dict[str, Any], logits: Tensor, bias: Tensor | None, ids: Tensor, gates: Tensor
) -> dict[str, Any]:
    """The options with which `route` picks these experts with these gates."""
    base: dict[str, Any] = {"top_k": ids.shape[-1]}
    base["scale"] = settings.get("routed_scaling_factor", 1.0)
    if settings.get("num_group") and (method := settings.get("topk_method")) != "greedy":
        base |= {"groups": settings["num_group"], "top_groups": settings.get("topk_group")}
        base["group_score"] = "max" if method == "group_limited_greedy" else "top2"

    def spread(ids: Tensor, gates: Tensor) -> Tensor:
        return torch.full_like(logits, -1).scatter(1, ids.long(), gates.to(logits.dtype))

    for scoring, normalize in itertools.product(("softmax", "sigmoid"), (True, False)):
        options: dict[str, Any] = base | {"scoring": scoring, "normalize": normalize}
        got = spread(*route(logits, bias=bias, **options))
        # With the experts in reverse, a tie goes the other way. Such rows prove nothing.
        mirrored = route(logits.flip(1), bias=None if bias is None else bias.flip(0), **options)
        clear = ((got < 0) == (spread(*mirrored).flip(1) < 0)).all(1)
        same = torch.isclose(got, spread(ids, gates), rtol=1e-4, atol=1e-7).all(1)
        if clear.any() and same[clear].all():
            return options
    raise Unsupported("it does not pick its experts and gates in any way that moefp8.route can")
