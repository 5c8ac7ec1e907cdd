"""The hooks through which transformers loads straight into FP8 modules."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moefp8.checkpoint.weights import SCALE_SUFFIX
from moefp8.core import checks
from moefp8.core.constants import blocks
from moefp8.hf.compat import ConversionOps, mark_initialized
from moefp8.hf.experts import WEIGHTS, ExpertsForm, find_experts
from moefp8.hf.saving import install_save
from moefp8.layers import FP8Experts, FP8Linear
from moefp8.layers.base import frozen
from moefp8.reference import FP8

METHOD = "moefp8"


@register_quantization_config(METHOD)
class FP8ExpertsConfig(QuantizationConfigMixin):
    """As `quantization_config`, makes transformers quantise a float model's experts on load."""

    def __init__(self, batch_invariant: bool = False) -> None:
        checks.flag("batch_invariant", batch_invariant)
        self.quant_method: Any = METHOD
        self.batch_invariant = batch_invariant

    def to_dict(self) -> dict[str, Any]:
        """Our `save_pretrained` writes a config of its own, so this reaches a file only when some
        other code saves the weights. Loaders skip a method that they do not know and misread the
        weights, but they stop at a scheme that they do not know.
        """
        return {"quant_method": "fp8", "activation_scheme": METHOD}


@register_quantizer(METHOD)
class FP8ExpertsQuantizer(HfQuantizer):
    """Puts FP8 modules on the meta device, for transformers to fill.

    transformers hands over one float layer at a time, unless `from_pretrained` supplies FP8.
    """

    quantization_config: Any

    def __init__(self, quantization_config: QuantizationConfigMixin, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.supplier = vars(quantization_config).pop("supplier", None)
        self.forms: dict[str, ExpertsForm] = {}

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        if not isinstance(device_map, dict):
            return
        if "disk" in device_map.values() and not (self.supplier and self.supplier.is_fp8):
            raise ValueError(
                "experts cannot be quantised on load with disk offload in device_map. Write an "
                "FP8 checkpoint with `moefp8 convert`, and load that with moefp8.from_pretrained"
            )
        if self.supplier:
            self.supplier.device_map = device_map

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("moefp8 does not support tp_plan or distributed_config")
        self.forms = self.supplier.layout.forms if self.supplier else find_experts(model)
        for name, form in self.forms.items():
            original = model.get_submodule(name)
            layer = form.build(original, batch_invariant=self.quantization_config.batch_invariant)
            if not self.supplier:  # transformers casts what it reads to the placeholder's dtype
                for leaf in WEIGHTS:
                    setattr(layer, leaf, original.get_parameter(leaf))
            form.install(model, name, layer)
        for name in self.supplier.linears if self.supplier else ():
            model.set_submodule(name, _linear_placeholder(model.get_submodule(name)))
        for layer in _fp8_modules(model):  # no initialiser may touch them
            mark_initialized(layer)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: Any) -> bool:
        module, _dot, leaf = param_name.rpartition(".")
        form = None if self.supplier else self.forms.get(module)
        return form is not None and leaf in (*WEIGHTS, *form.biases)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        module, _, leaf = param_name.rpartition(".")
        return FP8.itemsize if module in self.forms and leaf in WEIGHTS else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _QuantizeExperts(self.forms)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        for name in self.forms:
            for leaf in WEIGHTS:
                if model.get_parameter(f"{name}.{leaf}").dtype != FP8:
                    raise ValueError(f"the checkpoint lacks {name}.{leaf}")
        for layer in _fp8_modules(model):
            for leaf, parameter in list(layer.named_parameters(recurse=False)):
                setattr(layer, leaf, frozen(parameter))
        self.supplier, self.forms = None, {}
        install_save(model)

    def is_serializable(self) -> bool:
        """Not by transformers' code: `install_save` gives the model a save_pretrained that can."""
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


class _QuantizeExperts(ConversionOps):
    def __init__(self, forms: dict[str, ExpertsForm]) -> None:
        self.forms = forms

    def convert(self, input_dict: dict[str, Any], *args: Any, **options: Any) -> dict[str, Any]:
        ((key, value),) = input_dict.items()
        tensor = value[0] if isinstance(value, list) else value
        module, _, leaf = key.rpartition(".")
        checks.tensor(key, tensor, checks.FLOATS, options["model"].get_parameter(key).shape)
        if leaf not in WEIGHTS:
            return {key: self.forms[module].bias(leaf, tensor)}
        data, scale = self.forms[module].quantize(leaf, tensor)
        return {key: data, key + SCALE_SUFFIX: scale}


def _fp8_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, FP8Experts | FP8Linear)]


def _linear_placeholder(linear: Any) -> FP8Linear:
    n, k = linear.weight.shape
    weight = torch.empty((n, k), dtype=FP8, device="meta")
    scale = torch.empty((blocks(n), blocks(k)), dtype=torch.float32, device="meta")
    return FP8Linear(weight, scale, linear.bias)
