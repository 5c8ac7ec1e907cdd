"""What changes in the method that vLLM gave a layer, once the layer is ours.

The method still allocates and loads, so names and shards are vLLM's own. The tensors then take our
layout inside the storage that they were loaded into. That leaves one copy, and is what vLLM needs
to reload weights under captured graphs, to sleep, and to move experts between ranks.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from moefp8 import kernels
from moefp8.core.formats import BLOCK_FP8, Format, Weight
from moefp8.serving import compat, limits
from moefp8.serving.activations import alternates
from moefp8.serving.compat import FusedMoEQuantConfig
from moefp8.serving.experts import Moefp8Experts, Served
from moefp8.serving.spellings import Spelling

SIDES = ("w13", "w2")
# For a format's fields. vLLM moves a column-major tensor only if "weight_scale" is in its name.
NAMES = ("weight", "weight_scale", "weight_scale_more")


def adopt(stock: Any, precision: str, spelling: Spelling | None = None) -> Any:
    """Without a spelling, it is one of FP8's, which has chosen our experts itself."""
    kind: type = type(stock)
    method: Any = object.__new__(_subclass(FourBits if spelling else Method, kind))
    vars(method).update(vars(stock))
    method.format = spelling.format if spelling else BLOCK_FP8
    method.precision, method.spelling, method.experts_cls = precision, spelling, Moefp8Experts
    method.has_values = compat.get_current_vllm_config().load_config.load_format != "dummy"
    return method


@functools.cache
def _subclass(ours: type, stock: type) -> type:
    """Under the same name, by which vLLM's loaders decide how to read a tensor."""
    return type(stock.__name__, (ours, stock), {})


class Method(compat.FusedMoEMethodBase):
    moe_quant_config: Any
    format: Format
    precision: str

    def get_fused_moe_quant_config(self, layer: Any) -> FusedMoEQuantConfig:
        """Made once: a reload may work on temporary parameters, and then fill the first ones."""
        if self.moe_quant_config is None:
            self.moe_quant_config = self._quant_config(layer)
        return self.moe_quant_config

    def _quant_config(self, layer: Any) -> FusedMoEQuantConfig:
        config = super().get_fused_moe_quant_config(layer)
        # DeepEP 2 sizes its buffer by this, and the other all-to-alls quantise by it.
        if self.precision != "fp8" or self.moe.use_deepep_v2_kernels:
            kept = "w1_scale w2_scale w1_bias w2_bias gemm1_alpha gemm1_beta gemm1_clamp_limit"
            config = FusedMoEQuantConfig.make(**{k: getattr(config, k) for k in kept.split()})
        config.served = Served(self.format, self.precision)
        return config


class FourBits(Method):
    spelling: Spelling
    has_values: bool

    supports_eplb = True
    accepts_quantized_input = supports_pre_processed_weights = False
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    # Only for the all-to-all, and not for the tiles of vLLM's kernels.
    maybe_roundup_sizes = compat.FusedMoEMethodBase.maybe_roundup_sizes

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        super().create_weights(layer=layer, **sizes)
        compat.load_zero_points_like_scales(layer)
        if self.moe.has_bias and not hasattr(layer, "w13_bias"):  # the loader would drop them
            rows = self.moe.w13_num_shards * sizes["intermediate_size_per_partition"]
            for side, width in zip(SIDES, (rows, sizes["hidden_size"]), strict=True):
                zeros = torch.zeros(sizes["num_experts"], width, dtype=sizes["params_dtype"])
                bias = nn.Parameter(zeros, requires_grad=False)
                compat.set_weight_attrs(bias, {"weight_loader": sizes["weight_loader"]})
                layer.register_parameter(f"{side}_bias", bias)

    def process_weights_after_loading(self, layer: Any) -> None:
        for side in SIDES:
            self._lay_out(layer, side)
        self.has_values = True  # whatever comes after dummy weights is real
        config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = compat.make_kernel(layer, config, Moefp8Experts)
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def _is_biased(self, layer: Any) -> bool:
        """GPTQ's method allocates biases for every model."""
        return self.moe.has_bias or compat.has_loaded_biases(layer)

    def _read(self, layer: Any, side: str) -> Weight:
        own, held = self.format, self.spelling.fields
        tensors = [field.read(getattr(layer, f"{side}_{field.name}").data) for field in held]
        experts, rows, _ = tensors[0].shape
        if own.fields[-1].channels is None:  # one for each matrix, and gate's may differ from up's
            each = tensors[-1].view(experts, -1)
            tensors[-1] = each.repeat_interleave(rows // each.shape[1], 1)
        return own.record(*tensors)

    def _lay_out(self, layer: Any, side: str) -> None:
        own, weight, bias = self.format, self._read(layer, side), f"{side}_bias"
        if side == "w13" and alternates(self.moe.activation):
            weight = own.record(*map(_gate_first, own.tensors(weight)))
            if self._is_biased(layer):
                compat.replace_parameter(layer, bias, _gate_first(getattr(layer, bias).data))
        if self.moe.tp_shard_with_padding:  # vLLM pads with code 0 and scale 1, which in INT4 is -8
            self._clear_padded_scales(weight.scale, side)
        if self.has_values:
            own.review(weight, f"{layer.layer_name}.{side}")
        names = [f"{side}_{name}" for name in NAMES]
        # A third tensor has outgrown its storage, which is small and stays for the next reload.
        loaded = [f"{side}_{field.name}" for field in self.spelling.fields[:2]] + names[2:]
        tensors = own.tensors(kernels.addressable_weight(weight))
        for tensor, name, source in zip(tensors, names, loaded, strict=False):
            compat.replace_parameter(layer, source, tensor)
            if name != source:
                compat.move_parameter(layer, source, name)
        used = {*names, *loaded, *[bias] * self._is_biased(layer)}
        for name, _ in layer.named_parameters(recurse=False):
            if name.startswith(f"{side}_") and name not in used:
                compat.retire_parameter(layer, name)

    def _clear_padded_scales(self, scale: Tensor, side: str) -> None:
        real = limits.real_channels(self.moe)
        if side == "w13":
            scale.unflatten(1, (self.moe.w13_num_shards, -1))[:, :, real:].zero_()
        else:
            scale[..., real // self.format.group :].zero_()

    def _quant_config(self, layer: Any) -> FusedMoEQuantConfig:
        own, biased = self.format, self._is_biased(layer)
        config = FusedMoEQuantConfig.make(
            w1_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            w1_bias=layer.w13_bias if biased else None,
            w2_bias=layer.w2_bias if biased else None,
        )
        rest = NAMES[2 : len(own.fields)]
        more = (tuple(getattr(layer, f"{side}_{name}") for name in rest) for side in SIDES)
        config.served = Served(own, self.precision, *more)
        return config


def _gate_first(t: Tensor) -> Tensor:
    return torch.cat((t[:, ::2], t[:, 1::2]), 1)
