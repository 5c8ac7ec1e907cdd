"""The expert layer, on weights of any format."""

from typing import Any, ClassVar

from torch import Tensor

from moefp8 import ops
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.experts import (
    Experts,
    GateFunction,
    Norm,
    check_sizes,
    check_vectors,
    check_weights,
    is_fusable,
    parts_of,
)
from moefp8.core.formats import PRECISIONS, Format, Weight
from moefp8.layers import unfused
from moefp8.layers.base import frozen
from moefp8.layers.placing import HeldExperts, names_of


class QuantizedExperts(HeldExperts):
    """E feed-forward experts. `gate_up` and `down` are weight records of one format.

    They stand for [E, 2I, H], with the gate's rows first, and for [E, H, I]. Gate and up never
    share a scale. The tensors are kept with no copy, but that on a GPU, those of the rows' own
    scales move into column-major storage. Messages about their values start with `name`.

    With `precision="fp8"`, activations are quantised and FP8 tensor cores multiply. With "bf16"
    they are not, and weights are used to BF16's own rounding. None is the format's own
    `precision` on a GPU whose FP8 tensor cores can read it, and otherwise "bf16".

    `activation` replaces `silu(gate) * up`. An `Activation` is fused, and if it has no gate,
    gate_up holds the up rows alone. Any other function of float32 (gate, up) rows [N, I] runs
    between the GEMM kernels.

    `gate_up_bias` is [E, 2I] and `down_bias` [E, H]. With `norm_weight`, [E, H] or [H], an expert's
    result y becomes `rms(y) * norm_weight`, or with `norm_first` `rms(y * (1 + norm_weight))`.

    With `batch_invariant`, the bits of a token's result depend only on its input, ids and gates.
    The kernels give that anyway. The PyTorch path takes longer for it.
    """

    classes: ClassVar[dict[Format, Any]] = {}  # the subclasses that are for one format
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
        sizes = check_weights(gate_up, down, activation)
        check_vectors(sizes[0], gate_up.data, down.data, gate_up_bias, down_bias, norm_weight)
        checks.number("norm_eps", norm_eps)
        if not norm_eps >= 0:
            raise ValueError(f"norm_eps must be at least 0, got {norm_eps}")
        checks.flag("norm_first", norm_first)
        checks.flag("batch_invariant", batch_invariant)
        self.num_experts, self.hidden_size, self.intermediate_size = sizes
        self.format, self.exact = down.format, names_of(down.format)
        self.precision = precision
        self._originals = {}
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
            y = inference_only(unfused.experts, rows, ids, gates, layer, *self.parameters())
        if out is None:
            return y if rows is x else y.view(x.shape)
        return out if y is target else out.copy_(y.view(x.shape))

    def is_fused(self) -> bool:
        return self.fused

    def options(self) -> dict[str, Any]:
        """The keyword arguments that, with `weights`, build this layer again."""
        norm = "norm_weight", "norm_eps", "norm_first"
        plain = "activation", *norm, "batch_invariant", "name", "precision"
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
            check_weights(gate_up, down, self.activation, held)
        gate_up_bias, down_bias = own["gate_up_proj_bias"], own["down_proj_bias"]
        norm_weight = own["norm_weight"]
        if not (gate_up_bias is down_bias is norm_weight is None):
            check_vectors(self.num_experts, first, data, gate_up_bias, down_bias, norm_weight)
        norm = None if norm_weight is None else Norm(norm_weight, self.norm_eps, self.norm_first)
        rest = self.batch_invariant, norm, self.precision or self._usual_precision
        offloaded = 0 if self.cache is None else self.num_experts
        return Experts(gate_up, down, self.activation, gate_up_bias, down_bias, *rest, offloaded)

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
    check_sizes(target, experts, hidden, inter)
    return target.quantize(gate_up, parts), target.quantize(down)
