"""The expert layer, on weights of any format."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from moefp8 import offload, ops, reference
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.experts import Experts, GateFunction, Norm, is_fusable, parts_of
from moefp8.core.formats import BLOCK_FP8, PRECISIONS, Format, FP8Tensor, Weight
from moefp8.layers import placing, unfused
from moefp8.layers.base import FP8Module, check_stored, frozen

WEIGHTS = ("gate_up_proj", "down_proj")


def _names(own: Format) -> tuple[str, ...]:
    return tuple(name for leaf in WEIGHTS for name in own.names(leaf))


class QuantizedExperts(FP8Module):
    """E feed-forward experts. `gate_up` and `down` are weight records of one format.

    They stand for [E, 2I, H], with the gate's rows first, and for [E, H, I]. Gate and up never
    share a scale. The tensors are kept with no copy, but that on a GPU, those of the rows' own
    scales move into column-major storage. Messages about their values start with `name`.

    With `precision="fp8"`, activations are quantised and FP8 tensor cores multiply. With "bf16"
    they are not, and weights are used to BF16's own rounding. None is the format's own
    `precision` on a GPU that has FP8, and otherwise "bf16".

    `activation` replaces `silu(gate) * up`. An `Activation` is fused, and if it has no gate,
    gate_up holds the up rows alone. Any other function of float32 (gate, up) rows [N, I] runs
    between the GEMM kernels.

    `gate_up_bias` is [E, 2I] and `down_bias` [E, H]. With `norm_weight`, [E, H] or [H], an expert's
    result y becomes `rms(y) * norm_weight`, or with `norm_first` `rms(y * (1 + norm_weight))`.

    With `batch_invariant`, the bits of a token's result depend only on its input, ids and gates.
    The kernels give that anyway. The PyTorch path takes longer for it.

    Where no kernel reads `format`, the parameters are converted to FP8, with a warning. `weights`
    and `state_dict` still give the format's own tensors, from host memory.

    They also give all the experts when the parameters are only the slots of an offloading `cache`.
    """

    classes: ClassVar[dict[Format, Any]] = {}  # the subclasses that are for one format
    format: Format
    exact = _names(BLOCK_FP8)
    cache: offload.Cache | None = None
    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None
    norm_weight: Tensor | None

    def __init__(
        self,
        gate_up: Weight,
        down: Weight,
        *,
        precision: str | None = None,
        activation: GateFunction | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-6,
        norm_first: bool = False,
        batch_invariant: bool = False,
        name: str = "",
    ) -> None:
        super().__init__()
        if activation is not None and not callable(activation):
            raise TypeError(f"activation must be a function of (gate, up), got {activation!r}")
        self.activation, self.batch_invariant, self.name = activation, batch_invariant, name
        if precision is not None:
            checks.choice("precision", precision, PRECISIONS)
        sizes = _check_weights(gate_up, down, activation)
        _check_vectors(sizes[0], gate_up.data, down.data, gate_up_bias, down_bias, norm_weight)
        checks.number("norm_eps", norm_eps)
        if not norm_eps >= 0:
            raise ValueError(f"norm_eps must be at least 0, got {norm_eps}")
        checks.flag("norm_first", norm_first)
        checks.flag("batch_invariant", batch_invariant)
        self.num_experts, self.hidden_size, self.intermediate_size = sizes
        self.format, self.exact = down.format, _names(down.format)
        self.precision = precision
        self._originals: dict[str, Tensor] = {}  # while the parameters are converted
        self._hold((gate_up, down))
        self.register_parameter("gate_up_proj_bias", frozen(gate_up_bias))
        self.register_parameter("down_proj_bias", frozen(down_bias))
        self.register_parameter("norm_weight", frozen(norm_weight))
        self.norm_eps, self.norm_first = float(norm_eps), norm_first
        self.settle()

    def __init_subclass__(cls) -> None:
        if "format" in vars(cls):
            cls.classes.setdefault(cls.format, cls)

    @staticmethod
    def of(gate_up: Weight, down: Weight, **options: Any) -> "QuantizedExperts":
        """The same layer as an instance of its format's own class, if there is one."""
        if own := QuantizedExperts.classes.get(down.format):
            return own(*gate_up, *down, **options)
        return QuantizedExperts(gate_up, down, **options)

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor, out: Tensor | None = None) -> Tensor:
        """Sum, for each token of x [..., H], its experts `ids` [..., top_k] times their `gates`.

        An id outside [0, E) adds nothing. The result goes into `out`, if given, which may be x.
        """
        layer = self.as_record()
        checks.routed_tokens(x, ids, gates, self.hidden_size, layer.down.data.device)
        if out is not None:
            checks.output("out", out, x.shape, x.device)
        rows, target = x, out
        if x.dim() != 2:
            rows = x.reshape(-1, self.hidden_size)
            ids = ids.reshape(rows.shape[0], ids.shape[-1])
            gates = gates.reshape(ids.shape)
            target = out.view(rows.shape) if out is not None and out.is_contiguous() else None
        if is_fusable(layer.activation):
            y = inference_only(ops.experts, rows, ids, gates, layer, target)
        else:
            y = inference_only(_unfused, rows, ids, gates, layer, *self.parameters())
        if out is None:
            return y if rows is x else y.view(x.shape)
        return out if y is target else out.copy_(y.view(x.shape))

    @property
    def fused(self) -> bool:
        """True unless `activation` is a callable other than an `Activation`."""
        return is_fusable(self.activation)

    def is_fused(self) -> bool:
        return self.fused

    def _held_format(self) -> Format:
        return BLOCK_FP8 if self._originals else self.format

    def _hold(self, weights: Sequence[Weight]) -> None:
        for leaf, weight in zip(WEIGHTS, weights, strict=True):
            for name, tensor in zip(weight.format.names(leaf), weight, strict=False):
                self.register_parameter(name, frozen(tensor))

    def weights(self) -> list[Weight]:
        """Gate/up and down, in `format`."""
        own, names = self._stored(), map(self.format.names, WEIGHTS)
        return [self.format.record(*(own[name].detach() for name in each)) for each in names]

    def _stored(self) -> dict[str, Any]:
        """The format's own tensors of all experts, by name."""
        if self._originals or self.cache is None:
            return self._originals or self._parameters
        return dict(zip(self.exact, self.cache.whole, strict=True))

    def use(self, cache: offload.Cache) -> None:
        """Make the weights its slots. The parameters stay, so that their holders let go too."""
        self.cache, own = cache, self._parameters
        slots = cache.layout.tensors(cache.slots)
        for name, tensor in zip(_names(cache.layout.format), slots, strict=True):
            if (held := own[name]) is None:
                own[name] = frozen(tensor)
            else:
                held.data = tensor
        self._usual_precision = self._usual_on(cache.slots.device)

    def options(self) -> dict[str, Any]:
        """The keyword arguments that, with `weights`, build this layer again."""
        plain: tuple[str, ...] = (
            "activation",
            "norm_weight",
            "norm_eps",
            "norm_first",
            "batch_invariant",
            "name",
        )
        plain += ("precision",)
        biases = {"gate_up_bias": self.gate_up_proj_bias, "down_bias": self.down_proj_bias}
        return {name: getattr(self, name) for name in plain} | biases

    def as_record(self) -> Experts:
        """The parameters and settings as they are now."""
        own: Any = self._parameters  # attribute look-ups on a Module cost a microsecond each
        held = self._held_format()
        codes, scales, *more = held.fields
        data, scale = own["down_proj"], own["down_proj_scale_inv"]
        first, first_scale = own["gate_up_proj"], own["gate_up_proj_scale_inv"]
        gate_up = held.record(first, first_scale, *[own["gate_up_proj" + f.suffix] for f in more])
        down = held.record(data, scale, *[own["down_proj" + f.suffix] for f in more])
        # Code that assigns to each parameter's `data`, or to `activation`, gets round all checks.
        if not (
            first.dtype == data.dtype == codes.dtype
            and first_scale.dtype == scale.dtype == scales.dtype
            and first.device == first_scale.device == scale.device == data.device
            and first.size(1) == parts_of(self.activation) * self.intermediate_size
        ) or any(
            t.dtype != field.dtype or t.device != data.device
            for i, field in enumerate(more, 2)
            for t in (gate_up[i], down[i])
        ):
            _check_weights(gate_up, down, self.activation, held)
        gate_up_bias, down_bias = own["gate_up_proj_bias"], own["down_proj_bias"]
        norm_weight = own["norm_weight"]
        if not (gate_up_bias is down_bias is norm_weight is None):
            _check_vectors(self.num_experts, first, data, gate_up_bias, down_bias, norm_weight)
        norm = None if norm_weight is None else Norm(norm_weight, self.norm_eps, self.norm_first)
        rest = self.batch_invariant, norm, self.precision or self._usual_precision
        offloaded = 0 if self.cache is None else self.num_experts
        return Experts(gate_up, down, self.activation, gate_up_bias, down_bias, *rest, offloaded)

    def precision_on(self, device: torch.device) -> str:
        """`precision`, or what None stands for there."""
        return self.precision or self._usual_on(device)

    def _usual_on(self, device: torch.device) -> str:
        return self.format.precision if placing.has_fp8(device) else "bf16"

    def settle(self) -> None:
        """Check the scales' values and lay the weights out. For code that assigns parameters."""
        if not self._originals and self._has_values():
            for label, weight in zip(self._labels(), self.weights(), strict=True):
                self.format.review(weight, label)
        self._lay_out()

    def overwrite(self, leaf: str, first: int, weight: Weight) -> None:
        """Copy `weight`, in `format`, over that of the experts from `first` on. Nothing moves."""

        def put(own: Any, new: Weight) -> None:
            for name, tensor in zip(new.format.names(leaf), new, strict=False):
                own[name][first : first + len(tensor)].copy_(tensor)

        which = WEIGHTS.index(leaf)
        label, parts = self._labels()[which], (parts_of(self.activation), 1)[which]
        if self._originals:
            put(self._originals, weight)
            weight = placing.in_fp8(weight, parts, label)
        else:
            self.format.review(weight, label)
        if self.cache is None:
            put(self._parameters, weight)
        else:
            self.cache.write(which, first, weight)

    def _has_values(self) -> bool:
        return not any(getattr(self, name).is_meta for name in _names(self._held_format()))

    def _labels(self) -> list[str]:
        return [f"{self.name}.{leaf}" if self.name else leaf for leaf in WEIGHTS]

    def why_widened(self, device: torch.device) -> str | None:
        """The reason that the layer would hold its weights in FP8 there, in more memory."""
        return placing.why_widened(self.format, self.precision_on(device), self.fused, device)

    def _lay_out(self) -> None:
        own: Any = self._parameters
        if self.cache is not None:
            return self.use(self.cache)
        self._usual_precision = self._usual_on(self.down_proj.device)
        if not self._has_values():
            return
        if not self._originals and (reason := self.why_widened(self.down_proj.device)):
            weights, parts = self.weights(), (parts_of(self.activation), 1)
            wide = placing.widened(type(self).__name__, reason, weights, parts, self._labels())
            self._originals = {name: own[name].detach().cpu() for name in self.exact}
            own.update(dict.fromkeys(self._originals))
            self._hold(wide)
        held = self._held_format()
        for names in map(held.names, WEIGHTS):
            laid_out = placing.laid_out(held.record(*(own[name].data for name in names)))
            for name, tensor in zip(names, laid_out, strict=False):
                own[name].data = tensor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        cache = self.cache
        if cache and (device := fn(cache.slots[:0]).device) != cache.slots.device:
            widened = not self._originals and self.why_widened(device)
            if widened or device.type not in ("cpu", "cuda"):
                reason = f": there they would be held in FP8, because {widened}" * bool(widened)
                raise ValueError(f"offloaded experts cannot move to {device}{reason}")
            cache.move(device)
            self.use(cache)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self.cache and not self._originals:
            state.update({prefix + key: whole for key, whole in self._stored().items()})
        elif self.format != BLOCK_FP8 and self.down_proj is not None:  # it is, while loading
            for key in self.exact:
                own = self._originals[key] if self._originals else state[prefix + key]
                state[prefix + key] = own.contiguous()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        given = [key for key in self.exact if prefix + key in state]
        if given and self.cache:
            return self._load_offloaded(self.cache, state, prefix, *args)
        if given and self._originals:
            for key in given:
                check_stored(prefix + key, state[prefix + key], self._originals[key].dtype)
            device = self.down_proj.device
            self._parameters.update({k: frozen(t.to(device)) for k, t in self._originals.items()})
            self._originals = {}
        super()._load_from_state_dict(state, prefix, *args)

    def _load_offloaded(self, cache: offload.Cache, *args: Any) -> None:
        """Into a copy of the whole layer on the CPU, which is then written back."""
        if self._originals:
            raise ValueError("load a state dict before offloading experts that are held in FP8")
        whole = [
            self.format.record(*(t[:] for t in self.format.tensors(w))) for w in self.weights()
        ]
        slots = dict(self._parameters)
        try:
            self.cache = None
            self._hold(whole)
            self._load_from_state_dict(*args)
            cache.write_all(self.weights())
        finally:
            self._parameters.update({name: slots[name] for name in self.exact})
            self.use(cache)

    def __getstate__(self) -> dict[str, Any]:
        as_bytes = {name: t.contiguous().view(torch.uint8) for name, t in self._originals.items()}
        state = super().__getstate__() | {"_originals": as_bytes}
        if self.cache:  # it makes its slots anew
            state["_parameters"] |= dict.fromkeys(_names(self._held_format()))
            state["_fp8_names"] = []
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of earlier versions lack some of these."""
        if originals := state.get("_originals"):
            fields = (state.get("format") or self.format).fields * len(WEIGHTS)
            for name, field in zip(originals, fields, strict=True):
                originals[name] = originals[name].view(field.dtype)
        state["_parameters"].setdefault("norm_weight", None)
        defaults = {"norm_eps": 1e-6, "norm_first": False, "name": "", "_originals": {}}
        defaults["precision"] = None
        super().__setstate__(defaults | state)

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size})"
        sizes += f", {self.format.name}" * (type(self) is QuantizedExperts)
        return f"{sizes}, {self.activation}" if self.fused and self.activation else sizes


def quantized(
    target: Format, gate_up: Tensor, down: Tensor, activation: GateFunction | None
) -> tuple[Weight, Weight]:
    """From floats [E, 2I, H], gate rows first, and [E, H, I]."""
    experts, hidden, inter = checks.tensor("down", down, checks.FLOATS, ("E", "H", "I")).shape
    parts = parts_of(activation)
    checks.tensor("gate_up", gate_up, checks.FLOATS, (experts, parts * inter, hidden), down.device)
    _check_sizes(target, experts, hidden, inter)
    return target.quantize(gate_up, parts), target.quantize(down)


def _check_weights(
    gate_up: Weight, down: Weight, activation: GateFunction | None, held: Format | None = None
) -> tuple[int, int, int]:
    """Return (E, H, I)."""
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, tuple) or not hasattr(type(weight), "format"):
            raise TypeError(
                f"{name} must be a weight record, such as an FP8Tensor, got {type(weight).__name__}"
            )
    held, parts = held or down.format, parts_of(activation)
    experts, hidden, inter = held.checked("down", down, ("E", "H", "I"))
    _check_sizes(held, experts, hidden, inter)
    if type(gate_up) is not type(down):
        raise TypeError(f"gate_up must be in {held.title} like down, got {gate_up.format.title}")
    held.checked("gate_up", gate_up, (experts, parts * inter, hidden), down.data.device, parts)
    return experts, hidden, inter


def _check_sizes(held: Format, *sizes: int) -> None:
    if 0 in sizes or sizes[1] % held.multiple or sizes[2] % held.multiple:
        multiples = f" and with H and I multiples of {held.multiple}" * (held.multiple > 1)
        verb = "stand for" if multiples else "have shape"
        raise ValueError(f"down must {verb} [E, H, I], all above 0{multiples}, got {list(sizes)}")


def _check_vectors(
    experts: int,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    norm_weight: Tensor | None,
) -> None:
    """The kernels read these by address alone."""
    inner, outer = (experts, gate_up.shape[1]), (experts, down.shape[1])
    if gate_up_bias is not None:
        checks.tensor("gate_up_bias", gate_up_bias, checks.FLOATS, inner, down.device)
    if down_bias is not None:
        checks.tensor("down_bias", down_bias, checks.FLOATS, outer, down.device)
    if norm_weight is not None:
        shape = outer[1:] if getattr(norm_weight, "ndim", None) == 1 else outer
        checks.tensor("norm_weight", norm_weight, checks.FLOATS, shape, down.device)


# No operation of torch.library can take a function.
_offloaded = torch._disable_dynamo(offload.experts)


def _unfused(x: Tensor, ids: Tensor, gates: Tensor, layer: Experts, *tracked: Tensor) -> Tensor:
    """`tracked` has the activation's own parameters, which a backward pass would ask about."""
    if layer.offloaded:
        return _offloaded(x, ids, gates, layer, _unfused)
    if x.is_meta and (layer.format != BLOCK_FP8 or layer.precision == "bf16"):
        return torch.empty_like(x)  # weights without values are not yet in FP8
    if layer.precision == "bf16":
        if x.is_cuda:
            warnings.warn(
                'moefp8 takes its slow PyTorch path: with precision="bf16", the kernels need an '
                "activation that is a moefp8.Activation",
                stacklevel=1,
            )
        return reference.experts(x, ids, gates, layer)
    if layer.format != BLOCK_FP8:
        raise TypeError(
            f"activation {layer.activation!r} is no moefp8.Activation, and so needs the "
            f"{layer.format.title} weights in FP8: call settle() after assigning it"
        )
    return unfused.contiguous(layer, FP8Tensor(*ops.quantize(x)), ids, gates).to(x.dtype)
