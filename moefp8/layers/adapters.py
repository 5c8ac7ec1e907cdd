"""What PEFT may wrap. It takes FP8 values for a weight's own, and would miss their scales.

PEFT has no hook, and one of torch's would run for every module of the process. But each of its
layers asks what it wraps for a `base_layer`, or copies it. So our modules then look who is calling.
"""

import inspect
from typing import Any, NoReturn

import torch
from torch import nn

from moefp8.core.checks import MERGE_FIRST


class Guarded(nn.Module):
    @property
    def base_layer(self) -> NoReturn:
        _check_callers(self)
        raise AttributeError("base_layer")

    def __getstate__(self) -> dict[str, Any]:
        _check_callers(self)
        return super().__getstate__()


def _check_callers(module: nn.Module) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if all(weight.element_size() > 1 for weight in module.parameters(recurse=False)):
        return
    frame, callers = inspect.currentframe(), []
    while frame and (frame := frame.f_back):
        if frame.f_globals.get("__name__", "").startswith("peft."):
            caller = frame.f_locals.get("self")
            if isinstance(caller, nn.Module) and type(caller).__module__.startswith("peft."):
                callers.append((caller, frame.f_code.co_name))
    for wrapper, method in reversed(callers):
        _check_wrapper(wrapper, method, module)


def _check_wrapper(wrapper: Any, method: str, module: nn.Module) -> None:
    children = vars(wrapper).get("_modules", {})
    if (whole := children.get("original_module")) is not None and module in whole.modules():
        raise ValueError(
            f"a PEFT adapter's modules_to_save cannot name a {type(whole).__name__} with FP8 "
            f"weights. {MERGE_FIRST}"
        )
    if children.get("base_layer") is not module:
        return
    if not isinstance(module, nn.Linear):
        raise ValueError(f"a PEFT adapter cannot target FP8 experts. {MERGE_FIRST}")
    from moefp8.layers import lora  # it imports PEFT, which moefp8 does not depend on

    lora.restrict(wrapper)
    if method == "merge":  # our layer was put beneath the adapter, whose own merge has now begun
        wrapper.merge()
