"""The residual stream: a layer's result as its input, plus one module's result after another."""

from typing import Any, NamedTuple

from moefp8.hf.generation.rewrites.fusing.flow import Call, Value


class Link(NamedTuple):
    """`total = before + term`."""

    before: Value
    term: Value
    total: Value
    makers: list[Call]  # that return the term, the outermost first
    readers: list[Call]  # of the total: norms, as a rule


def links(layer: Call) -> list[Link]:
    """Empty, unless stand-ins can take over every addition and every use of its result."""
    if not isinstance(layer.x, Value) or layer.x.memory.overwritten is not None:
        return []
    if sum(isinstance(result, Value) for result in layer.results) != 1:
        return []
    return _leading_to(layer.y, None, layer) or []


def _leading_to(total: Any, following: Value | None, layer: Call) -> list[Link] | None:
    if total is layer.x:
        return []
    terms = total.operands("add.Tensor") if isinstance(total, Value) else []
    if len(terms) != 2 or not all(isinstance(term, Value) for term in terms):
        return None
    calls = [call for call in layer.descendants() if call.only]
    readers = [call for call in calls if call.arguments == [total] and not call.children]
    for use in total.memory.readers:
        adds = use is following.maker if following else use.name == "return"
        if not (adds or any(call.covers(use.time) for call in readers)):
            return None
    if total.memory.overwritten is not None:
        return None
    for before, term in (terms, terms[::-1]):
        alike = len({(v.tensor.dtype, v.rows.shape) for v in (before, term, total)}) == 1
        makers = [call for call in calls if call.y is term and call.covers(term.memory.born)]
        if not (alike and makers and term.memory.readers == [total.maker]):
            continue
        earlier = _leading_to(before, total, layer)
        if earlier is not None and all(link.makers[0].stop <= makers[0].start for link in earlier):
            return [*earlier, Link(before, term, total, makers, readers)]
    return None
