"""What the back end refuses when vLLM starts, and why."""

import torch
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)

from moefp8 import kernels
from moefp8.kernels.config.spec import MAX_EXPERTS
from moefp8.serving import NAME
from moefp8.serving.activations import translate

SCHEME = kFp8Static128BlockSym, kFp8Dynamic128Sym
# Those that deliver plain rows with global ids, or the batched format.
ALL_TO_ALL = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep_v2",
    "mooncake_ep",
    "nixl_ep",
)


def why_not(
    config: FusedMoEConfig, weights: QuantKey | None, activations: QuantKey | None
) -> str | None:
    """The end of vLLM's sentence "... does not support the deployment configuration since"."""
    if config.moe_backend != NAME:
        return f"it runs only when named, with --moe-backend {NAME}"
    device = torch.device(config.device)
    # On vLLM's CPU platform the PyTorch twins run. On a GPU they would be slower than its own code.
    if device.type != "cpu" and (reason := kernels.why_not(device)):
        return reason
    if (weights, activations) != SCHEME:
        return (
            "it needs FP8 weights in blocks of 128 x 128, with dynamic activation scales, and got "
            f"{weights} with {activations} for experts of {config.intermediate_size_per_partition}"
            " channels. For a BF16 model, add --quantization fp8_per_block"
        )
    if config.num_local_experts > MAX_EXPERTS:
        return f"it takes at most {MAX_EXPERTS} experts on a GPU, got {config.num_local_experts}"
    parallel = config.moe_parallel_config
    if parallel.use_all2all_kernels and parallel.all2all_backend not in ALL_TO_ALL:
        return f"--all2all-backend must be one of {ALL_TO_ALL}, got {parallel.all2all_backend}"
    numbers = ApplyMoEActivationConfig.from_configs(config, FUSED_MOE_UNQUANTIZED_CONFIG)
    try:
        translate(config.activation, numbers)
    except ValueError as error:
        return str(error)
    return None
