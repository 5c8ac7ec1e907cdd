"""The classes that vLLM runs in place of its own experts.

They hold no weights. Each call reads vLLM's tensors as they are then, so its reloading, offloading
and rebalancing of experts need nothing from us.
"""

from typing import Any, Self, TypeAlias

import torch
import vllm
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from torch import Tensor
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from moefp8 import kernels, ops
from moefp8.core import checks
from moefp8.core.constants import SCALE_BLOCK, ceil_div
from moefp8.core.experts import Experts, parts_of
from moefp8.core.formats.fp8 import checked_fp8
from moefp8.kernels.config.spec import Loop, Spec
from moefp8.kernels.runtime import support
from moefp8.serving import NAME, limits
from moefp8.serving.activations import translate

KNOWN_VLLM = "0.35"
Format: TypeAlias = mk.FusedMoEActivationFormat
logger = init_logger(f"vllm.{NAME}")


class _EitherFormat:
    @staticmethod
    def is_superset(other: Format) -> bool:
        return other.is_batched or Format.PaddedStandard.is_superset(other)


class Moefp8Experts(mk.FusedMoEExpertsModular):
    """vLLM takes one class for a name, and asks it for one format of tokens.

    So this one admits to both, and building it gives the subclass for the format that is in use.
    """

    def __new__(cls, *args: Any, max_num_tokens: int | None = None, **options: Any) -> Self:
        by_format = Moefp8StandardExperts if max_num_tokens is None else Moefp8BatchedExperts
        return super().__new__(by_format if cls is Moefp8Experts else cls)

    @staticmethod
    def activation_format() -> Any:
        return _EitherFormat

    @staticmethod
    def is_supported_config(
        cls: type, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Format
    ) -> tuple[bool, str | None]:
        if reason := limits.why_not(moe_config, weight_key, activation_key):
            return False, reason
        if not vllm.__version__.startswith(f"{KNOWN_VLLM}."):
            logger.warning_once("%s has been tested only with vLLM %s", NAME, KNOWN_VLLM)
        # The rest, such as LoRA, is refused by default.
        return mk.FusedMoEExperts.is_supported_config(
            cls, moe_config, weight_key, activation_key, activation_format
        )

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        """vLLM pads a tensor-parallel shard to whole blocks if this declines finer ones."""
        return (weight_key, activation_key) == limits.SCHEME

    # `limits` has judged these, with better reasons than a yes or no can carry.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda setting: True)
    _supports_batch_invariance = staticmethod(lambda: True)

    @property
    def post_gemm2_hook(self) -> None:
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: object) -> None:
        """A model assigns this without asking, and would get its result without that step."""
        if hook is not None:
            raise ValueError(f"{NAME} cannot run this model's own step after each expert: {hook}")

    def process_weights_after_loading(self, layer: Any) -> None:
        """Check the weights and load every kernel, before any request or graph needs one."""
        experts = self._record(layer.w13_weight, layer.w2_weight, self.moe_config.activation)
        device = experts.down.data.device
        if kernels.run_on(device):
            kernels.preload(self._specs(experts, support.path(device).loop), device)

    def _specs(self, experts: Experts, loop: Loop) -> list[Spec]:
        raise NotImplementedError

    def _record(self, w1: Tensor, w2: Tensor, activation: MoEActivation) -> Experts:
        function = translate(activation, self.activation_config)
        down = checked_fp8("w2", (w2, self.w2_scale), ("E", "H", "I"), weight=True)
        experts, hidden, inter = w2.shape
        rows = parts_of(function) * inter
        shape = experts, rows, hidden
        gate_up = checked_fp8("w1", (w1, self.w1_scale), shape, weight=True, device=w2.device)
        if function.gated and inter % SCALE_BLOCK:
            raise ValueError(f"{NAME} needs gate and up in whole blocks, got {inter} channels")
        biases = self.w1_bias, self.w2_bias
        for name, bias, width in zip(("w1_bias", "w2_bias"), biases, (rows, hidden), strict=True):
            if bias is not None:
                checks.tensor(name, bias, checks.FLOATS, (experts, width), w2.device)
        return Experts(gate_up, down, function, *biases, batch_invariant=envs.VLLM_BATCH_INVARIANT)


class Moefp8StandardExperts(Moefp8Experts):
    """Rows [T, H] and their routing: the whole fused layer, weighted sum included."""

    @staticmethod
    def activation_format() -> Format:
        return Format.PaddedStandard  # a row whose ids are all -1 may hold anything

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True  # the kernel that sorts also quantises

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *args: Any, **options: Any) -> tuple:
        return (0,), (0,), (M, K)

    def _specs(self, experts: Experts, loop: Loop) -> list[Spec]:
        return kernels.layer_specs(experts, self.moe_config.in_dtype, loop)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: mk.ExpertTokensMetadata | None,
        apply_router_weight_on_input: bool,
    ) -> None:
        experts, ids, gates = self._record(w1, w2, activation), topk_ids, topk_weights
        checks.routed_tokens(hidden_states, ids, gates, w2.shape[1], w2.device)
        checks.output("output", output, hidden_states.shape, w2.device)
        if expert_map is not None:
            ids = expert_map[ids].masked_fill_(ids < 0, -1)
        if apply_router_weight_on_input:  # vLLM has multiplied the rows by them
            gates = torch.ones_like(gates)
        ops.experts(hidden_states, ids, gates, experts, output)


class Moefp8BatchedExperts(Moefp8Experts):
    """FP8 rows [E, capacity, H] and a count for each expert, as DeepEP's low-latency mode gives."""

    @staticmethod
    def activation_format() -> Format:
        return Format.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()  # on the way back to each token's rank

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        *args: Any,
        **options: Any,
    ) -> tuple:
        return (0,), (0,), (local_num_experts, M, K)

    def _specs(self, experts: Experts, loop: Loop) -> list[Spec]:
        return kernels.masked_specs(experts, self.moe_config.in_dtype, loop)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: mk.ExpertTokensMetadata,
        apply_router_weight_on_input: bool,
    ) -> None:
        experts, (local, hidden, _) = self._record(w1, w2, activation), w2.shape
        rows, shape = (hidden_states, a1q_scale), (local, "capacity", hidden)
        x = checked_fp8("hidden_states", rows, shape, weight=False, device=w2.device)
        counts = expert_tokens_meta.expert_num_tokens[:local]  # some senders append zeros
        checks.tensor("expert_num_tokens", counts, (torch.int32,), (local,), w2.device)
        checks.output("output", output, hidden_states.shape, w2.device)
        # A hint for speed, which takes the other ranks to have as many tokens as this one.
        expected_rows = ceil_div(topk_ids.numel() * self.num_dispatchers, global_num_experts)
        ops.masked_experts(x, counts, experts, output, expected_rows)
