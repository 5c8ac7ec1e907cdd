"""4-bit checkpoints, from their files through vLLM's own models and loader."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.models import qwen3_moe
from vllm_files import HIDDEN, KINDS, qwen, save
from vllm_layers import (
    BOUNDS,
    assert_rows_close,
    experts_of,
    in_float32,
    random_tokens,
    record_of,
    run,
)
from vllm_models import configure, load_layer

from moefp8 import kernels
from moefp8.core import graphs
from moefp8.kernels.runtime import cache

every_kind = pytest.mark.parametrize("name", KINDS)
each_format = pytest.mark.parametrize("name", ["int4-zeros", "nvfp4", "gpt-oss"])


def check(layers, weights, kind, tokens=37):
    batch, precision = random_tokens(weights, tokens), record_of(layers[0]).precision
    total = sum(run(layer, *batch).float() for layer in layers)
    assert_rows_close(total, in_float32(weights, *batch, kind.formula), BOUNDS[precision])


@every_kind
@pytest.mark.parametrize("precision", [None, "fp8", "bf16"])
def test_each_row_is_close_to_float32(name, precision, tmp_path):
    kind = KINDS[name]
    weights, layer = save(kind, tmp_path), load_layer(configure(tmp_path, precision=precision))
    record = record_of(layer)
    assert kind.method in type(layer.quant_method).__name__ and record.format.name == kind.format
    assert record.precision == (precision or record.format.precision)
    assert (record.down_bias is not None) == bool(weights.biases)
    torch.testing.assert_close(record.down.dequantize(), weights.matrices["w2"], rtol=1e-6, atol=0)
    for tokens in (1, 37, 500):
        check([layer], weights, kind, tokens)


@every_kind
@pytest.mark.parametrize("by", ["channels", "experts"])
def test_the_parts_from_all_shards_add_up_to_the_whole(name, by, tmp_path):
    """768 channels end inside a group of 128 for 4 and 8 ranks. gpt-oss's 288 do so for all."""
    kind = KINDS[name]
    weights = save(kind, tmp_path, inter=288 if name == "gpt-oss" else 768)
    for ranks, precision in itertools.product((2, 4, 8), BOUNDS):
        config = configure(tmp_path, by, ranks, precision)
        check([load_layer(config, rank) for rank in range(ranks)], weights, kind)


@pytest.mark.parametrize("name", ["gptq", "awq"])
@pytest.mark.parametrize(
    ("by", "ranks"), [("channels", 2), ("channels", 4), ("channels", 8), ("experts", 2)]
)
def test_the_method_that_repacks_as_it_loads(name, by, ranks, tmp_path):
    """vLLM also falls back to it for shapes that Marlin lacks."""
    float_router = KINDS[name].quantization | {"dynamic": {"-:.*mlp.gate$": {}}}
    weights = save(KINDS[name], tmp_path, inter=768, quantization_config=float_router)
    config = configure(tmp_path, by, ranks, quantization="moe_wna16")
    layers = [load_layer(config, rank) for rank in range(ranks)]
    assert type(layers[0].quant_method).__name__ == "MoeWNA16Method"
    check(layers, weights, KINDS[name])


def test_the_method_that_deepseek_v41_takes_on_hopper(tmp_path):
    from vllm.models.deepseek_v4 import quant_config
    from vllm.models.deepseek_v41.nvidia.quantization import MarlinMxfp4MoEMethod

    kind = KINDS["deepseek-v4"]
    weights, config = save(kind, tmp_path, inter=576), configure(tmp_path, "channels", 2)
    with mock.patch.object(quant_config, "Mxfp4MoEMethod", MarlinMxfp4MoEMethod):
        layers = [load_layer(config, rank) for rank in range(2)]
    assert isinstance(layers[0].quant_method, MarlinMxfp4MoEMethod)
    check(layers, weights, kind)


def test_shards_that_would_cut_a_group_of_nvfp4(tmp_path):
    """As Nemotron's 1,856 channels would on 8 ranks."""
    weights = save(KINDS["modelopt"], tmp_path, inter=80)
    for ranks in (1, 2):
        config = configure(tmp_path, "channels", ranks)
        check([load_layer(config, rank) for rank in range(ranks)], weights, KINDS["modelopt"])


@each_format
@pytest.mark.parametrize("precision", BOUNDS)
def test_the_batched_format_reads_no_spare_row(name, precision, tmp_path):
    weights, config = save(KINDS[name], tmp_path), configure(tmp_path, "experts", 2, precision)
    layers = [load_layer(config, rank, batched=True) for rank in range(2)]
    for experts in map(experts_of, layers):

        def spoilt(apply=experts.apply, **call):
            x, counts = call["hidden_states"], call["expert_tokens_meta"].expert_num_tokens
            assert x.dim() == 3
            x[torch.arange(x.shape[1], device=x.device) >= counts[: len(x), None]] = torch.nan
            apply(**call)

        experts.apply = spoilt
    for tokens in (1, 37):
        check(layers, weights, KINDS[name], tokens)


