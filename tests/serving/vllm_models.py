"""A folder through vLLM's own model and loader, as one rank of several, with no other there."""

import contextlib
import types
from unittest import mock

import torch
from torch import nn
from vllm import ModelRegistry
from vllm.config import KernelConfig, LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.config.quantization import resolve_quantization_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import moe_wna16
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.model_executor.models import gpt_oss, granitemoe, qwen3_moe
from vllm.models.deepseek_v4.nvidia import model as v4
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm_layers import DEVICE, batched_tokens, start_worker

HOPPER = types.SimpleNamespace(get_device_capability=lambda: DeviceCapability(9, 0))
ON_HOPPER = mock.patch.object(moe_wna16, "current_platform", HOPPER)  # it reads AWQ on no CPU


class DeepseekV4ForCausalLM(nn.Module):
    """V4's own MoE block and loading. The rest of it needs FlashMLA, DeepGEMM and TileLang."""

    hf_to_vllm_mapper = v4.DeepseekV4ForCausalLM.hf_to_vllm_mapper
    embed_input_ids = v4.DeepseekV4ForCausalLM.embed_input_ids
    compute_logits = v4.DeepseekV4ForCausalLM.compute_logits
    forward = v4.DeepseekV4ForCausalLM.forward

    def __init__(self, vllm_config, prefix=""):
        super().__init__()
        config = vllm_config.model_config.hf_config
        vars(config)["n_shared_experts"] = None
        block = v4.DeepseekV4MoE(vllm_config, "model.layers.0.ffn", num_hash_layers=0)
        self.model = v4.DeepseekV4Model.__new__(v4.DeepseekV4Model)
        nn.Module.__init__(self.model)
        self.model.layers = nn.ModuleList([nn.ModuleDict({"ffn": block})])
        vars(self.model).update(config=config, quant_config=None, start_layer=0, end_layer=1)

    def load_weights(self, weights):
        return v4.AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)


MODELS = (
    qwen3_moe.Qwen3MoeForCausalLM,
    gpt_oss.GptOssForCausalLM,
    granitemoe.GraniteMoeForCausalLM,
    DeepseekV4ForCausalLM,
)


def group(rank=0, ranks=1):
    ends = {"is_first_rank": True, "is_last_rank": True, "device": torch.device(DEVICE)}
    place = types.SimpleNamespace(rank=lambda: rank, size=lambda: ranks)
    return types.SimpleNamespace(world_size=ranks, rank_in_group=rank, device_group=place, **ends)


def configure(
    folder,
    by=None,
    ranks=1,
    precision=None,
    load_format="safetensors",
    runner="auto",
    quantization=None,
    on_load=None,
    **options,
):
    start_worker()
    # Named by a string, as vLLM has them, each would cost a process.
    for model in MODELS:
        ModelRegistry.register_model(model.__name__, model)
    with mock.patch.object(type(current_platform), "check_and_update_config"), ON_HOPPER:
        config = VllmConfig(
            model_config=ModelConfig(
                str(folder),
                runner=runner,
                quantization=quantization,
                quantization_config=on_load and resolve_quantization_config(quantization, on_load),
                skip_tokenizer_init=True,
                max_model_len=64,
                enforce_eager=True,
            ),
            load_config=LoadConfig(load_format=load_format, use_tqdm_on_load=False),
            kernel_config=KernelConfig(moe_backend="moefp8"),
            **{"additional_config": {"moefp8": {"precision": precision}}} | options,
        )
    config.parallel_config.tensor_parallel_size = ranks
    config.parallel_config.enable_expert_parallel = by == "experts"
    return config


@contextlib.contextmanager
def as_rank(config, rank=0, batched=False):
    ranks = config.parallel_config.tensor_parallel_size
    groups = {name: group() for name in ("_PP", "_DP", "_PCP", "_DCP")}
    groups |= {"_TP": group(rank, ranks), "_EP": group(rank, ranks)}
    config.compilation_config.static_forward_context.clear()
    with (
        mock.patch.multiple(parallel_state, **groups),
        mock.patch.object(qwen3_moe, "Qwen3MoeAttention", nn.Identity),
        mock.patch.object(gpt_oss, "OAIAttention", nn.Identity),
        mock.patch.object(granitemoe, "Attention", nn.Identity),
        mock.patch.object(base_loader, "gc"),  # a second for each model
        ON_HOPPER,
        set_current_vllm_config(config),
        batched_tokens() if batched else contextlib.nullcontext(),
    ):
        yield


def load(config, rank=0, batched=False):
    with as_rank(config, rank, batched):
        return get_model(vllm_config=config)


def expert_layers(model):
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def load_layer(config, rank=0, batched=False):
    (layer,) = expert_layers(load(config, rank, batched))
    return layer
