"""Argument checks. Each error names the argument, what came and what is needed."""

from collections.abc import Sequence

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
IDS = (torch.int32, torch.int64)
GATES = (*FLOATS, torch.float64)
USE_UPDATE = "moefp8.update_weights(model, tensors) quantises a plain model's floats into place"
MERGE_FIRST = (
    "Merge the adapter into the BF16 model, and then swap its experts: "
    "moefp8.replace_experts(PeftModel.from_pretrained(bf16_model, adapter).merge_and_unload())"
)


def tensor(
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """In `shape`, a string names an axis of any size, and a leading "..." any further axes."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(
            f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}"
        )
    if shape is not None and not _fits(value.shape, shape):
        needed = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{needed}], got {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {value.device}")
    return value


def _fits(actual: Sequence[int], shape: Sequence[int | str]) -> bool:
    if shape and isinstance(shape[0], str) and shape[0] == "...":
        shape = shape[1:]
        actual = actual[max(0, len(actual) - len(shape)) :]
    if len(actual) != len(shape):
        return False
    for got, want in zip(actual, shape, strict=True):
        if not isinstance(want, str) and got != want:
            return False
    return True


def routed_tokens(x: Tensor, ids: Tensor, gates: Tensor, hidden: int, device: torch.device) -> None:
    """The arguments of an expert layer."""
    # Decoding is bound by host time, so the usual case is accepted without the general checks.
    if (
        type(x) is type(ids) is type(gates) is Tensor
        and x.dtype in FLOATS
        and ids.dtype in IDS
        and gates.dtype in GATES
        and x.device == ids.device == gates.device == device
        and len(shape := ids.shape) == 2
        and x.shape == (shape[0], hidden)
        and gates.shape == shape
    ):
        return
    tensor("x", x, FLOATS, ("...", hidden), device)
    tensor("ids", ids, IDS, (*x.shape[:-1], "top_k"), device)
    tensor("gates", gates, GATES, ids.shape, device)


def output(name: str, value: object, shape: Sequence[int], device: torch.device) -> Tensor:
    """A float tensor to write to, in which no two elements share their memory."""
    out = tensor(name, value, FLOATS, shape, device)
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} must not require a gradient: moefp8 is for inference only")
    if not out.is_contiguous():
        axes = [
            (stride, size) for stride, size in zip(out.stride(), shape, strict=True) if size > 1
        ]
        for i, (stride, _) in enumerate(axes):
            inner = [s * (size - 1) for j, (s, size) in enumerate(axes) if j != i and s <= stride]
            if stride <= sum(inner):
                raise ValueError(f"{name} must not overlap itself, got strides {out.stride()}")
    return out


def integer(name: str, value: object, least: int, most: int | None = None) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least or (most is not None and value > most):
        needed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {needed}, got {value}")


def number(name: str, value: object) -> None:
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def choice(name: str, value: object, options: Sequence[str]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, got {value!r}")
