"""What the modules with quantised weights have in common."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moefp8.core import checks
from moefp8.layers.adapters import Guarded
from moefp8.layers.saving import Unsavable
from moefp8.reference import FP8

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by their size


def frozen(tensor: Tensor | None) -> Any:
    """A parameter on the same memory."""
    return None if tensor is None else nn.Parameter(tensor.detach(), requires_grad=False)


def check_stored(name: str, given: Any, dtype: torch.dtype) -> None:
    """For a state dict's codes or scales. A cast would pair values with scales not their own."""
    try:
        checks.tensor(name, given, (dtype,))
    except TypeError as error:
        if getattr(given, "dtype", None) not in checks.FLOATS:
            raise
        raise TypeError(f"{error}. {checks.USE_UPDATE}") from None


class FP8Module(Guarded, Unsavable):
    """Follows `.to(device)`, but keeps the tensors named in `exact` out of `.to(dtype)`."""

    exact: tuple[str, ...] = ()

    def _is_kept(self, tensor: Tensor) -> bool:
        """For one of `exact`."""
        return tensor.element_size() in _INTEGERS

    def _lay_out(self) -> None:
        """Move weights that the kernels could not read where they are."""

    def settle(self) -> None:
        """For code that assigns parameters."""
        self._lay_out()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {id(getattr(self, name)) for name in self.exact}

        def keep_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact or not self._is_kept(tensor):
                return fn(tensor)
            # Casts leave integers alone.
            bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
            moved = fn(bits)
            if moved.dtype != bits.dtype:
                moved = bits.to(moved.device)
            return moved.view(tensor.dtype)

        has_values = not any(t.is_meta for t in self.parameters(recurse=False))
        super()._apply(keep_dtype, recurse)
        if has_values:
            self._lay_out()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self.exact:
            own, given = getattr(self, name), state.get(prefix + name)
            if own is None or given is None or not self._is_kept(own):
                continue
            if own.dtype == torch.float32:  # `assign=True` would keep the given dtype
                state[prefix + name] = checks.tensor(prefix + name, given, checks.FLOATS).float()
            else:
                check_stored(prefix + name, given, own.dtype)
        super()._load_from_state_dict(state, prefix, *args)
        if any(prefix + name in state for name in self.exact):
            self.settle()

    def __getstate__(self) -> dict[str, Any]:
        """FP8 tensors travel as bytes, since `pickle.loads` cannot rebuild them."""
        state = super().__getstate__()
        own = state["_parameters"]
        fp8 = [name for name, t in own.items() if t is not None and t.dtype == FP8]
        as_bytes = {name: own[name].detach().view(torch.uint8) for name in fp8}
        return {**state, "_parameters": {**own, **as_bytes}, "_fp8_names": fp8}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = state["_parameters"]
        for name in state.pop("_fp8_names"):
            own[name] = frozen(own[name].view(FP8))
        super().__setstate__(state)
        self._lay_out()
