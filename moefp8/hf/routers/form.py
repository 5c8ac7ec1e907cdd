"""What a router computes, as a record, and the forward that runs such a record."""

import contextlib
import enum
import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.routing import RoutingRule
from moefp8.routing import route

CHOICE_BIAS = "e_score_correction_bias"
Path = tuple[str, ...]  # attributes, from the router on


class Cast(enum.Enum):
    """What is cast before the product."""

    NONE = enum.auto()
    TO_WEIGHT = enum.auto()  # the tokens, to the weight's type
    FLOAT32 = enum.auto()  # the tokens and the weight


class Returns(enum.Enum):
    LOGITS_FIRST = enum.auto()  # (logits, gates, ids)
    IDS_FIRST = enum.auto()  # (ids, gates, logits): Granite in transformers 5.17
    SOFTMAX_FIRST = enum.auto()  # (softmax of the logits, gates, ids): Gemma 4
    CHOICE_FIRST = enum.auto()  # ((gates, ids), logits): Llama 4, for our forward of its block


class Logits(NamedTuple):
    """How a router's logits come from the tokens. They are the same bits as its own."""

    holder: Path = ()  # of the weight
    calls_holder: bool = False  # so that a child's hooks, adapters and own casts still run
    cast: Cast = Cast.NONE
    bias: bool = False
    autocast: bool = True  # false if the router turns it off
    widen: bool = False  # to float32, after the product
    flatten: bool = False
    normed: bool = False  # Gemma 4's norm and scales come first
    factor: float | None = None
    cap: float | None = None

    def of(self, router: Any, x: Tensor) -> Tensor:
        if self.flatten and x.dim() > 2:
            x = x.flatten(0, -2)
        if self.normed:
            x = router.norm(x) * router.scale * router.scalar_root_size
        plain = self.autocast or x.is_meta or not torch.is_autocast_enabled(x.device.type)
        with contextlib.nullcontext() if plain else torch.autocast(x.device.type, enabled=False):
            logits = self._product(follow(router, self.holder), x)
        if self.widen:
            logits = logits.float()
        if self.factor is not None:
            logits = logits * self.factor
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def _product(self, holder: Any, x: Tensor) -> Tensor:
        if self.cast is not Cast.NONE:
            x = x.to(holder.weight.dtype if self.cast is Cast.TO_WEIGHT else torch.float32)
        if self.calls_holder:
            return holder(x)
        weight, bias = holder.weight, holder.bias if self.bias else None
        if self.cast is Cast.FLOAT32:
            weight, bias = weight.float(), None if bias is None else bias.float()
        return F.linear(x, weight, bias)


class RouterForm(NamedTuple):
    """What a router computes, for as long as it has these settings."""

    settings: tuple[tuple[Path, Any], ...]
    logits: Logits
    returns: Returns
    rule: RoutingRule
    bias: Path = ()  # of the bias that moves the choice, if the router holds one
    bias_given: bool = False  # it is the forward's second argument
    table: Path = ()  # of each token id's experts; the token ids are the second argument
    factors: Path = ()  # of a factor for each expert's gate

    def describes(self, router: Any) -> bool:
        for path, value in self.settings:  # noqa: SIM110 (a generator costs host time)
            if follow(router, path) != value:
                return False
        return True

    def choice_bias(self, router: Any, given: Any) -> Tensor | None:
        bias = follow(router, self.bias) if self.bias else given if self.bias_given else None
        return bias if bias is None or bias.dim() == 1 else bias.flatten()

    def choose(self, router: Any, logits: Tensor, given: Any) -> tuple[Tensor, Tensor]:
        """Ids and gates. `given` is the forward's second argument."""
        options: dict[str, Any] = dict(zip(RoutingRule._fields, self.rule, strict=True))
        if self.table:
            # Among a token's own experts all are chosen, and `route` only sorts and weighs them.
            listed = follow(router, self.table).index_select(0, given.flatten())
            order, gates = route(logits.gather(1, listed), **options)
            return listed.gather(1, order).int(), gates
        ids, gates = route(logits, bias=self.choice_bias(router, given), **options)
        if self.factors:
            factors = follow(router, self.factors).index_select(0, ids.flatten())
            gates = gates * factors.view(ids.shape)
        return ids, gates


def follow(router: Any, path: Path) -> Any:
    for name in path:
        router = getattr(router, name)
    return router


class Routed:
    """Its bound method is the router's new forward.

    A method bound to the router itself would be lost in a pickle, and `torch.compile` would compile
    each layer's partial anew. It holds its router weakly, so that `del model` frees both.
    """

    def __init__(self, router: Any, form: RouterForm) -> None:
        self.router: Any = weakref.ref(router)
        self.form = form

    def __getstate__(self) -> dict[str, Any]:
        return {"router": self.router(), "form": self.form}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.router, self.form = weakref.ref(state["router"]), state["form"]

    def forward(self, hidden_states: Tensor, *args: Any, **options: Any) -> tuple[Any, ...]:
        router, form = self.router(), self.form
        if not form.describes(router):  # the trial says nothing about other settings
            return type(router).forward(router, hidden_states, *args, **options)
        logits = form.logits.of(router, hidden_states)
        ids, gates = form.choose(router, logits, (*args, *options.values(), None)[0])
        if form.returns is Returns.LOGITS_FIRST:
            return logits, gates, ids
        if form.returns is Returns.SOFTMAX_FIRST:
            return logits.softmax(-1, dtype=torch.float32), gates, ids
        return (ids, gates, logits) if form.returns is Returns.IDS_FIRST else ((gates, ids), logits)
