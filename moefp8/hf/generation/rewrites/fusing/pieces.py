"""Finding the calls of a layer that a job can take over."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from moefp8.core.projection import Linear
from moefp8.hf.experts.shell import tensors_of
from moefp8.hf.generation.rewrites import trial
from moefp8.hf.generation.rewrites.fusing import jobs, records
from moefp8.hf.generation.rewrites.fusing.flow import Call, Value
from moefp8.hf.generation.rewrites.fusing.jobs import (
    FeedForward,
    Job,
    Mixture,
    OwnLogits,
    OwnShared,
    Products,
)
from moefp8.hf.routers.form import Cast, Logits, Routed, RouterForm, follow
from moefp8.layers import QuantizedExperts
from moefp8.layers.block import Block
from moefp8.layers.moe import is_plain

_log = logging.getLogger("moefp8")


class Piece(NamedTuple):
    job: Job
    calls: list[Call]  # whose results it gives, in order. A norm is the last, and may get none

    @property
    def first(self) -> Call:
        """Its input is the job's."""
        return self.calls[0 if self.job.norm is None else -1]


def of(layer: Call) -> list[Piece]:
    """Those that pass their trial, each with the norm before it if that passes too."""
    found, taken = [], set[Call]()
    for piece in itertools.chain(_wholes(layer), _products(layer, taken)):
        if not taken.isdisjoint(piece.calls):
            continue
        if passed := _tried(_normed(piece, layer, taken)) or _tried(piece):
            found.append(passed)
            taken.update(*([call, *call.descendants()] for call in passed.calls))
    return found


def _tried(piece: Piece | None) -> Piece | None:
    """One row is enough, since in another a last bit may decide between two experts."""
    if piece is None or len(x := piece.first.x.rows) != trial.ROWS:
        return None
    if (job := jobs.fitted(piece.job, x)) is None:
        return None
    try:
        for row in range(len(x)):
            pairs = zip(job.run(x[row : row + 1], None), piece.calls, strict=False)
            if all(trial._close(got[0], call.y.rows[row]) for got, call in pairs):
                return piece._replace(job=job)
    except Exception:  # the model's code, which may raise anything
        _log.debug(f"A rewrite of {piece.calls[0].name} raised", exc_info=True)
    _log.debug(f"A rewrite of {piece.calls[0].name} failed its trial")
    return None


def _normed(piece: Piece, layer: Call, taken: set[Call]) -> Piece | None:
    """Only products give the norm's result, so for other jobs nothing else may read it."""
    reader = piece.calls[0]
    if not (isinstance(piece.job, Products) or reader.keeps(reader.x)):
        return None
    for call in layer.descendants():
        fits = call.y is reader.x and call not in taken and len(call.arguments) == 1
        if fits and call.is_replaceable() and (norm := records.norm(call.module)):
            return Piece(piece.job._replace(norm=norm), [*piece.calls, call])
    return None


def _products(layer: Call, taken: set[Call]) -> Iterator[Piece]:
    """The linears that are left, by their input."""
    groups: dict[Value, list[Call]] = {}
    for call in layer.descendants():
        if call not in taken and records.linear(call.module) and call.is_replaceable():
            groups.setdefault(call.x, []).append(call)
    for calls in groups.values():
        linears: Any = tuple(records.linear(call.module) for call in calls)
        yield Piece(Products(linears), calls)


def _wholes(layer: Call) -> Iterator[Piece]:
    for call in layer.descendants():
        if block := _block(call):
            yield Piece(Mixture(block), [call])
        elif parts := records.feed_forward(call):
            yield Piece(FeedForward(parts), [call])


def _block(call: Call) -> Block | None:
    """The result is a multiple of the experts', plus any shared expert's."""
    routers = [child for child in call.children if _form(child.module)]
    layers = [child for child in call.children if is_plain(child.module, QuantizedExperts)]
    if len(routers) != 1 or len(layers) != 1 or not call.is_replaceable():
        return None
    (router,), (experts,) = routers, layers
    form: Any = _form(router.module)
    if not (experts.module.fused and _routes(router, experts, call.x)):
        return None
    given = router.arguments[1].tensor if form.bias_given else None
    if form.bias_given and not any(given is t for t in tensors_of(call.module).values()):
        return None
    terms = call.y.operands("add.Tensor", "add_.Tensor") or [call.y]
    routed, *others = sorted(terms, key=lambda term: _factor(term, experts.y) is None)
    factor, shared = _factor(routed, experts.y), [_shared(term, call) for term in others]
    if factor is None or len(shared) > 1 or None in shared:
        return None
    rule = form.rule._replace(scale=form.rule.scale * factor)
    product = _product(router.module, form.logits, call.x) or OwnLogits(router.module, form.logits)
    choice_bias = form.choice_bias(router.module, given)
    return Block(product, choice_bias, rule, experts.module.as_record(), *shared)


def _factor(term: Any, value: Value) -> float | None:
    """The number that the value was multiplied by, to give this term."""
    factors = term.operands("mul.Tensor") if isinstance(term, Value) else []
    if factors and factors[0] is value and type(factors[1]) in (int, float):
        return factors[1]
    return 1.0 if term is value else None


def _form(router: Any) -> RouterForm | None:
    """That of a replaced router, if `route` does all that follows its logits."""
    routed = getattr(vars(router).get("forward"), "__self__", None)
    if not isinstance(routed, Routed) or router._forward_pre_hooks:
        return None
    form = routed.form
    return form if form.describes(router) and not (form.table or form.factors) else None


def _product(router: Any, logits: Logits, x: Value) -> Linear | None:
    if logits.normed or logits.factor or logits.cap:
        return None
    holder = follow(router, logits.holder)
    if logits.calls_holder:
        own = records.linear(holder)
    else:
        own = Linear(holder.weight, holder.bias if logits.bias else None)
    if own is None or own.weight.dtype != x.tensor.dtype:
        return None
    return own._replace(wide=logits.cast is Cast.FLOAT32)


def _routes(router: Call, experts: Call, x: Value) -> bool:
    """Whether both get these tokens, and the experts get the router's choice."""
    if len(experts.arguments) != 3 or len(router.results) != 3:
        return False
    tokens, ids, gates = experts.arguments
    chosen = _uncast(ids) in router.results[::2] and _uncast(gates) is router.results[1]
    return chosen and x in (router.x, _uncast(router.x)) and tokens is x


def _uncast(value: Any) -> Any:
    sources = value.operands("_to_copy.default") if isinstance(value, Value) else []
    return sources[0] if sources else value


def _shared(term: Any, block: Call) -> Any:
    """`expert(x)`, or that times `sigmoid(share(x))`."""
    calls = {
        call.y: call
        for call in block.children
        if call.arguments == [block.x] and call.is_replaceable()
    }
    expert, share = calls.get(term), None
    factors = term.operands("mul.Tensor") if isinstance(term, Value) and not expert else []
    for gate, result in itertools.permutations(factors, 2):
        if isinstance(gate, Value) and (logits := gate.operands("sigmoid.default")):
            expert, share = calls.get(result), calls.get(logits[0])
            if share is None:
                return None
    if expert is None:
        return None
    gate = records.linear(share.module) if share else None
    if (parts := records.feed_forward(expert)) and (not share or (gate and len(gate.weight) == 1)):
        return parts._replace(share=gate)
    return OwnShared(expert.module, share.module if share else None)
