"""Taking tensors for a layer that holds some under the model's names, in another order.

The layer has its outputs in rows, with the gate's before the up's. A model may hold its weights
turned round, and gpt-oss alternates gate and up. No shape shows that in a bias or a square weight.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from moefp8.checkpoint.weights import Packing
from moefp8.core.checks import USE_UPDATE
from moefp8.core.formats import SCALE_SUFFIX

_MARK = "_moefp8_layer_order"  # on the tensors that `state_dict` hands out
_NEARER = 4  # a bias in the wrong order is as far from the present one as a random one is


def gate_first(bias: Tensor) -> Tensor:
    """A bias [E, 2I] in which gate and up alternate, as the layer holds it."""
    return torch.cat((bias[:, ::2], bias[:, 1::2]), 1)


@dataclasses.dataclass
class Rearranged:
    """The tensors of a layer that its model has under the same names, in another order."""

    weights: dict[str, Packing]  # as the model holds them
    bias: str | None  # in which the model alternates gate and up

    def guard(self, layer: nn.Module) -> None:
        if self.weights or self.bias:
            layer.register_state_dict_post_hook(_mark)
            layer.register_load_state_dict_pre_hook(self)

    def __call__(self, layer: Any, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Put each tensor in the layer's order, or keep it out and report it to PyTorch."""
        held, errors = dict(layer.named_parameters(recurse=False)), args[-1]
        unmarked = {
            name: given
            for name, own in held.items()
            if isinstance(given := state.get(prefix + name), Tensor)
            and given.shape == own.shape
            and not (given.is_meta or is_marked(given))
        }
        # Only the layer's own weights all have its shapes, and their bias was saved with them.
        whole = unmarked.keys() >= set(layer.exact)
        for name, given in unmarked.items():
            if name == self.bias:
                ordered = ordered_bias(given, held[name], given if whole else None)
            elif not whole and self._fits_both(name, given) and not _same(given, held[name]):
                ordered = None
            else:
                continue
            state[prefix + name] = held[name] if ordered is None else ordered
            if ordered is None:
                errors.append(
                    f"{prefix}{name} is ambiguous: moefp8's layer holds it in another order than "
                    "transformers' model does, and it could be in either. Load the layer's own "
                    f"tensors with all of its weights. {USE_UPDATE}"
                )

    def _fits_both(self, name: str, given: Tensor) -> bool:
        packing = self.weights.get(name.removesuffix(SCALE_SUFFIX))
        return packing is not None and (not packing.transposed or given.shape == given.mT.shape)


def _mark(layer: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for name, _ in layer.named_parameters(recurse=False):
        setattr(state[prefix + name], _MARK, True)


def is_marked(given: Tensor) -> bool:
    """Whether it comes straight from a layer's `state_dict`."""
    return hasattr(given, _MARK)


def _same(given: Tensor, own: Tensor) -> bool:
    return not own.is_meta and all(
        a.to(b.device).float().equal(b.float()) for a, b in zip(given, own, strict=True)
    )


@torch.no_grad()
def ordered_bias(given: Tensor, own: Tensor, otherwise: Tensor | None) -> Tensor | None:
    """In the layer's order. A tuned bias stays near the present one, which tells its own."""
    reordered = gate_first(given)
    if not own.is_meta:
        as_is, other = ((t.to(own.device).float() - own).norm() for t in (given, reordered))
        if _NEARER * min(as_is, other) < max(as_is, other):
            return given if as_is < other else reordered
    return given if given.equal(reordered) else otherwise
