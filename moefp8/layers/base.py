"""What the modules with FP8 weights have in common."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moefp8 import kernels
from moefp8.core import checks
from moefp8.reference import FP8

MERGE_FIRST = (
    "Merge the adapter into the BF16 model, and then swap its experts: "
    "moefp8.replace_experts(PeftModel.from_pretrained(bf16_model, adapter).merge_and_unload())"
)
_SAME_WIDTH = {FP8: torch.uint8, torch.uint8: torch.uint8, torch.float32: torch.int32}


def frozen(tensor: Tensor | None) -> Any:
    """A parameter on the same memory, unless it is an FP8 weight that the kernels cannot read."""
    if tensor is None:
        return None
    return nn.Parameter(_readable(tensor.detach()), requires_grad=False)


def _readable(tensor: Tensor) -> Tensor:
    return kernels.addressable(tensor) if tensor.is_cuda and tensor.dtype == FP8 else tensor


class FP8Module(nn.Module):
    """Follows `.to(device)`, but keeps the tensors named in `exact` out of `.to(dtype)`."""

    exact: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {id(getattr(self, name)) for name in self.exact}

        def keep_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact or tensor.dtype not in _SAME_WIDTH:
                return fn(tensor)
            # Casts leave integers alone.
            bits = tensor.detach().view(_SAME_WIDTH[tensor.dtype])
            moved = fn(bits)
            if moved.dtype != bits.dtype:
                moved = bits.to(moved.device)
            return _readable(moved.view(tensor.dtype))

        return super()._apply(keep_dtype, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self.exact:
            own, given = getattr(self, name), state.get(prefix + name)
            if own is None or given is None:
                continue
            if own.dtype == FP8:  # a cast would pair the values with scales that are not theirs
                checks.tensor(prefix + name, given, (FP8,))
            elif own.dtype == torch.float32:  # `assign=True` would keep the given dtype
                state[prefix + name] = checks.tensor(prefix + name, given, checks.FLOATS).float()
        super()._load_from_state_dict(state, prefix, *args)
        self._pad_weights()

    def __getstate__(self) -> dict[str, Any]:
        """FP8 weights travel as bytes, since `pickle.loads` cannot rebuild an FP8 tensor."""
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

    def _pad_weights(self) -> None:
        for weight in self.parameters(recurse=False):
            if (readable := _readable(weight)) is not weight:
                weight.data = readable
