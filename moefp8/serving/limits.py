"""Which layers the back end leaves to vLLM, and why."""

import torch

from moefp8 import kernels
from moefp8.core.constants import round_up
from moefp8.core.formats import BLOCK_FP8, Format
from moefp8.kernels.config.spec import MAX_EXPERTS
from moefp8.serving import compat
from moefp8.serving.activations import translate
from moefp8.serving.compat import FusedMoEConfig

# Those that deliver plain rows with global ids, or the batched format.
ALL_TO_ALL = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep_v2",
    "mooncake_ep",
    "nixl_ep",
)


class Declined(ValueError):
    """A layer is not for us. The message ends the sentence "It stays with vLLM, since"."""


def expands(own: Format, precision: str) -> bool:
    return (own, precision) != (BLOCK_FP8, "fp8")


def usual_precision(config: FusedMoEConfig, own: Format) -> str:
    device = torch.device(config.device)
    if kernels.why_not(device, "bf16"):  # the CPU platform, or a GPU that `check` declines
        return own.precision
    return kernels.path(device).usual_precision(own)


def check(config: FusedMoEConfig, own: Format, precision: str) -> None:
    device = torch.device(config.device)
    # On vLLM's CPU platform the PyTorch twins run. On a GPU they would be slower than its own code.
    if device.type != "cpu":
        if reason := kernels.why_not(device, precision):
            raise Declined(reason)
        if own != BLOCK_FP8 and precision == "fp8" and not kernels.expands(device):
            raise Declined(f"{own.title} weights at precision {precision} need Hopper's main loop")
    if config.num_local_experts > MAX_EXPERTS:
        raise Declined(
            f"the kernels take at most {MAX_EXPERTS} experts, got {config.num_local_experts}"
        )
    if config.is_lora_enabled:
        raise Declined("the kernels take no LoRA")
    parallel = config.moe_parallel_config
    if parallel.use_all2all_kernels and parallel.all2all_backend not in ALL_TO_ALL:
        raise Declined(
            f"--all2all-backend must be one of {ALL_TO_ALL}, got {parallel.all2all_backend}"
        )
    try:
        translate(config.activation, compat.activation_numbers(config))
    except ValueError as error:
        raise Declined(str(error)) from None


def pad_shard(config: FusedMoEConfig, multiple: int, group: int, biased: bool) -> None:
    """Widen each rank's channels to this multiple, so that no `group` under a scale is cut.

    vLLM's loader then gives the first ranks more channels, and the last ones zeros.
    """
    width, ranks = config.intermediate_size_per_partition, config.tp_size
    if not width % multiple:
        return
    if ranks > 1:
        if biased or config.intermediate_size % group:
            obstacle = "biases" if biased else f"experts of {config.intermediate_size} channels"
            raise Declined(
                f"a shard of {width} channels is no multiple of {multiple}, and vLLM cannot pad "
                f"{obstacle}. Add --enable-expert-parallel, or lower --tensor-parallel-size"
            )
        config.tp_shard_with_padding = True
    config.intermediate_size_per_partition = round_up(width, multiple)


def real_channels(config: FusedMoEConfig) -> int:
    """This rank's, after `pad_shard` has moved channels between ranks."""
    width = config.intermediate_size_per_partition
    return max(0, min(width, config.intermediate_size - config.tp_rank * width))
