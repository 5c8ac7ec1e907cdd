"""A tiny random model of any mixture-of-experts family that transformers has."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

WIDTH, VOCABULARY = 128, 512
EXPERTS_CLASS = r"\w*(Experts|CDMoE|NaiveMoe)"
# The fullest model of a family is that of the first of these tasks that it has.
TASKS = (
    "MULTIMODAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "TOKEN_CLASSIFICATION",
    "BACKBONE",
)
# The most that a setting may be. Of the patterns that match its name, the first counts.
CEILINGS = {
    r"\w*vocab_size\w*|position_embedding_size": VOCABULARY,
    r"(\w+_)?(intermediate|ffn_hidden)_size(_mlp)?|d_ff|\w*(ffn|mlp|expert|hidden)_dim": 2 * WIDTH,
    r"(\w+_)?hidden_size|d_model|\w+_lora_rank": WIDTH,
    r"\w*(embed|decoder|output|input|_in|_out)_dim": WIDTH,
    r"(n_routed|num|num_local|moe_num)_experts": 8,
    r"(num_hidden|num|n|num_decoder|encoder|decoder)_layers|zero_expert_num": 4,
    r"(\w+_)?(n|num|attention)_(\w+_)?heads|depth|num_code_groups|num_quantizers": 2,
    r"num_experts_per_tok(en)?|moe_(k|topk)|top_k_experts": 2,
    r"n_groups?|num_expert_group|o_groups": 2,
    r"first_k_dense_replace|num_dense_layers|(en|de)coder_sparse_step|topk_group": 1,
}
NEEDED = r"(n_routed|num|top_k)_experts|num_experts_per_tok|moe_intermediate_size"  # even if None
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
LIMITS = [0.0, 0.0, 7.0, 4.0]
# What a config needs besides in order to be consistent, or to show all that its experts can do.
# The keys are model types, or the names of classes that have none.
EXTRAS = {
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
    "bailing_hybrid": HYBRID | {"expert_swiglu_limit_list": LIMITS},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "diffusion_gemma": {"vision_config": {"hidden_size": WIDTH, "num_hidden_layers": 1}},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": WIDTH},
    "dots3_note_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, -1, 4, 8]},
    "ernie4_5_vl_moe_text": {"hidden_size": 256, "moe_intermediate_size": [384, 128]},
    "gemma4": {"vision_config": {"hidden_size": WIDTH, "num_hidden_layers": 1}},
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": {"hidden_size": 256, "moe_intermediate_size": 384},
    "granitemoehybrid": HYBRID | {"mamba_n_heads": 4},
    "hunyuan_v1_moe": {"head_dim": 64, "num_experts": 8, "moe_topk": 2},
    "inkling_vision": {"patch_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID,
    "kolibri1_1": {"index_num_heads": 1, "num_hidden_layers": 5},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": {"hidden_sizes": (WIDTH,) * 4},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 256},
    "qwen4_exp_text": {
        "indexer_n_heads": 1,
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 64,
    },
    "radio": {"video_temporal_patch_size": 2},
    "step3p5": {"sliding_window": 512, "swiglu_limits": LIMITS},
    "vitpose_backbone": {"num_experts": 4, "part_features": 64},
}


def has_family(family):
    return (Path(transformers.__file__).parent / "models" / family).is_dir()


@functools.cache
def all_families():
    """transformers' packages that define experts, or whose default text model has them."""
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    defines = re.compile(rf"\nclass {EXPERTS_CLASS}\(".encode())
    own = {file.parent.name for file in sources if defines.search(file.read_bytes())}
    borrowing = set()
    for model_type, kind in CONFIG_MAPPING.items():
        with contextlib.suppress(Exception):  # not every config has a text part, or defaults
            text = "text_config" in kind.sub_configs and kind().text_config.model_type
            if text and model_type_to_module_name(text) in own:
                borrowing.add(model_type_to_module_name(model_type))
    return sorted(own | borrowing)


def shrunk(default, **changes):
    """A small config of the same class. Lists with an entry for each layer are derived anew."""
    settings = {}
    for field in dataclasses.fields(default):
        name = field.name
        value = vars(default).get(default.attribute_map.get(name, name))
        ceiling = next((most for names, most in CEILINGS.items() if re.fullmatch(names, name)), 0)
        if isinstance(value, PreTrainedConfig):
            settings[name] = shrunk(value, **changes)
            if type(default).__name__ == "Qwen3OmniMoeTalkerConfig":  # in 5.17 it takes only dicts
                settings[name] = settings[name].to_dict()
        elif name in changes:
            settings[name] = changes[name]
        elif name == "attention_multiplier":  # at 1, attention magnifies any rounding
            settings[name] = 0.125
        elif value is None and re.fullmatch(NEEDED, name):
            settings[name] = ceiling
        elif type(value) is int and re.search(r"_token_(id|index)$", name):
            settings[name] = value if value < VOCABULARY else 400 + value % 100
        elif type(value) is int and ceiling and field.default is not None:
            settings[name] = min(value, ceiling)
    extras = EXTRAS.get(default.model_type or type(default).__name__, {})
    return type(default)(**settings | copy.deepcopy(extras))


@torch.no_grad()
def family_model(family, **changes):
    """The family's fullest model in BF16, with weights that make its experts matter."""
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS]
    classes = [item for t in tables for item in t.items()]
    own = [item for item in classes if model_type_to_module_name(item[0]) == family]
    model_type, name = min(own, key=lambda item: item[0] != family)
    torch.manual_seed(0)
    model = getattr(transformers, name)(shrunk(CONFIG_MAPPING[model_type](), **changes))
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):  # DeepSeek-V4's table of each token's experts
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point() and tensor.dim() == 1:
            tensor += torch.randn_like(tensor) / 10
        elif tensor.is_floating_point() and tensor.dim() > 1:
            tensor.normal_(std=0.5 if key.endswith("proj_bias") else WIDTH**-0.5)
    model.bfloat16()
    for module in model.modules():
        if type(module).__name__ == "Inkling2TopKRouter":  # it takes only a float32 weight
            module.float()
    return model.eval()


def saved_family(family, folder):
    """Write the model, and load it as a user would, which keeps some weights in float32."""
    model = family_model(family)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=torch.bfloat16)


@torch.no_grad()
def text_logits(model):
    tokens = torch.randint(20, 400, (2, 16), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(model.device)
    decodes = "decoder_input_ids" in inspect.signature(model.forward).parameters
    more = {"decoder_input_ids": tokens} if decodes else {}
    return getattr(model, "thinker", model)(input_ids=tokens, **more).logits.flatten(0, 1).float()
