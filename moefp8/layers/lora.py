"""PEFT's LoRA layer over an FP8Linear, without the parts that read or write the base weight."""

from typing import Any, NoReturn

from peft.tuners import lora
from torch import nn

from moefp8.core.checks import MERGE_FIRST


class FP8LoraLinear(lora.Linear):
    def resolve_lora_variant(self, *args: Any, **options: Any) -> None:
        if (variant := super().resolve_lora_variant(*args, **options)) is not None:
            _refuse(type(variant).__name__)

    def loftq_init(self, *args: Any, **options: Any) -> NoReturn:
        _refuse("LoftQ")  # it overwrites the base weight, and checks no dtype first

    def merge(self, *args: Any, **options: Any) -> NoReturn:
        raise ValueError(f"an adapter cannot be merged into an FP8 weight. {MERGE_FIRST}")


def restrict(wrapper: nn.Module) -> None:
    if type(wrapper) not in (lora.Linear, FP8LoraLinear):
        _refuse(f"{type(wrapper).__module__}.{type(wrapper).__name__}")
    wrapper.__class__ = FP8LoraLinear


def _refuse(method: str) -> NoReturn:
    raise ValueError(f"an FP8Linear takes plain LoRA adapters, not {method}. {MERGE_FIRST}")
