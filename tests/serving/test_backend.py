"""The back end under vLLM's real layer, weight loader and modular kernel: `make test-vllm`.

With a GPU these run the kernels. Without one they run the twins, on vLLM's CPU platform.
"""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm.model_executor.layers.fused_moe.oracle import base as oracle
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.platforms import current_platform
from vllm_layers import (
    assert_rows_close,
    block_fp8,
    build,
    compressed_tensors,
    engine,
    in_float32,
    on_load,
    parallel,
    random_tokens,
    random_weights,
    row_errors,
    run,
    swiglu,
)

from moefp8 import Activation, FP8Experts, kernels, ops
from moefp8.core import graphs
from moefp8.kernels.runtime import cache
from moefp8.serving.experts import Moefp8BatchedExperts, Moefp8StandardExperts
from moefp8.serving.limits import SCHEME

both_formats = pytest.mark.parametrize("batched", [False, True], ids=["standard", "batched"])


def clamped(gate, up):
    return swiglu(gate.clamp(max=1), up.clamp(-1, 1))


def minimax(gate, up):
    gate = gate.clamp(max=1)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-1, 1) + 1)


OAI = {"swiglu_limit": 1.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
SITU = {"activation_situ_beta": 1.0, "activation_situ_linear_beta": 2.0}
ACTIVATIONS = {
    "silu": ({}, swiglu),
    "clamped": ({"swiglu_limit": 1.0}, clamped),
    "minimax": ({"activation": "swigluoai_uninterleave", **OAI}, minimax),
    "gelu": ({"activation": "gelu"}, lambda gate, up: F.gelu(gate) * up),
    "gelu_tanh": ({"activation": "gelu_tanh"}, lambda g, up: F.gelu(g, approximate="tanh") * up),
    "step": (
        {"activation": "swiglustep", "swiglu_limit": 1.0},
        lambda gate, up: F.silu(gate).clamp(max=1) * up.clamp(-1, 1),
    ),
    "situ": (
        {"activation": "situ", **SITU},
        lambda gate, up: gate.tanh() * gate.sigmoid() * 2 * (up / 2).tanh(),
    ),
}


def experts_of(layer):
    return layer.quant_method.moe_kernel.fused_experts


@both_formats
@pytest.mark.parametrize("biased", [False, True], ids=["", "biased"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_row_is_close_to_float32(name, biased, batched):
    (options, formula), weights = ACTIVATIONS[name], random_weights(biased=biased)
    layer = build(weights, batched=batched, **options)
    assert type(experts_of(layer)) is (Moefp8BatchedExperts if batched else Moefp8StandardExperts)
    for tokens in (1, 37, 500):
        batch = random_tokens(weights, tokens)
        expected = in_float32(weights, *batch, formula)
        assert_rows_close(run(layer, *batch), expected)
    if biased or set(options) - {"activation"}:  # so a dropped bias or number would have failed
        assert row_errors(in_float32(weights._replace(biases={}), *batch), expected).min() > 0.3


@both_formats
def test_experts_with_no_gate(batched):
    weights = random_weights(gated=False)
    batch = random_tokens(weights, 37)
    # vLLM's layer takes them only on a GPU.
    with mock.patch.object(type(current_platform), "is_cuda_alike", return_value=True):
        layer = build(weights, batched=batched, activation="relu2_no_mul")
    assert_rows_close(run(layer, *batch), in_float32(weights, *batch, lambda up: up.relu() ** 2))


@pytest.mark.parametrize("inter", [256, 192])
def test_bf16_weights_are_quantised_on_load(inter):
    weights = random_weights(inter=inter, biased=True)
    batch = random_tokens(weights, 37)
    got = run(build(weights, quantization=on_load), *batch)
    assert_rows_close(got, in_float32(weights, *batch))


@both_formats
@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("by", ["channels", "experts"])
def test_the_parts_from_all_shards_add_up_to_the_whole(by, ranks, batched):
    """768 channels end inside a block for 4 and 8 ranks, and leave two of the 8 with none."""
    all2all = "deepep_low_latency" if batched and by == "experts" else None
    for biased in (False, True):
        # vLLM pads no shard that has biases.
        weights = random_weights(inter=1024 if biased else 768, biased=biased)
        batch = random_tokens(weights, 37)
        places = [parallel(by, rank, ranks, all2all) for rank in range(ranks)]
        layers = [build(weights, place=p, batched=batched, swiglu_limit=1.0) for p in places]
        total = sum(run(layer, *batch).float() for layer in layers)
        assert_rows_close(total, in_float32(weights, *batch, clamped))
        whole = run(build(weights, batched=batched, swiglu_limit=1.0), *batch)
        assert_rows_close(total, whole.float(), bound=0.02)


@pytest.mark.parametrize("ids_type", [torch.int32, torch.int64])
def test_padding_adds_nothing_on_the_rank_of_the_last_expert(ids_type):
    weights = random_weights()
    x, ids, gates = random_tokens(weights, 37)
    ids[::3], x[::3], gates[::3] = -1, math.nan, math.nan
    ids[1::3, 0] = -1
    got = run(build(weights, place=parallel("experts", 1, 2)), x, ids.to(ids_type), gates)
    assert_rows_close(got, in_float32(weights, x, ids.where(ids >= 4, -1), gates))
    assert not got[::3].any()


@both_formats
def test_gates_that_vllm_put_on_the_input_are_not_applied_again(batched):
    weights = random_weights()
    x, ids, gates = random_tokens(weights, 37, top_k=1)
    gates = gates / 2
    layer = build(weights, batched=batched, apply_router_weight_on_input=True)
    expected = in_float32(weights, x * gates, ids, torch.ones_like(gates))
    assert_rows_close(run(layer, x, ids, gates), expected)


def test_nothing_is_copied():
    weights = random_weights()
    layer, batch = build(weights), random_tokens(weights, 5)
    with mock.patch.object(ops, "experts", wraps=ops.experts) as spy:
        result = run(layer, *batch)
    _, ids, gates, experts, out = spy.call_args.args
    assert out is result and ids is batch[1] and gates is batch[2]
    own = layer.w13_weight, layer.w13_weight_scale_inv, layer.w2_weight, layer.w2_weight_scale_inv
    assert [t.data_ptr() for t in (*experts.gate_up, *experts.down)] == [t.data_ptr() for t in own]


@both_formats
@pytest.mark.parametrize("loop", ["hopper", "portable", "blackwell"])
def test_precompile_covers_a_shard_that_vllm_has_padded(loop, batched):
    weights, place = random_weights(inter=320), parallel("channels", 1, 2)
    layer = build(weights, place=place, quantization=on_load, batched=batched, swiglu_limit=1.0)
    experts = experts_of(layer)
    needed = experts._specs(
        experts._record(layer.w13_weight, layer.w2_weight, layer.activation), loop
    )
    matrices = torch.empty(8, 640, 256, device="meta"), torch.empty(8, 256, 320, device="meta")
    whole = FP8Experts.from_float(*matrices, activation=Activation(limit=1.0)).as_record()
    assert needed and {*needed} <= {*kernels.served_specs(whole, torch.bfloat16, loop)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["silu", "clamped"])
def test_a_graph_needs_no_kernel_that_start_up_did_not_load(name):
    (options, formula), weights = ACTIVATIONS[name], random_weights()
    cache.load.cache_clear()
    layer = build(weights, place=parallel("experts", 0, 2), **options)
    loaded = cache.load.cache_info().currsize
    for tokens in (3000, 1, 11, 70, 400):
        batch = random_tokens(weights, tokens)
        graph, got = graphs.capture(lambda batch=batch: run(layer, *batch), batch[0].device)
        for target, values in zip(batch, random_tokens(weights, tokens), strict=True):
            target.copy_(values)
        x, ids, gates = batch
        ids[0, 0] = 0  # so that this rank has work
        graph.replay()
        expected = in_float32(weights, x, ids.where(ids < 4, -1), gates, formula)
        assert_rows_close(got, expected)
    assert cache.load.cache_info().currsize == loaded


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "swigluoai"}, "interleaves gate and up"),
        ({"activation": "relu2"}, "does not know the activation relu2"),
        ({"activation": "gelu", "swiglu_limit": 7.0}, "no agreed meaning"),
        ({"swiglu_alpha": 1.702}, "no agreed meaning"),
        ({"quantization": lambda: Fp8Config(True)}, "blocks of 128 x 128"),
        ({"quantization": lambda: block_fp8(64)}, "blocks of 128 x 128"),
        ({"quantization": lambda: None}, "not supported for unquantized"),
        ({"place": parallel("experts", 0, 2, "moonep")}, "--all2all-backend must be"),
    ],
)
def test_what_we_cannot_compute_is_refused_with_the_reason(options, reason):
    with pytest.raises(ValueError, match=f"moefp8.*{reason}"):
        build(random_weights(), **options)


def test_lora_is_refused():
    config, cls = build(random_weights()).moe_config, Moefp8StandardExperts
    config.is_lora_enabled = True
    supported, reason = cls.is_supported_config(cls, config, *SCHEME, config.activation_format)
    assert not supported and "LoRA" in reason


def test_a_compressed_tensors_checkpoint_runs_too():
    weights = random_weights()
    batch = random_tokens(weights, 37)
    layer = build(weights, quantization=compressed_tensors)
    assert_rows_close(run(layer, *batch), in_float32(weights, *batch))


def test_a_models_own_step_after_each_expert_is_refused():
    with pytest.raises(ValueError, match="own step after each expert"):
        experts_of(build(random_weights())).post_gemm2_hook = print


def test_it_is_neither_chosen_nor_mentioned_unless_it_is_named():
    config = build(random_weights()).moe_config
    config.moe_backend = "auto"
    with engine("auto"), mock.patch.object(oracle, "logger") as logger:
        assert Fp8MoEKernelOracle(config, *SCHEME).select_oot_backend() is None
    assert logger.mock_calls == []
    cls = Moefp8StandardExperts
    supported, reason = cls.is_supported_config(cls, config, *SCHEME, config.activation_format)
    assert not supported and "only when named" in reason
