"""The hooks through which transformers loads straight into quantised modules."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moefp8.core import checks
from moefp8.core.formats import BLOCK_FP8, PRECISIONS, Format, format_named
from moefp8.hf import compat
from moefp8.hf.experts import WEIGHTS, ExpertsForm, exclusion, owner, ties
from moefp8.hf.layout import ModelLayout
from moefp8.hf.loading import expanding, on_load
from moefp8.hf.loading.adapter import guard_biases
from moefp8.hf.saving import install_save, unloaded
from moefp8.layers import FP8Linear, QuantizedExperts

METHOD = "moefp8"


@register_quantization_config(METHOD)
class FP8ExpertsConfig(QuantizationConfigMixin):
    """As `quantization_config`, makes transformers quantise a float model's experts on load."""

    precision: str | None = None  # for the pickles of earlier versions
    format = "fp8"
    exclude: tuple[str, ...] = ()

    def __init__(
        self,
        batch_invariant: bool = False,
        precision: str | None = None,
        format: str = "fp8",
        exclude: Iterable[str] = (),
    ) -> None:
        checks.flag("batch_invariant", batch_invariant)
        if precision is not None:
            checks.choice("precision", precision, PRECISIONS)
        self.quant_method: Any = METHOD
        self.batch_invariant, self.precision = batch_invariant, precision
        self.format, self.exclude = format_named(format).name, exclusion.patterns(exclude)

    def options(self) -> dict[str, Any]:
        """For each layer."""
        return {"batch_invariant": self.batch_invariant, "precision": self.precision}

    def to_dict(self) -> dict[str, Any]:
        """Our `save_pretrained` writes a config of its own, so this reaches a file only when some
        other code saves the weights. Loaders skip a method that they do not know and misread the
        weights, but they stop at a scheme that they do not know.
        """
        return {"quant_method": "fp8", "activation_scheme": METHOD}


def check_wish(wish: Format, formats: Collection[Format], name: str) -> None:
    """Raise if a format that was asked for is that of none of the model's experts."""
    if all(own.record is not wish.record for own in formats):
        raise ValueError(
            f"format={wish.name!r} is what float experts become, and those of {name} are "
            f"{' and '.join(sorted({own.title for own in formats}))} already"
        )


@register_quantizer(METHOD)
class FP8ExpertsQuantizer(HfQuantizer):
    """Puts our modules on the meta device, for transformers to fill.

    transformers hands over one float layer at a time, unless `from_pretrained` supplies
    the quantised tensors.
    """

    quantization_config: Any

    def __init__(self, quantization_config: QuantizationConfigMixin, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.supplier = vars(quantization_config).pop("supplier", None)
        self.offloading = vars(quantization_config).pop("offloading", None)
        self.forms: dict[str, ExpertsForm] = {}
        self.operation: Any = None
        self.is_planning = False

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        """A `device_map` such as "auto" comes twice: as it is, and then as transformers' plan."""
        self.is_planning = isinstance(device_map, str)
        if not isinstance(device_map, dict):
            return
        if "disk" in device_map.values() and not (self.supplier and self.supplier.is_quantized):
            raise ValueError(
                "experts cannot be quantised on load with disk offload in device_map. Write a "
                "checkpoint with `moefp8 convert`, and load that with moefp8.from_pretrained"
            )
        if self.supplier:
            self.supplier.device_map = device_map

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("moefp8 does not support tp_plan or distributed_config")
        supplier, settings = self.supplier, self.quantization_config.options()
        floats = format_named(self.quantization_config.format)
        layout = supplier.reading.layout if supplier else ModelLayout(model)
        patterns = self.quantization_config.exclude
        excluded = supplier.reading.excluded if supplier else layout.excluded(patterns)
        forms = supplier.forms if supplier else layout.forms
        self.forms = {name: form for name, form in forms.items() if name not in excluded}
        exclusion.mark(model, excluded)
        if not supplier:
            for name, form in self.forms.items():
                form.check(name, floats)
            files = options.get("checkpoint_files") or ()
            on_load.check_files(layout, files)
            unloaded.remember_files(model, layout, files)
            self.operation = on_load.QuantizeExperts(self.forms, floats)
        for name, form in self.forms.items():
            original = model.get_submodule(name)
            target = supplier.formats[name] if supplier else floats
            layer = form.build(original, target, name=name, **settings)
            if not supplier:
                on_load.lend_floats(layer, original, form)
            form.install(model, name, layer)
        compat.mend_float32_norms(model)
        if self.offloading:
            self.offloading.before_loading(model, supplier)
        for follower, source in layout.tied_experts.items():
            alike = not supplier or supplier.formats.get(follower) == supplier.formats.get(source)
            if follower in self.forms and alike:
                ties.declare(model, follower, source)
        for name in supplier.linears if supplier else ():
            model.set_submodule(name, _linear_placeholder(model.get_submodule(name)))
        for module in _fp8_modules(model):  # no initialiser may touch them
            compat.mark_initialized(module)

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any) -> list[Any]:
        """The supplier's experts are converted already."""
        if not self.supplier:
            return weight_conversions
        return compat.without_converters_of(weight_conversions, self.supplier.final_names())

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: Any) -> bool:
        return not self.supplier and owner(self.forms, param_name) is not None

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        growth = 2 if self.is_planning and _may_widen(model, param_name) else 1
        if self.supplier or not (found := owner(self.forms, param_name)):
            return growth * param.element_size()
        leaf = self.forms[found[0]].tensors[found[1]].leaf
        if leaf != found[1]:  # only lent, beside the layer's own
            return 0
        per_byte = format_named(self.quantization_config.format).codes_per_byte
        return growth / per_byte if leaf in WEIGHTS else param.element_size()

    def get_quantize_ops(self) -> compat.ConversionOps:
        return self.operation

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        for fault in self.operation.faults if self.operation else ():
            raise ValueError(fault)
        if self.offloading:
            self.offloading.after_loading(self.supplier)
        for name, form in self.forms.items():
            held = dict(model.get_submodule(name).named_parameters())
            for own, (leaf, *_) in form.tensors.items():
                if own in held and (own != leaf or (leaf in WEIGHTS and held[own].itemsize > 1)):
                    raise ValueError(f"the checkpoint lacks {name}.{own}")
        for layer in _fp8_modules(model):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
            layer.settle()
        self.supplier, self.offloading, self.operation, self.forms = None, None, None, {}
        compat.allow_casts(model)  # our modules keep their weights out of a cast
        install_save(model)
        guard_biases(model)

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> Any:
        """For `model.dequantize()`."""
        return expanding.dequantize(model, dtype)

    def is_serializable(self) -> bool:
        """Not by transformers' code: `install_save` gives the model a save_pretrained that can."""
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _fp8_modules(model: nn.Module) -> list[QuantizedExperts | FP8Linear]:
    return [
        module for module in model.modules() if isinstance(module, QuantizedExperts | FP8Linear)
    ]


def _may_widen(model: nn.Module, key: str) -> bool:
    """Whether these are codes that some device of this machine would hold in FP8."""
    module, _, leaf = key.rpartition(".")
    if leaf not in WEIGHTS or not isinstance(
        layer := model.get_submodule(module), QuantizedExperts
    ):
        return False
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return any(layer.why_widened(device) for device in (torch.device("cpu"), *gpus))


def _linear_placeholder(linear: Any) -> FP8Linear:
    weight = BLOCK_FP8.empty(linear.weight.shape, "meta")
    return FP8Linear(weight.data, weight.scale, linear.bias)
