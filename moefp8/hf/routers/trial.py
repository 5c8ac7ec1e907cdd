"""Finding the form that gives what a router's own forward does, on random weights."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moefp8.core.routing import SCORINGS, RoutingRule
from moefp8.hf.experts.shell import PLAIN, Unsupported, draw, fill, shell_of, tensors_of
from moefp8.hf.routers.form import Cast, Logits, Path, Returns, RouterForm, follow
from moefp8.routing import route

_TOKENS = 512
_GUARD = 1e-6  # the most that a router may add to a sum of gates so as not to divide by zero


class Roles(NamedTuple):
    """Where a router holds what, as in Logits and RouterForm."""

    holder: Path
    bias: Path
    bias_given: bool
    table: Path
    factors: Path
    normed: bool
    spread: bool  # it returns a score for every expert, which is 0 unless that one is chosen


class _Case(NamedTuple):
    x: Tensor
    weights: dict[str, Tensor]
    autocast: bool = False


class Trial:
    """Runs a copy of the router, and notes which of its settings it reads."""

    def __init__(self, router: nn.Module, roles: Roles) -> None:
        self.roles = roles
        self.read: dict[Path, Any] = {("training",): False}
        self.shell = _watched(shell_of(router), self.read)
        experts, hidden = follow(router, roles.holder).weight.shape
        self.weights = {name: draw(*t.shape) for name, t in tensors_of(router).items()}
        self.given: tuple[Tensor, ...] = (draw(experts),) if roles.bias_given else ()
        for bias in (self.weights[".".join(roles.bias)],) if roles.bias else self.given:
            bias.mul_(0.2).sub_(1)  # negative, to show a router that masks dropped groups with zero
        if roles.table:
            top_k = self.weights.pop(".".join(roles.table)).shape[1]
            fill(self.shell, {".".join(roles.table): draw(_TOKENS, experts).argsort()[:, :top_k]})
        sizes = torch.logspace(-1, 0.9, _TOKENS, dtype=torch.float32)  # to where a clamp would show
        self.x = draw(_TOKENS, hidden) * sizes[:, None] / hidden**0.5

    def form(self) -> RouterForm:
        try:
            result = self._own(_Case(self.x, self.weights))
        except ValueError:  # some routers unpack the shape of a batch
            self.x = self.x[None]
            result = self._own(_Case(self.x, self.weights))
        returns, gates, ids = self._unpacked(result)
        logits, returns = self._logits(returns)
        fill(self.shell, self.weights)
        values = logits.of(self.shell, self.x)
        for form in self._choices(logits, returns, ids.shape[-1]):
            if self._same_choice(form, values, ids, gates):
                # A child that we do not call is replaced by `route`, and so must stay what it is.
                kinds = {(name, "__class__"): type(c) for name, c in self.shell.named_children()}
                called = (*logits.holder, "norm")
                self.read |= {path: kind for path, kind in kinds.items() if path[0] not in called}
                return form._replace(settings=tuple(self.read.items()))
        raise Unsupported("it does not pick its experts and gates in any way that moefp8.route can")

    def _second_argument(self, x: Tensor) -> tuple[Tensor, ...]:
        return (torch.arange(x[..., 0].numel()),) if self.roles.table else self.given

    @contextlib.contextmanager
    def _under(self, case: _Case) -> Iterator[None]:
        fill(self.shell, case.weights)
        with torch.autocast("cpu", torch.bfloat16, enabled=case.autocast):
            yield

    def _own(self, case: _Case) -> Any:
        with self._under(case):
            return self.shell.forward(case.x.clone(), *self._second_argument(case.x))

    def _unpacked(self, result: Any) -> tuple[Returns, Tensor, Tensor]:
        if self.roles.spread:
            gates, ids = result[0].topk(self.shell.top_k)
            return Returns.CHOICE_FIRST, gates, ids
        if not isinstance(result, tuple) or len(result) != len(("logits", "gates", "ids")):
            raise Unsupported("its forward does not return (logits, gates, expert ids)")
        if result[0].is_floating_point():
            return Returns.LOGITS_FIRST, result[1], result[2]
        return Returns.IDS_FIRST, result[1], result[0]

    def _logits(self, returns: Returns) -> tuple[Logits, Returns]:
        """The cheapest way to the same bits, in each type, shape and mode that the router takes."""
        # A product with a bias rounds in another way for strided tokens.
        few, full = self.x[..., 63::64, :].contiguous(), self.weights
        half = {name: weight.bfloat16() for name, weight in full.items()}
        cases = [_Case(x, w) for x in (few, few.bfloat16()) for w in (full, half)]
        cases += [_Case(few, full, autocast=True), _Case(few.reshape(2, -1, few.shape[-1]), full)]
        place = 0 if returns is Returns.LOGITS_FIRST else -1
        expected = []
        for case in cases:
            # Most routers take neither mixed types nor every shape.
            with contextlib.suppress(RuntimeError):
                expected.append((case, self._own(case)[place]))

        def same(logits: Logits, softmax: bool, case: _Case, own: Tensor) -> bool:
            with self._under(case):
                got = logits.of(self.shell, case.x)
                got = got.softmax(-1, dtype=torch.float32) if softmax else got
            return got.dtype == own.dtype and torch.equal(got, own)

        for softmax in (False, True) if place == 0 else (False,):
            for logits in self._products():
                with contextlib.suppress(RuntimeError):  # it cannot take what the router can
                    if all(same(logits, softmax, *pair) for pair in expected):
                        return logits, Returns.SOFTMAX_FIRST if softmax else returns
        raise Unsupported("its logits are not a plain product of the hidden states and its weight")

    def _products(self) -> Iterator[Logits]:
        holder, has_bias = self.roles.holder, ".".join((*self.roles.holder, "bias")) in self.weights
        floats = {v for v in self.read.values() if type(v) is float and v}
        endings = [{}, *({ending: v} for ending in ("factor", "cap") for v in floats)]
        choices: dict[str, Iterable[Any]] = {
            "calls_holder": (True, False) if holder else (False,),
            "cast": Cast,
            "bias": (True, False) if has_bias else (False,),
            "autocast": (True, False),
            "widen": (False, True),
            "flatten": (False, True),
        }
        for ending, values in itertools.product(endings, itertools.product(*choices.values())):
            fields = dict(zip(choices, values, strict=True)) | ending
            yield Logits(holder, normed=self.roles.normed, **fields)

    def _choices(self, logits: Logits, returns: Returns, top_k: int) -> Iterator[RouterForm]:
        roles, rule = self.roles, RoutingRule(top_k)
        own = {path[-1]: value for path, value in self.read.items()}
        if own.get("num_group") and (method := own.get("topk_method")) != "greedy":
            groups, kept = own["num_group"], own["topk_group"]
            score = "max" if method == "group_limited_greedy" else "top2"
            rule = rule._replace(groups=groups, top_groups=kept, group_score=score)
        numbers = [value for value in own.values() if type(value) in (int, float)]
        scales = [own.get("routed_scaling_factor", 1.0), *numbers, 1.0, 1 / top_k]
        given = (True, False) if roles.bias_given else (False,)
        options = itertools.product(dict.fromkeys(scales), SCORINGS, (True, False), given)
        for scale, scoring, normalize, bias_given in options:
            rule = rule._replace(scoring=scoring, normalize=normalize, scale=float(scale))
            parts = roles.bias, bias_given, roles.table, roles.factors
            yield RouterForm((), logits, returns, rule, *parts)

    def _same_choice(self, form: RouterForm, logits: Tensor, ids: Tensor, gates: Tensor) -> bool:
        def spread(ids: Tensor, gates: Tensor) -> Tensor:
            return torch.full_like(logits, torch.nan).scatter(1, ids.long(), gates.to(logits.dtype))

        given = (*self._second_argument(self.x), None)[0]
        got, expected = spread(*form.choose(self.shell, logits, given)), spread(ids, gates)
        bare = form._replace(rule=form.rule._replace(normalize=False, scale=1.0), factors=())
        total = bare.choose(self.shell, logits, given)[1].sum(1, keepdim=True)
        slack = 1e-4 + (_GUARD / total if form.rule.normalize else 0)
        close = (got - expected).abs() <= slack * got.abs() + 1e-7
        same = (close | (got.isnan() & expected.isnan())).all(1)
        if not form.table:
            # With the experts in reverse, a tie goes the other way. Such rows prove nothing.
            bias = form.choice_bias(self.shell, given)
            flipped = None if bias is None else bias.flip(0)
            mirrored = spread(*route(logits.flip(1), bias=flipped, **form.rule._asdict()))
            same = same[(got.isnan() == mirrored.flip(1).isnan()).all(1)]
        return len(same) > 0 and bool(same.all())


def _watched(shell: Any, read: dict[Path, Any]) -> Any:
    """Make a shell note in `read` each setting that is read from it or from its config."""
    settings, config = dict(vars(shell)), vars(shell).get("config")

    class Config:
        def __getattr__(self, name: str) -> Any:
            value = read["config", name] = getattr(config, name)
            if not isinstance(value, PLAIN):
                raise Unsupported(f"it reads config.{name}, in which a change would go unseen")
            return value

    class Watched(type(shell)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name == "config" and config is not None:
                return Config()
            if name in settings and isinstance(settings[name], PLAIN):
                read[(name,)] = settings[name]
            return super().__getattribute__(name)

    shell.__class__ = Watched
    return shell
