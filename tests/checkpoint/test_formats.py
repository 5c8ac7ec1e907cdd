"""Other people's checkpoints load with the values that their files stand for, or are refused."""

import json
import shutil
import warnings
from functools import partial

import pytest
import torch
from foreign_formats import (
    BLOCK_CONFIG,
    compressed_tensors,
    edit_config,
    read_tensors,
    rewrite,
    write_tensors,
)
from helpers import row_error
from tiny_models import (
    assert_same_model,
    expert_layers,
    logits,
    plain_load,
    saved_model,
    typical_error,
)
from transformers import FineGrainedFP8Config, Mxfp4Config

import moefp8
from moefp8.reference import dequantize

E8M0_CONFIG = BLOCK_CONFIG | {"scale_fmt": "ue8m0"}
STATIC_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "static",
    "ignored_layers": ["lm_head"],
}
# kv_a_proj_with_mqa has 512 + 64 = 576 rows, as in the real model.
DEEPSEEK = ("deepseek_v3", {"kv_lora_rank": 512, "moe_intermediate_size": 192})
MIXTRAL, QWEN3 = ("mixtral", {}), ("qwen3_moe", {})
GRANITE = ("granitemoe", {"intermediate_size": 256})


def power_of_two(stored):
    return partial(
        rewrite, config=E8M0_CONFIG, rounding=lambda s: s.log2().ceil().exp2(), stored=stored
    )


def kimi(folder, shards):
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    edit_config(folder, model_type="kimi_k2", auto_map=code)
    return rewrite(folder, shards=shards)


def modelopt(folder, shards, algorithm, **options):
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}})
    )
    return rewrite(folder, None, shards=shards, **options)


def fused(folder, shards, writer):
    """One 3-D tensor for all experts, as transformers writes without its original format."""
    model = plain_load(folder)
    write_tensors(folder, {})
    model.save_pretrained(folder, save_original_format=False)
    return writer(folder, shards=shards)


def from_compressed_tensors(folder, shards, scheme):
    pytest.importorskip("compressed_tensors")
    return compressed_tensors(folder, scheme, shards)


MODELOPT_BLOCK = partial(
    modelopt, algorithm="FP8_PB_WO", suffix="_scale", stored=lambda s: s[..., :, None, :, None]
)
PER_TENSOR = partial(rewrite, config=STATIC_CONFIG, block=(None, None), suffix="_scale")
EXACT = {
    "deepseek_v3": (DEEPSEEK, rewrite),
    "kimi_k2": (DEEPSEEK, kimi),
    "qwen3_bf16_scales": (
        QWEN3,
        partial(rewrite, rounding=lambda s: s.bfloat16().float(), stored=torch.Tensor.bfloat16),
    ),
    "e8m0_as_float32": (DEEPSEEK, power_of_two(lambda s: s)),
    "e8m0": (DEEPSEEK, power_of_two(lambda s: s.to(torch.float8_e8m0fnu))),
    "e8m0_as_uint8": (DEEPSEEK, power_of_two(lambda s: (s.log2() + 127).to(torch.uint8))),
    "compressed_tensors_block": (DEEPSEEK, partial(from_compressed_tensors, scheme="FP8_BLOCK")),
    "compressed_tensors_tensor": (MIXTRAL, partial(from_compressed_tensors, scheme="FP8")),
    "per_tensor": (MIXTRAL, partial(PER_TENSOR, stored=torch.squeeze, input_scales=True)),
    "modelopt_block": (QWEN3, MODELOPT_BLOCK),
    "fused": (QWEN3, partial(fused, writer=rewrite)),
    "fused_granite": (GRANITE, rewrite),
    "fused_modelopt": (QWEN3, partial(fused, writer=MODELOPT_BLOCK)),
    "fused_per_tensor_gpt_oss": (("gpt_oss", {}), partial(PER_TENSOR, stored=torch.squeeze)),
}
REQUANTIZED = {
    "compressed_tensors_channel": (QWEN3, partial(from_compressed_tensors, scheme="FP8_DYNAMIC")),
    "modelopt_channel": (
        MIXTRAL,
        partial(
            modelopt,
            algorithm="FP8_PER_CHANNEL_PER_TOKEN",
            block=(1, None),
            suffix="_scale",
            stored=torch.squeeze,
        ),
    ),
    # Four rows of scales, as in our own layout, but the second spans gate and up.
    "fused_with_a_shared_block": (("granitemoe", {"intermediate_size": 200}), rewrite),
    "fused_interleaved_gpt_oss": (("gpt_oss", {}), rewrite),
}


