"""What a config says of its checkpoint's format, so that others are refused before any download.

The tensors have the last word: see `dialects/`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from moefp8.core.constants import SCALE_BLOCK
from moefp8.core.formats import BLOCK_FP8, MXFP4, Format

# What one scale may cover.
TENSOR, CHANNEL, BLOCK = "tensor", "channel", "block"
ANY = frozenset((TENSOR, CHANNEL, BLOCK))

MODELOPT_CONFIG = "hf_quant_config.json"
_E4M3 = ("e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3fn", "torch.float8_e4m3fn")
_FP8_METHODS = (
    *("fp8", "finegrained_fp8", "fbgemm_fp8", "ptpc_fp8", "w8a8_fp8", "deepseek_v4_fp8"),
    *("fp8_per_tensor", "fp8_per_channel", "fp8_per_block"),
)
_MXFP4_METHODS = ("mxfp4", "gpt_oss_mxfp4")
_MODELOPT = {
    "FP8": TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL,
    "FP8_PB_WO": BLOCK,
    "FP8_BLOCK_SCALES": BLOCK,
}
_PRESETS = {"FP8": TENSOR, "FP8_DYNAMIC": CHANNEL, "FP8_BLOCK": BLOCK}  # of compressed-tensors


class Declared(NamedTuple):
    """What a `quantization_config` leads one to expect."""

    granularities: frozenset[str] = ANY
    fp8: bool = False
    experts: Format = BLOCK_FP8  # that they are held in
    foreign: bool = False  # moefp8 writes no such config


class Unreadable(ValueError):
    """The format is not one that moefp8 reads."""


def refuse(name: str) -> NoReturn:
    raise Unreadable(
        f"this checkpoint is quantised as {name}, which moefp8 cannot read. It reads BF16, FP16, "
        "FP32, FP8 e4m3 with a scale per tensor, per row or per 128x128 block, and the MXFP4 "
        "experts of gpt-oss and DeepSeek-V4"
    )


def declared(quantization: dict[str, Any] | None) -> Declared:
    """Raises Unreadable for another format, and TypeError or the like for a malformed one."""
    if not quantization:
        return Declared()
    if quantization.get("transform_config") or (quantization.get("online_rotation_config")):
        # Not Unreadable, which float tensors would overrule: these need the rotations too.
        raise ValueError("moefp8 cannot read a checkpoint with rotations (transform_config)")
    method = _word(quantization.get("quant_method") or "")
    if method in _MXFP4_METHODS:
        return Declared(experts=MXFP4, foreign=True)
    experts = _word(quantization.get("expert_dtype") or "fp8")
    if experts not in ("fp8", "fp4", "mxfp4", "bf16", "bfloat16", *_E4M3):
        refuse(experts.upper())
    ours = "ignored_layers" in quantization or quantization.get("activation_scheme") == "moefp8"
    found = frozenset(_granularities(method, quantization))
    return Declared(found or ANY, True, MXFP4 if experts.endswith("fp4") else BLOCK_FP8, not ours)


def _word(value: object) -> str:
    return str(value).strip().lower().replace("-", "_")


def _granularities(method: str, quantization: dict[str, Any]) -> Iterator[str]:
    inner = quantization.get("quantization") or quantization
    # NVIDIA's DeepSeek files keep the method "fp8", and name their own format beside it.
    if inner.get("quant_algo") or inner.get("moe_quant_algo") or method.startswith("modelopt"):
        yield from _modelopt(method, inner)
    elif method in ("compressed_tensors", "sparseml") or "config_groups" in quantization:
        yield from _compressed_tensors(quantization)
    elif method == "quark":
        yield from _quark(quantization)
    elif quantization.get("packing_format") == "auto_round:fp8":
        if isinstance(block := quantization.get("group_size"), list):
            yield _block(block)
    elif method in _FP8_METHODS or (not method and "bits" not in quantization):
        if (fmt := _word(quantization.get("fmt") or "e4m3")) not in _E4M3:
            refuse(f"FP8 {fmt}")
        if block := quantization.get("weight_block_size"):
            yield _block(block)
    else:
        bits = f" INT{quantization['bits']}" if "bits" in quantization else ""
        refuse(f"{method or 'an unnamed format'}{bits}")


def _block(size: Any) -> str:
    sides = size if isinstance(size, list | tuple) else str(size).split("x")
    if any(str(side).removesuffix(".0") != str(SCALE_BLOCK) for side in sides):
        refuse(f"FP8 in {'x'.join(map(str, sides))} blocks")
    return BLOCK


def _modelopt(method: str, settings: dict[str, Any]) -> Iterator[str]:
    named = [settings.get("quant_algo"), settings.get("moe_quant_algo")]
    named += [layer["quant_algo"] for layer in (settings.get("quantized_layers") or {}).values()]
    if "fp4" in method:
        named.append("NVFP4")
    for algorithm in (_word(name).upper() for name in named if name):
        if algorithm in _MODELOPT:
            yield _MODELOPT[algorithm]
        elif algorithm != "MIXED_PRECISION":
            refuse(f"ModelOpt {algorithm}")


def _compressed_tensors(settings: dict[str, Any]) -> Iterator[str]:
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors {sparse}")
    for name, group in (settings.get("config_groups") or {}).items():
        if isinstance(group, list):  # a preset's name, with the layers that it applies to
            if name.upper() in _PRESETS:
                yield _PRESETS[name.upper()]
            elif name.upper() != "UNQUANTIZED":
                refuse(f"compressed-tensors {name}{' (INT4)' if name.startswith('W4') else ''}")
        elif weights := group.get("weights"):
            kind = "FP" if _word(weights.get("type")) == "float" else "INT"
            kind += str(weights.get("num_bits", 8))
            implied = {None: TENSOR, -1: CHANNEL}.get(weights.get("group_size"), "group")
            strategy = _word(weights.get("strategy") or implied)
            if (kind, strategy) == ("FP4", "tensor_group"):
                refuse("compressed-tensors NVFP4")
            if kind != "FP8" or strategy not in ANY:
                refuse(f"compressed-tensors {kind} with a scale per {strategy}")
            if not weights.get("symmetric", True):
                refuse("compressed-tensors FP8 with zero points")
            size = weights.get("block_structure") or SCALE_BLOCK
            yield _block(size) if strategy == BLOCK else strategy


def _quark(settings: dict[str, Any]) -> Iterator[str]:
    schemes = [settings.get("global_quant_config") or {}]
    for table in ("layer_quant_config", "layer_type_quant_config"):
        schemes += (settings.get(table) or {}).values()
    for stages in (scheme.get("weight") for scheme in schemes):
        for weight in stages if isinstance(stages, list) else filter(None, [stages]):
            dtype, per = _word(weight.get("dtype")), _word(weight.get("qscheme"))
            strategy = per.removeprefix("per_")
            if dtype not in _E4M3 or strategy not in ANY:
                refuse(f"Quark {dtype.upper()} with a scale per {strategy}")
            yield _block(weight.get("block_size") or SCALE_BLOCK) if strategy == BLOCK else strategy
