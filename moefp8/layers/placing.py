"""How a layer's weights are held on a device."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from moefp8 import kernels, offload
from moefp8.core.experts import GateFunction, is_fusable, parts_of
from moefp8.core.formats import BLOCK_FP8, FORMATS, Format, Weight
from moefp8.layers.base import FP8Module, check_stored, frozen

WEIGHTS = ("gate_up_proj", "down_proj")


def names_of(own: Format) -> tuple[str, ...]:
    return tuple(name for leaf in WEIGHTS for name in own.names(leaf))


def laid_out(weight: Weight) -> Weight:
    """As the kernels read it, if they run where it is."""
    device = weight.data.device
    runs = device.type == "cuda" and not kernels.why_not(device, "bf16")
    return kernels.addressable_weight(weight) if runs else weight


def usual_precision(own: Format, fused: bool, device: torch.device) -> str:
    """What `precision=None` stands for. The meta device stands for a Hopper GPU."""
    if device.type == "meta":
        return own.precision
    if kernels.why_not(device, "bf16"):
        return "bf16"
    return kernels.path(device).usual_precision(own, fused)


def why_widened(own: Format, precision: str, fused: bool, device: torch.device) -> str | None:
    """The reason that weights of this format must be converted to FP8 there, if there is one."""
    if own == BLOCK_FP8 or precision == "bf16":
        return None
    if not fused:
        return "its activation is no moefp8.Activation"
    if device.type == "cuda" and not kernels.why_not(device) and not kernels.expands(device):
        return f"only Hopper's main loop has an FP8 kernel for {own.title}"
    return None


def widened(
    owner: str, reason: str, weights: Sequence[Weight], parts: Sequence[int], labels: Sequence[str]
) -> list[Weight]:
    """Weights [E, parts * N, K] in FP8, with a warning."""
    warnings.warn(
        f"{owner} holds its weights in FP8, in twice the memory, because {reason}",
        stacklevel=1,  # so that a model's layers warn once
    )
    return [in_fp8(*each) for each in zip(weights, parts, labels, strict=True)]


def in_fp8(weight: Weight, parts: int, label: str) -> Weight:
    own = weight.format
    matrices = own.record(*(t.unflatten(1, (parts, -1)).flatten(0, 1) for t in own.tensors(weight)))
    tensors = own.to_fp8(matrices, label)
    return BLOCK_FP8.record(*(t.unflatten(0, (-1, parts)).flatten(1, 2) for t in tensors))


class HeldExperts(FP8Module):
    """The weights of `QuantizedExperts`, through moves, state dicts and pickles.

    Where no kernel reads `format`, the parameters are converted to FP8, with a warning. `weights`
    and `state_dict` still give the format's own tensors, from host memory.

    They also give all the experts when the parameters are only the slots of an offloading `cache`.
    """

    format: Format
    exact = names_of(BLOCK_FP8)
    cache: offload.Cache | None = None
    gate_up_proj: Tensor
    down_proj: Tensor
    activation: GateFunction | None
    precision: str | None
    name: str
    _originals: dict[str, Tensor]  # while the parameters are converted

    @property
    def fused(self) -> bool:
        """True unless `activation` is a callable other than an `Activation`."""
        return is_fusable(self.activation)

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
        for name, tensor in zip(names_of(cache.layout.format), slots, strict=True):
            if (held := own[name]) is None:
                own[name] = frozen(tensor)
            else:
                held.data = tensor
        self._usual_precision = self._usual_on(cache.slots.device)

    def precision_on(self, device: torch.device) -> str:
        """`precision`, or what None stands for there."""
        return self.precision or self._usual_on(device)

    def _usual_on(self, device: torch.device) -> str:
        return usual_precision(self.format, self.fused, device)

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
            weight = in_fp8(weight, parts, label)
        else:
            self.format.review(weight, label)
        if self.cache is None:
            put(self._parameters, weight)
        else:
            self.cache.write(which, first, weight)

    def _has_values(self) -> bool:
        return not any(getattr(self, name).is_meta for name in names_of(self._held_format()))

    def _labels(self) -> list[str]:
        return [f"{self.name}.{leaf}" if self.name else leaf for leaf in WEIGHTS]

    def why_widened(self, device: torch.device) -> str | None:
        """The reason that the layer would hold its weights in FP8 there, in more memory."""
        return why_widened(self.format, self.precision_on(device), self.fused, device)

    def _lay_out(self) -> None:
        own: Any = self._parameters
        if self.cache is not None:
            return self.use(self.cache)
        self._usual_precision = self._usual_on(self.down_proj.device)
        if not self._has_values():
            return
        if not self._originals and (reason := self.why_widened(self.down_proj.device)):
            weights, parts = self.weights(), (parts_of(self.activation), 1)
            wide = widened(type(self).__name__, reason, weights, parts, self._labels())
            self._originals = {name: own[name].detach().cpu() for name in self.exact}
            own.update(dict.fromkeys(self._originals))
            self._hold(wide)
        held = self._held_format()
        for names in map(held.names, WEIGHTS):
            weight = laid_out(held.record(*(own[name].data for name in names)))
            for name, tensor in zip(names, weight, strict=False):
                own[name].data = tensor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        cache = self.cache
        if cache and (device := fn(cache.slots[:0]).device) != cache.slots.device:
            why = not self._originals and self.why_widened(device)
            if why or device.type not in ("cpu", "cuda"):
                reason = f": there they would be held in FP8, because {why}" * bool(why)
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
        self._check_format(state, prefix)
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

    def _check_format(self, state: dict[str, Any], prefix: str) -> None:
        """Formats differ by a tensor, such as zero points, which `strict=False` would let pass."""
        for leaf in WEIGHTS:
            own = {prefix + name for name in self.format.names(leaf)}
            spellings = [{prefix + name for name in each.names(leaf)} for each in FORMATS.values()]
            given = state.keys() & set().union(*spellings)
            if given != own and given in spellings:
                raise ValueError(
                    f"{prefix}{leaf} is in another format than this layer's {self.format.name}: "
                    f"only one of them has {min(given ^ own)}"
                )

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
            state["_parameters"] |= dict.fromkeys(names_of(self._held_format()))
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
