"""The back end under vLLM's real layer, weight loader and modular kernel: `make test-vllm`.

With a GPU these run the kernels. Without one they run the twins, on vLLM's CPU platform.
"""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.oracle import base as oracle
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.platforms import current_platform
from vllm.v1.worker import ubatch_utils
from vllm_layers import (
    BOUNDS,
    DEVICE,
    assert_rows_close,
    block_fp8,
    build,
    clamped,
    compressed_tensors,
    engine,
    experts_of,
    in_float32,
    on_load,
    parallel,
    random_tokens,
    random_weights,
    record_of,
    row_errors,
    run,
    swiglu,
)

from moefp8 import Activation, FP8Experts, kernels, ops
from moefp8.core import graphs
from moefp8.kernels.runtime import cache, launch
from moefp8.serving.compat import BLOCK_SCHEME
from moefp8.serving.experts import Moefp8BatchedExperts, Moefp8StandardExperts

both_formats = pytest.mark.parametrize("batched", [False, True], ids=["standard", "batched"])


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
    needed = experts_of(layer)._specs(record_of(layer), loop)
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


@both_formats
def test_activations_can_stay_in_bf16(batched):
    weights = random_weights(biased=True)
    layer = build(weights, batched=batched, precision="bf16", swiglu_limit=1.0)
    for tokens in (1, 37):
        batch = random_tokens(weights, tokens)
        assert_rows_close(run(layer, *batch), in_float32(weights, *batch, clamped), BOUNDS["bf16"])


@pytest.mark.parametrize("quantization", [block_fp8, compressed_tensors])
@pytest.mark.parametrize(("by", "inter"), [("experts", 192), ("channels", 384)])
def test_widths_that_end_inside_a_block_are_padded_with_zeros(by, inter, quantization):
    weights = random_weights(inter=inter, biased=by == "experts" and quantization is block_fp8)
    batch, empty = random_tokens(weights, 37), torch.empty

    def spoilt(*shape, **options):
        t = empty(*shape, **options)
        return t.fill_(math.nan) if t.dtype == torch.float8_e4m3fn else t

    with mock.patch.object(torch, "empty", spoilt):
        layers = [
            build(weights, place=parallel(by, r, 2), quantization=quantization) for r in range(2)
        ]
    assert_rows_close(
        sum(run(layer, *batch).float() for layer in layers), in_float32(weights, *batch)
    )


def test_deepep_v2_gets_a_buffer_for_the_tokens_that_it_is_sent():
    """vLLM's own code makes the buffer, from a stand-in for DeepEP."""
    weights, manager = random_weights(), mock.Mock(dp_world_size=2, world_size=2, rank=0)
    sender = mock.Mock(maybe_roundup_layer_hidden_size=lambda size, dtype: size)
    sender.return_value = MoEPrepareAndFinalizeNoDPEPModular()
    with (
        mock.patch.object(all2all_utils, "get_ep_all2all_manager", return_value=manager),
        mock.patch.object(all2all_utils, "DeepEPV2PrepareAndFinalize", sender, create=True),
    ):
        layer = build(weights, place=parallel("experts", 0, 2, "deepep_v2"), swiglu_limit=1.0)
    assert experts_of(layer).expects_unquantized_inputs
    assert not manager.get_handle.call_args.args[0]["use_fp8_dispatch"]
    x, ids, gates = random_tokens(weights, 37)
    expected = in_float32(weights, x, ids.where(ids < 4, -1), gates, clamped)
    assert_rows_close(run(layer, x, ids, gates), expected)


def test_launches_leave_the_multiprocessors_that_vllm_reserves():
    build(random_weights())
    with (
        mock.patch.object(ubatch_utils, "current_platform"),
        mock.patch.object(torch.accelerator, "current_device_index"),
        mock.patch.object(ubatch_utils, "num_compute_units", return_value=132),
        mock.patch.object(launch, "_multiprocessors_of", return_value=132),
    ):
        told = []
        with ubatch_utils.SMControlContextManager(20, told.append, told.append):
            assert launch.multiprocessors(DEVICE) == 112
        assert launch.multiprocessors(DEVICE) == 132 and told == [20, 112, 132, 132]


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
        assert Fp8MoEKernelOracle(config, *BLOCK_SCHEME).select_oot_backend() is None
    assert logger.mock_calls == []
