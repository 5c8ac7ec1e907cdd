"""vLLM's own MoE layer as one rank of several would build it, with no other rank there."""

import contextlib
import types
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from compressed_tensors.quantization import preset_name_to_scheme
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.config.quantization import resolve_quantization_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.oracle import base as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize import batched as batching
from vllm.model_executor.layers.quantization import fp8, get_quantization_config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing
from vllm.platforms import current_platform
from vllm.v1.worker import workspace

import moefp8
from moefp8.serving import plugin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CAPACITY = 512
BOUNDS = {"fp8": 0.15, "bf16": 0.015}  # of a row's error, by precision


class Weights(NamedTuple):
    """Floats by vLLM's names: w1 is the gate, w3 up and w2 down. Without a gate, w1 is up."""

    matrices: dict
    biases: dict


def random_weights(experts=8, hidden=256, inter=256, gated=True, biased=False):
    """Each 128 x 128 block is exact in FP8, and has a scale of its own."""
    shapes = {"w1": (inter, hidden), "w2": (hidden, inter)}
    if gated:
        shapes["w3"] = shapes["w1"]
    matrices, biases = {}, {}
    for name, (n, k) in shapes.items():
        data, scale = moefp8.quantize_weight(torch.randn(experts, n, k) * 2 * k**-0.5)
        scale = torch.exp2(scale.log2().round() + torch.randint(-1, 2, scale.shape))
        matrices[name] = moefp8.FP8Tensor(data, scale).dequantize().to(DEVICE)
        if biased:
            biases[name] = (3 * torch.randn(experts, n)).bfloat16().float().to(DEVICE)
    return Weights(matrices, biases)


def random_tokens(weights, tokens, top_k=2):
    """Drawn on the CPU, so that a GPU gets the same."""
    experts, hidden, _ = weights.matrices["w2"].shape
    gates, ids = torch.rand(tokens, experts).topk(top_k)
    return tuple(t.to(DEVICE) for t in (torch.randn(tokens, hidden).bfloat16(), ids.int(), gates))


def swiglu(gate, up):
    return F.silu(gate) * up


def clamped(gate, up):
    return swiglu(gate.clamp(max=1), up.clamp(-1, 1))


def experts_of(layer):
    return layer.quant_method.moe_kernel.fused_experts


def record_of(layer):
    return experts_of(layer)._record(layer.w13_weight, layer.w2_weight, layer.activation)


def in_float32(weights, x, ids, gates, activation=swiglu):
    def product(name, e, rows):
        bias = weights.biases[name][e] if weights.biases else None
        return F.linear(rows, weights.matrices[name][e], bias)

    total = torch.zeros_like(x, dtype=torch.float32)
    for e in range(len(weights.matrices["w2"])):
        token, slot = torch.where(ids == e)
        parts = [product(n, e, x[token].float()) for n in ("w1", "w3") if n in weights.matrices]
        total.index_add_(0, token, product("w2", e, activation(*parts)) * gates[token, slot, None])
    return total


def row_errors(got, expected):
    return (got.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-20)


def assert_rows_close(got, expected, bound=BOUNDS["fp8"]):
    """FP8 activations cost a row 5 to 10%. That error points anywhere, so a wrong scale shows."""
    assert row_errors(got, expected).max() < bound
    assert abs((got.float() * expected).sum() / expected.square().sum() - 1) < 0.02


def parallel(by=None, rank=0, ranks=1, all2all=None):
    config = FusedMoEParallelConfig.make_no_parallel()
    if by == "channels":
        config.tp_rank, config.tp_size = rank, ranks
    elif by == "experts":
        config.ep_rank, config.ep_size, config.use_ep = rank, ranks, True
    if all2all:
        config.dp_rank, config.dp_size, config.all2all_backend = rank, ranks, all2all
    return config


def block_fp8(block=128):
    return fp8.Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[block] * 2)


def compressed_tensors():
    scheme = preset_name_to_scheme("FP8_BLOCK", ["Linear"]).model_dump(mode="json")
    config = {"format": "float-quantized", "config_groups": {"all": scheme}, "ignore": []}
    return get_quantization_config("compressed-tensors").from_config(config)


def on_load():
    return OnlineQuantizationConfig(resolve_quantization_config("fp8_per_block", None))


def start_worker():
    plugin.register()
    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(torch.empty(0, device=DEVICE).device)


@contextlib.contextmanager
def batched_tokens():
    """vLLM's stand-in for DeepEP, which needs no other rank."""

    def sender(moe, **options):
        return batching.BatchedPrepareAndFinalize(CAPACITY, moe.num_local_experts, 1, moe.ep_rank)

    deep_ep = types.SimpleNamespace(maybe_roundup_layer_hidden_size=lambda size: size)
    with (
        mock.patch.object(oracle, "maybe_make_prepare_finalize", sender),
        mock.patch.object(all2all_utils, "DeepEPLLPrepareAndFinalize", deep_ep, create=True),
    ):
        yield


@contextlib.contextmanager
def engine(backend="moefp8", precision=None):
    """What a worker has set up by the time that it builds a model."""
    start_worker()
    # The platform checks what a whole engine needs, and on a CPU that is another build of vLLM.
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        config = VllmConfig(
            kernel_config=KernelConfig(moe_backend=backend),
            additional_config={"moefp8": {"precision": precision}},
        )
    with set_current_vllm_config(config), torch.device(DEVICE):
        yield config


def build(weights, *, place=None, quantization=block_fp8, batched=False, precision=None, **options):
    """The rank's `RoutedExperts`, filled by vLLM's weight loader from the whole weights."""
    place, (experts, hidden, inter) = place or parallel(), weights.matrices["w2"].shape
    with contextlib.ExitStack() as stack:
        stack.enter_context(engine(precision=precision))
        stack.enter_context(mock.patch.object(factory, "make_parallel_config", return_value=place))
        group = types.SimpleNamespace(world_size=place.tp_size, rank_in_group=place.tp_rank)
        stack.enter_context(mock.patch.object(parallel_state, "_TP", group))
        if batched:
            stack.enter_context(batched_tokens())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # vLLM compiles its quantiser
        layer = factory.FusedMoEFactory(
            experts,
            2,
            hidden,
            inter,
            params_dtype=torch.bfloat16,
            quant_config=quantization(),
            prefix="experts",
            ckpt_names=("w1", "w2", "w3" if "w3" in weights.matrices else None),
            has_bias=bool(weights.biases),
            **options,
        ).routed_experts
        _load(layer, weights)
        finalize_layerwise_processing(layer, None)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def _load(layer, weights):
    serialised = layer.w2_weight.dtype == torch.float8_e4m3fn
    for shard, matrix in weights.matrices.items():
        tensors = {"weight": matrix.bfloat16()}
        if serialised:
            scale = "weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale"
            tensors["weight"], tensors[scale] = moefp8.quantize_weight(matrix)
        if weights.biases:
            tensors["bias"] = weights.biases[shard].bfloat16()
        for leaf, tensor in tensors.items():
            name = f"{'w2' if shard == 'w2' else 'w13'}_{leaf}"
            for expert, values in enumerate(tensor):
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, values, name, shard, expert)


def run(layer, x, ids, gates):
    with contextlib.ExitStack() as stack:
        if DEVICE == "cpu":  # the stand-in for DeepEP quantises with a GPU kernel
            quantize = lambda rows, *settings: moefp8.quantize(rows)  # noqa: E731
            stack.enter_context(mock.patch.object(batching, "moe_kernel_quantize_input", quantize))
        return layer.quant_method.apply(layer, x.clone(), gates, ids, None, None)