@each_format
def test_a_hidden_size_that_the_all_to_all_has_widened(name, tmp_path):
    weights = save(KINDS[name], tmp_path)
    with mock.patch.object(all2all_utils, "maybe_roundup_layer_hidden_size", return_value=384):
        layer = load_layer(configure(tmp_path, precision="bf16"))
    x, ids, gates = random_tokens(weights, 37)
    got = run(layer, F.pad(x, (0, 384 - HIDDEN)), ids, gates)[:, :HIDDEN]
    expected = in_float32(weights, x, ids, gates, KINDS[name].formula)
    assert_rows_close(got, expected, BOUNDS["bf16"])


@every_kind
def test_there_is_one_copy_of_the_weights_and_a_call_makes_none(name, tmp_path):
    weights, layer = save(KINDS[name], tmp_path), load_layer(configure(tmp_path))
    held = {
        p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in layer.parameters()
    }
    assert 8 * sum(held.values()) < 4.8 * sum(m.numel() for m in weights.matrices.values())
    record = record_of(layer)
    for weight in (record.gate_up, record.down):
        assert kernels.addressable_weight(weight) is weight
        assert all(t.data_ptr() in held for t in record.format.tensors(weight))


def qwen_with(**options):
    """What no Qwen's config can say."""
    factory = functools.partial(qwen3_moe.FusedMoEFactory, **options)
    return mock.patch.object(qwen3_moe, "FusedMoEFactory", factory)


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_biases_are_added_whether_or_not_vllm_has_a_parameter_for_them(name, tmp_path):
    kind = KINDS[name]._replace(model=functools.partial(qwen, biased=True))
    weights, config = save(kind, tmp_path), configure(tmp_path, "channels", 2)
    with qwen_with(has_bias=True):
        check([load_layer(config, rank) for rank in range(2)], weights, kind)


def test_experts_with_no_gate(tmp_path):
    model = functools.partial(qwen, gated=False)
    kind = KINDS["modelopt"]._replace(model=model, formula=lambda up: up.relu() ** 2)
    weights, config = save(kind, tmp_path), configure(tmp_path)
    with (
        qwen_with(activation="relu2_no_mul", ckpt_names=("gate_proj", "down_proj", None)),
        mock.patch.object(moe_config, "current_platform"),  # 0.35 takes them on no CPU
    ):
        layer = load_layer(config)
    check([layer], weights, kind)


def test_a_scale_that_is_no_number_is_refused_and_dummy_weights_are_not(tmp_path):
    def write(n, k):
        matrix, tensors = KINDS["nvfp4"].write(n, k)
        tensors["weight_scale"].view(torch.uint8)[0, 0] = 0x7F
        return matrix, tensors

    save(KINDS["nvfp4"]._replace(write=write), tmp_path)
    with pytest.raises(ValueError, match=r"mlp\.experts\.w13 has a scale that is negative or NaN"):
        load_layer(configure(tmp_path))
    assert record_of(load_layer(configure(tmp_path, load_format="dummy"))).format.name == "nvfp4"


@each_format
@pytest.mark.parametrize("batched", [False, True])
def test_precompile_covers_a_shard(name, batched, tmp_path):
    save(KINDS[name], tmp_path)
    whole = record_of(load_layer(configure(tmp_path)))
    layer = load_layer(configure(tmp_path, "channels", 4), batched=batched)
    needed = experts_of(layer)._specs(record_of(layer), "hopper")
    assert needed and {*needed} <= {*kernels.served_specs(whole, torch.bfloat16)} <= {
        *kernels.all_specs()
    }


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("precision", BOUNDS)
def test_a_graph_needs_no_kernel_that_start_up_did_not_load(name, precision, tmp_path):
    kind, weights = KINDS[name], save(KINDS[name], tmp_path)
    cache.load.cache_clear()
    layer = load_layer(configure(tmp_path, precision=precision))
    loaded = cache.load.cache_info().currsize
    for tokens in (3000, 1, 11, 70, 400):
        batch = random_tokens(weights, tokens)
        graph, got = graphs.capture(lambda batch=batch: run(layer, *batch), batch[0].device)
        for target, values in zip(batch, random_tokens(weights, tokens), strict=True):
            target.copy_(values)
        graph.replay()
        assert_rows_close(got, in_float32(weights, *batch, kind.formula), BOUNDS[precision])
    assert cache.load.cache_info().currsize == loaded
