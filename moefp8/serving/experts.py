"""The classes that vLLM runs in place of its own experts.

They hold no weights. Each call reads vLLM's tensors as they are then, so its reloading, offloading
and rebalancing of experts need nothing from us.
"""

from typing import Any, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from moefp8 import kernels, ops
from moefp8.core import checks
from moefp8.core.constants import ceil_div
from moefp8.core.experts import Experts, parts_of
from moefp8.core.formats import Format
from moefp8.core.formats.fp8 import checked_fp8
from moefp8.kernels.config.spec import Loop, Spec
from moefp8.kernels.runtime import support
from moefp8.serving import NAME, compat, limits
from moefp8.serving.activations import translate
from moefp8.serving.compat import MoEActivation, mk

Tokens: TypeAlias = mk.FusedMoEActivationFormat


class Served(NamedTuple):
    """What vLLM's record of a layer's quantisation has no place for. We add it as `served`."""

    format: Format
    precision: str
    w1_more: tuple[Tensor, ...] = ()  # the tensors after the codes and the scales
    w2_more: tuple[Tensor, ...] = ()


class _EitherFormat:
    @staticmethod
    def is_superset(other: Tokens) -> bool:
        return other.is_batched or Tokens.PaddedStandard.is_superset(other)


class Moefp8Experts(compat.ModularExperts):
    """vLLM takes one class for a name, and asks it for one format of tokens.

    So this one admits to both, and building it gives the subclass for the format that is in use.
    """

    def __new__(cls, *args: Any, max_num_tokens: int | None = None, **options: Any) -> Self:
        by_format = Moefp8StandardExperts if max_num_tokens is None else Moefp8BatchedExperts
        return super().__new__(by_format if cls is Moefp8Experts else cls)

    @staticmethod
    def activation_format() -> Any:
        return _EitherFormat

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
        if kernels.run_on(device, experts.precision):
            kernels.preload(self._specs(experts, support.path(device).loop), device)

    def _specs(self, experts: Experts, loop: Loop) -> list[Spec]:
        raise NotImplementedError

    def _record(self, w1: Tensor, w2: Tensor, activation: MoEActivation) -> Experts:
        function = translate(activation, self.activation_config)
        own, precision, w1_more, w2_more = self.quant_config.served
        gate_up = own.record(w1, self.w1_scale, *w1_more)
        down = own.record(w2, self.w2_scale, *w2_more)
        experts, hidden, inter = own.checked("w2", down, ("E", "H", "I"))
        rows = parts_of(function) * inter
        own.checked("w1", gate_up, (experts, rows, hidden), w2.device, parts_of(function))
        biases = self.w1_bias, self.w2_bias
        for name, bias, width in zip(("w1_bias", "w2_bias"), biases, (rows, hidden), strict=True):
            if bias is not None:
                checks.tensor(name, bias, checks.FLOATS, (experts, width), w2.device)
        invariant = compat.envs.VLLM_BATCH_INVARIANT
        return Experts(gate_up, down, function, *biases, invariant, precision=precision)


class Moefp8StandardExperts(Moefp8Experts):
    """Rows [T, H] and their routing: the whole fused layer, weighted sum included."""

    @staticmethod
    def activation_format() -> Tokens:
        return Tokens.PaddedStandard  # a row whose ids are all -1 may hold anything

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True  # the kernel that sorts also quantises

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return compat.TopKWeightAndReduceNoOP()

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
        if self.moe_config.tp_shard_with_padding and not limits.real_channels(self.moe_config):
            output.zero_()  # its weights are all padding, which a reload may leave unwritten
            return
        experts, ids, gates = self._record(w1, w2, activation), topk_ids, topk_weights
        checks.routed_tokens(hidden_states, ids, gates, w2.shape[1], w2.device)
        checks.output("output", output, hidden_states.shape, w2.device)
        if expert_map is not None:
            ids = expert_map[ids].masked_fill_(ids < 0, -1)
        if apply_router_weight_on_input:  # vLLM has multiplied the rows by them
            gates = torch.ones_like(gates)
        ops.experts(hidden_states, ids, gates, experts, output)


class Moefp8BatchedExperts(Moefp8Experts):
    """Rows [E, capacity, H] and a count for each expert, as DeepEP's low-latency mode gives.

    They come in FP8 where there are masked kernels. Otherwise each is a token with one expert.
    """

    @staticmethod
    def activation_format() -> Tokens:
        return Tokens.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return compat.TopKWeightAndReduceDelegate()  # on the way back to each token's rank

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
        expands = limits.expands(experts.format, experts.precision)
        specs = kernels.layer_specs if expands else kernels.masked_specs
        return specs(experts, self.moe_config.in_dtype, loop)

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
        counts = expert_tokens_meta.expert_num_tokens[:local]  # some senders append zeros
        checks.tensor("expert_num_tokens", counts, (torch.int32,), (local,), w2.device)
        checks.output("output", output, hidden_states.shape, w2.device)
        shape = local, "capacity", hidden
        if limits.expands(experts.format, experts.precision):
            checks.tensor("hidden_states", hidden_states, checks.FLOATS, shape, w2.device)
            _as_tokens(hidden_states, counts, experts, output)
            return
        rows = hidden_states, a1q_scale
        x = checked_fp8("hidden_states", rows, shape, weight=False, device=w2.device)
        # A hint for speed, which takes the other ranks to have as many tokens as this one.
        expected_rows = ceil_div(topk_ids.numel() * self.num_dispatchers, global_num_experts)
        ops.masked_experts(x, counts, experts, output, expected_rows)


def _as_tokens(x: Tensor, counts: Tensor, experts: Experts, out: Tensor) -> None:
    local, capacity, hidden = x.shape
    owners, rows = (torch.arange(n, dtype=torch.int32, device=x.device) for n in (local, capacity))
    ids = torch.where(rows < counts[:, None], owners[:, None], -1).view(-1, 1)
    gates = torch.ones_like(ids, dtype=torch.float32)
    ops.experts(x.reshape(-1, hidden), ids, gates, experts, out.view(-1, hidden))
