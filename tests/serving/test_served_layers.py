"""A layer that is not for us stays with vLLM, and a model must have one that is."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from helpers import pretend_card
from transformers import Qwen3Config

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_files import FLOATS, KINDS, compressed, save
from vllm_layers import DEVICE, block_fp8, build, parallel, random_weights, record_of
from vllm_models import as_rank, configure, expert_layers, load_layer

from moefp8.core.formats import BLOCK_FP8, MXFP4, NVFP4
from moefp8.serving import choice, limits, methods


@contextlib.contextmanager
def stopped_by_the_log(reason):
    """Whether vLLM then has a back end for the layer depends on the machine."""

    def stop(text, *values):
        raise InterruptedError(text % values)

    with (
        mock.patch.object(choice.logger, "info", stop),
        pytest.raises(InterruptedError, match=re.escape(reason)),
    ):
        yield


def layers_of(config):
    """Built, and not loaded: on a CPU, vLLM's own back ends lack their kernels."""
    with as_rank(config), torch.device(DEVICE):
        model = get_model_loader(config.load_config).create_model(config, config.model_config)
    return expert_layers(model)


def without(*layers):
    ignored = [*FLOATS, "re:.*mlp.gate$", *(f"re:.*layers.{i}.mlp.experts.*" for i in layers)]
    return {"quantization_config": KINDS["int4"].quantization | {"ignore": ignored}}


def test_a_bf16_layer_stays_with_vllm_with_one_line_in_the_log(tmp_path):
    save(KINDS["int4"], tmp_path, num_hidden_layers=3, **without(1))
    with mock.patch.object(choice.logger, "info") as log:
        layers = layers_of(configure(tmp_path))
    assert [isinstance(layer.quant_method, methods.Method) for layer in layers] == [1, 0, 1]
    assert type(layers[1].quant_method) is UnquantizedFusedMoEMethod
    assert "Requantization" not in layers[1].quant_method.experts_cls.__name__
    line, last = (text % tuple(values) for (text, *values), _ in log.call_args_list)
    assert line.startswith("model.layers.1.mlp.experts stays with vLLM") and "not quantised" in line
    assert last == "moefp8 serves 2 of 3 expert layers: INT4 at precision bf16"


def test_a_model_without_experts_is_refused_only_if_we_are_named(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    dense = Qwen3Config(architectures=["Qwen3ForCausalLM"], vocab_size=256, **sizes)
    dense.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="serves no layer of this model, since it has no experts"):
        layers_of(configure(tmp_path))
    config = configure(tmp_path)
    config.kernel_config.moe_backend = "auto"
    assert not layers_of(config)


def test_a_model_needs_a_layer_of_ours_and_a_draft_or_a_stage_does_not(tmp_path):
    save(KINDS["int4"], tmp_path, **without(0))
    with pytest.raises(
        ValueError, match="serves no layer of this model, since its weights are not"
    ):
        layers_of(configure(tmp_path))
    draft, stage = configure(tmp_path, runner="draft"), configure(tmp_path)
    stage.parallel_config.pipeline_parallel_size = 2
    for config in (draft, stage):
        assert type(layers_of(config)[0].quant_method) is UnquantizedFusedMoEMethod


def ct(*args, **options):
    config = compressed(*args, **options)
    return lambda: get_quantization_config("compressed-tensors").from_config(config)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "swigluoai"}, "rows alternate, and so share"),
        ({"activation": "swigluoai", "quantization": ct("", "int", 32)}, "not known whether"),
        ({"activation": "relu2"}, "does not know the activation relu2"),
        ({"activation": "gelu", "swiglu_limit": 7.0}, "no agreed meaning"),
        ({"swiglu_alpha": 1.702}, "no agreed meaning"),
        ({"quantization": lambda: Fp8Config(True)}, "blocks of 128 x 128, got none"),
        ({"quantization": lambda: block_fp8(64)}, "blocks of 128 x 128, got [64, 64]"),
        ({"quantization": ct("", "int", 32, num_bits=8)}, "got 8 bits"),
        ({"quantization": ct("", "int", 256)}, "groups of 256"),
        ({"place": parallel("experts", 0, 2, "moonep")}, "--all2all-backend must be"),
        (
            {"place": parallel("channels", 0, 4), "biased": True},
            "cannot pad biases. Add --enable-e",
        ),
        ({"place": parallel("channels", 0, 2), "inter": 192}, "cannot pad experts of 192 channels"),
    ],
)
def test_what_we_cannot_compute_is_left_with_the_reason(options, reason):
    options = dict(options)
    weights = random_weights(inter=options.pop("inter", 256), biased=options.pop("biased", False))
    with stopped_by_the_log(reason):
        build(weights, **options)


def test_lora_and_gpus_with_no_kernel_for_a_format_go_to_vllm(monkeypatch):
    config = build(random_weights()).moe_config
    config.device = "cuda"
    pretend_card(monkeypatch, "portable")
    for own, usual in ((BLOCK_FP8, "fp8"), (MXFP4, "bf16"), (NVFP4, "bf16")):
        assert limits.usual_precision(config, own) == usual
        limits.check(config, own, usual)
        limits.check(config, own, "bf16")
    with pytest.raises(limits.Declined, match="need Hopper's main loop"):
        limits.check(config, NVFP4, "fp8")
    config.is_lora_enabled = True
    with pytest.raises(limits.Declined, match="LoRA"):
        limits.check(config, BLOCK_FP8, "fp8")


def test_a_sharded_state_of_four_bits_is_left(tmp_path):
    """Ours would have gpt-oss's rows apart already, and they would be parted again."""
    save(KINDS["gpt-oss"], tmp_path)
    with stopped_by_the_log("sharded state"):
        layers_of(configure(tmp_path, load_format="sharded_state"))


def test_precision_comes_from_the_command_line(tmp_path):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    line = ["--moe-backend", "moefp8", "--additional-config.moefp8.precision", "fp8"]
    save(KINDS["int4"], tmp_path)
    config = configure(tmp_path, additional_config=parser.parse_args(line).additional_config)
    assert record_of(load_layer(config)).precision == "fp8"
    for wrong in ({"precision": "fp16"}, {"precison": "fp8"}, "fp8"):
        with pytest.raises(ValueError, match=r"--additional-config.*got"):
            load_layer(configure(tmp_path, additional_config={"moefp8": wrong}))
