"""Stopping transformers' own `save_pretrained`, which would write weights that nothing can read.

A layer that is put into a model by hand, or into a part of one, has no hold on the whole. But that
method walks through the model's modules before it writes a file. So ours then look who is calling.
"""

import inspect
from typing import Any

import torch
from torch import nn


class Unsavable(nn.Module):
    def named_modules(self, *args: Any, **options: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _check_callers(self)
        return super().named_modules(*args, **options)


def _check_callers(module: nn.Module) -> None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (
            frame.f_code.co_name == "save_pretrained"
            and frame.f_globals.get("__name__") == "transformers.modeling_utils"
            and not frame.f_locals["self"]._hf_peft_config_loaded  # then it writes only adapters
        ):
            raise ValueError(
                f"transformers cannot save the {type(module).__name__} in this model. Call "
                "moefp8.replace_experts on the whole model first: it keeps the layers that are "
                "quantised already, and gives the model a save_pretrained that writes them"
            )
