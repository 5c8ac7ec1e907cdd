"""What PEFT may wrap. It takes FP8 values for a weight's own, and would miss their scales."""

from torch import nn

from moefp8.layers.base import MERGE_FIRST
from moefp8.layers.experts import FP8Experts
from moefp8.layers.linear import FP8Linear


def _check_wrapper(wrapper: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT has no hook of its own, but each of its layers begins by taking what it wraps."""
    if child is None or not type(wrapper).__module__.startswith("peft."):
        return
    if name == "original_module":
        if any(isinstance(part, FP8Experts | FP8Linear) for part in child.modules()):
            raise ValueError(
                f"a PEFT adapter's modules_to_save cannot name a {type(child).__name__} with FP8 "
                f"weights. {MERGE_FIRST}"
            )
    elif name == "base_layer" and isinstance(child, FP8Experts):
        raise ValueError(f"a PEFT adapter cannot target FP8 experts. {MERGE_FIRST}")
    elif name == "base_layer" and isinstance(child, FP8Linear):
        from moefp8.layers import lora  # it imports PEFT, which moefp8 does not depend on

        lora.restrict(wrapper)


nn.modules.module.register_module_module_registration_hook(_check_wrapper)