def float_model(source, values, folder):
    """The model that the values make, loaded by transformers alone."""
    shutil.copytree(source, folder)
    write_tensors(folder, values)
    return plain_load(folder, dtype=torch.float32)


def weight_errors(model, expanded):
    """The worst row of each weight against the float model's."""
    errors, state = {}, model.state_dict()
    for key, expected in expanded.state_dict().items():
        got, owner = state[key], expanded.get_submodule(key.rpartition(".")[0])
        if (scale := state.get(key + "_scale_inv")) is not None:
            parts = 2 if key.endswith("gate_up_proj") else 1
            halves = zip(got.chunk(parts, -2), scale.chunk(parts, -2), strict=True)
            got = torch.cat([dequantize(*half) for half in halves], -2)
            expected = expected.mT if getattr(owner, "is_transposed", False) else expected
        if "gate_up_proj" in key and not owner.is_concatenated:
            expected = torch.cat((expected[:, ::2], expected[:, 1::2]), 1)
        errors[key] = row_error(got.float(), expected)
    return errors


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", EXACT | REQUANTIZED)
def test_format_loads(name, shards, tmp_path):
    (family, changes), writer = (EXACT | REQUANTIZED)[name]
    source = saved_model(tmp_path / "bf16", family, **changes)
    folder = shutil.copytree(source, tmp_path / "fp8")
    expanded = float_model(source, writer(folder, shards=shards), tmp_path / "float")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, info = moefp8.from_pretrained(folder, output_loading_info=True)
    assert any("requantised" in str(w.message) for w in caught) == (name in REQUANTIZED)
    assert not any(info.values())
    assert max(weight_errors(model, expanded).values()) <= (0.045 if name in REQUANTIZED else 0)
    assert isinstance(model.model.layers[0].self_attn.o_proj, moefp8.FP8Linear)
    assert typical_error(logits(model), logits(expanded)) < 0.08
    if shards == 1:
        model.save_pretrained(tmp_path / "saved")
        assert_same_model(moefp8.from_pretrained(tmp_path / "saved"), model)


def test_576_rows_have_five_rows_of_scales_and_the_last_is_for_64(tmp_path):
    folder = saved_model(tmp_path, DEEPSEEK[0], **DEEPSEEK[1])
    values = rewrite(folder)
    linear = moefp8.from_pretrained(folder).model.layers[0].self_attn.kv_a_proj_with_mqa
    assert (linear.weight.shape, linear.weight_scale_inv.shape) == ((576, 256), (5, 2))
    last = linear.weight[512:, :128].float() * linear.weight_scale_inv[4, 0]
    assert torch.equal(
        last, values["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"][512:, :128]
    )


def test_layers_left_in_bf16_are_quantised_on_load(tmp_path):
    folder = saved_model(tmp_path, "mixtral")
    original, expected = read_tensors(folder), moefp8.from_pretrained(folder)
    rewrite(folder)
    mixed = {k: v for k, v in read_tensors(folder).items() if "layers.1." not in k}
    write_tensors(folder, original | mixed)
    got, expected = (m.model.layers[1] for m in (moefp8.from_pretrained(folder), expected))
    assert type(got.self_attn.q_proj) is torch.nn.Linear
    assert torch.equal(got.mlp.experts.down_proj.float(), expected.mlp.experts.down_proj.float())


def test_a_model_that_transformers_expanded_from_mxfp4_is_swapped_and_saved(tmp_path):
    folder = saved_model(tmp_path / "mxfp4", "gpt_oss", hidden_size=128, intermediate_size=128)
    tensors = read_tensors(folder)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(
            120, 123, (experts, n, k // 32), dtype=torch.uint8
        )
    write_tensors(folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    model = plain_load(folder, quantization_config=Mxfp4Config(dequantize=True))
    before = logits(model)
    moefp8.replace_experts(model)
    assert len(expert_layers(model)) == 2
    assert typical_error(logits(model), before) < 0.06
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(moefp8.from_pretrained(tmp_path / "saved"), model)


def test_a_model_that_transformers_expanded_from_fp8_is_swapped_and_saved(tmp_path):
    moefp8.convert(saved_model(tmp_path / "bf16", "mixtral"), tmp_path / "fp8")
    model = plain_load(tmp_path / "fp8", quantization_config=FineGrainedFP8Config(dequantize=True))
    moefp8.replace_experts(model).save_pretrained(tmp_path / "saved")
    assert read_tensors(tmp_path / "saved").keys() == read_tensors(tmp_path / "fp8").keys()
    assert_same_model(moefp8.from_pretrained(tmp_path / "saved"), model)
