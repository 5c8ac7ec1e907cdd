"""All that the back end imports from vLLM, overrides in it or changes in it.

vLLM promises none of this. The names of its methods and their parameters are in `spellings.py`.
"""

import functools
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FUSED_MOE_UNQUANTIZED_CONFIG,
    FusedMoEConfig,
    FusedMoEQuantConfig,
)
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8,
)
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.utils import (
    move_parameter,
    replace_parameter,
    retire_parameter,
    set_weight_attrs,
)
from vllm.v1.worker.ubatch_utils import SMControlContextManager

__all__ = [
    "ApplyMoEActivationConfig",
    "FusedMoEConfig",
    "FusedMoEMethodBase",
    "FusedMoEQuantConfig",
    "MoEActivation",
    "TopKWeightAndReduceDelegate",
    "TopKWeightAndReduceNoOP",
    "envs",
    "get_current_vllm_config",
    "mk",
    "move_parameter",
    "replace_parameter",
    "retire_parameter",
    "set_weight_attrs",
]

BLOCK_SCHEME = kFp8Static128BlockSym, kFp8Dynamic128Sym
Select = Callable[[], Any]  # gives the method that vLLM would give a layer, by its config as it is


class ModularExperts(mk.FusedMoEExpertsModular):
    """vLLM's questions. `limits` has judged these, with better reasons than a yes or no carries."""

    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_batch_invariance = _supports_expert_bias = staticmethod(lambda: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda setting: True)

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        """Only FP8's selector asks. The other formats never reach theirs."""
        return (weight_key, activation_key) == BLOCK_SCHEME


def activation_numbers(config: FusedMoEConfig) -> ApplyMoEActivationConfig:
    return ApplyMoEActivationConfig.from_configs(config, FUSED_MOE_UNQUANTIZED_CONFIG)


def without_backend(select: Select) -> Any:
    """The method that loads a layer's checkpoint, whether or not vLLM has a kernel for it."""
    no_backend = mock.patch.object(w4a8, "select_w4a8_moe_backend", return_value=(None, None))
    with skip_checkpoint_backend_selection(), no_backend:  # that selector does not heed the first
        return select()


def has_loaded_biases(layer: Any) -> bool:
    return bool(layer._loaded_expert_biases)


def clear_padding(layer: nn.Module) -> None:
    """vLLM's loaders skip it, and many of its methods allocate with `torch.empty`."""
    for parameter in layer.parameters():
        if getattr(parameter, "fill_on_reload", False):
            parameter.data.zero_()


def load_zero_points_like_scales(layer: nn.Module) -> None:
    """Two loaders place "w13_" and "w2_" zero points themselves, as if a rank had every expert.

    Under any other name they repack them, and then leave them to the loader that knows the shards.
    """

    def renaming(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def loader(
            param: Any, loaded_weight: Any, weight_name: str, *args: Any, **more: Any
        ) -> Any:
            return load(param, loaded_weight, re.sub(r"w(13|2)_", "_", weight_name), *args, **more)

        return loader

    for name, parameter in layer.named_parameters():
        if "zero" in name:
            parameter.weight_loader = renaming(parameter.weight_loader)  # type: ignore[attr-defined]


def make_kernel(layer: Any, quant_config: FusedMoEQuantConfig, experts: type) -> Any:
    """The experts, between the all-to-all's two halves."""
    return make_moe_kernel(quant_config, layer.moe_config, experts, layer._expert_routing_tables())


def on_new_layer(choose: Callable[[Any, Select], Any], finish: Callable[[Any], None]) -> None:
    """`choose` gives each expert layer its method, and `finish` sees it with its parameters."""
    create = RoutedExperts.__init__
    assert callable(RoutedExperts._get_quant_method)

    @functools.wraps(create)
    def init(layer: Any, *args: Any, **options: Any) -> None:
        own = layer._get_quant_method  # a model's subclass may have another

        def get(*given: Any, **named: Any) -> Any:
            return choose(layer, functools.partial(own, *given, **named))

        layer._get_quant_method = get
        create(layer, *args, **options)
        del layer._get_quant_method
        finish(layer)

    RoutedExperts.__init__ = init


def on_new_model(review: Callable[[list[Any], Any, Any], None]) -> None:
    """It gets the expert layers, the engine's config and the model's, before weights are read."""
    create = BaseModelLoader.create_model

    @functools.wraps(create)
    def create_model(
        loader: Any, vllm_config: Any, model_config: Any, *args: Any, **options: Any
    ) -> Any:
        model = create(loader, vllm_config, model_config, *args, **options)
        review(
            [m for m in model.modules() if isinstance(m, RoutedExperts)], vllm_config, model_config
        )
        return model

    BaseModelLoader.create_model = create_model


def on_reserved_multiprocessors(limit: Callable[[int | None], None]) -> None:
    """While microbatches overlap, vLLM keeps some for the all-to-all, and tells only DeepGEMM."""
    enter, leave = SMControlContextManager.__enter__, SMControlContextManager.__exit__

    def reserve(control: Any) -> Any:
        limit(control.compute_sms)
        return enter(control)

    def release(control: Any, *error: Any) -> Any:
        limit(None)
        return leave(control, *error)

    SMControlContextManager.__enter__, SMControlContextManager.__exit__ = reserve, release
