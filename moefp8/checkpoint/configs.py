"""Each tool's `quantization_config`, so that other formats are refused before any download."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from moefp8.checkpoint.formats import ANY, BLOCK, CHANNEL, GROUP, TENSOR, Declared, refuse
from moefp8.core.constants import MX_GROUP, SCALE_BLOCK
from moefp8.core.formats import BLOCK_FP8, FORMATS, MXFP4, NVFP4, Format, int4

# Where ModelOpt, GPTQ and AWQ put it, if config.json has none.
FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
ROUTED = re.compile(r"(?<!shared_)experts")  # in the name of a routed expert's weight

_E4M3 = ("e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3fn", "torch.float8_e4m3fn")
_FP8_METHODS = (
    *("fp8", "finegrained_fp8", "fbgemm_fp8", "ptpc_fp8", "w8a8_fp8", "deepseek_v4_fp8"),
    *("fp8_per_tensor", "fp8_per_channel", "fp8_per_block", "mxfp8"),
)
_ROTATIONS = ("transform_config", "online_rotation_config", "rotation_config")
_AUTO_ROUND = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}


class Scheme(NamedTuple):
    """How some of the weights are quantised."""

    format: Format
    granularity: str | None = None  # of FP8's scales
    group: int | None = None  # of INT4, which is -1 for a whole row
    routed: bool = False  # whether the config gives it to routed experts by name
    module: str = ""  # the one module that it is for


def _integers(group: Any, has_zero: bool, tool: str) -> Scheme:
    if (group := int(group)) > 0 and group % int4.GROUPS[0]:
        refuse(f"{tool} INT4 in groups of {group}")
    held = max(size for size in int4.GROUPS if group < 1 or group % size == 0)
    return Scheme(int4.variant(held, torch.bfloat16, has_zero), group=group)


_W4AFP8 = _integers(128, False, "w4afp8")
_MODELOPT = {
    "FP8": Scheme(BLOCK_FP8, TENSOR),
    "W8A16_FP8": Scheme(BLOCK_FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(BLOCK_FP8, CHANNEL),
    "FP8_PB_WO": Scheme(BLOCK_FP8, BLOCK),
    "FP8_BLOCK_SCALES": Scheme(BLOCK_FP8, BLOCK),
    "MXFP8": Scheme(BLOCK_FP8, GROUP),
    "NVFP4": Scheme(NVFP4),
    "W4A16_NVFP4": Scheme(NVFP4),
}
_PRESETS = {  # of compressed-tensors
    "FP8": Scheme(BLOCK_FP8, TENSOR),
    "FP8_DYNAMIC": Scheme(BLOCK_FP8, CHANNEL),
    "FP8_BLOCK": Scheme(BLOCK_FP8, BLOCK),
    **dict.fromkeys(("MXFP8", "MXFP8A16"), Scheme(BLOCK_FP8, GROUP)),
    **dict.fromkeys(("MXFP4", "MXFP4A16"), Scheme(MXFP4)),
    **dict.fromkeys(("NVFP4", "NVFP4A16"), Scheme(NVFP4)),
    **dict.fromkeys(("W4A16", "W4AFP8"), _W4AFP8),
    "W4A16_ASYM": _integers(128, True, "compressed-tensors"),
}


def declared(quantization: dict[str, Any] | None) -> Declared:
    """Raises Unreadable for another format, and TypeError or the like for a malformed one."""
    if not quantization:
        return Declared()
    for key in filter(quantization.get, _ROTATIONS):
        # Not Unreadable, which float tensors would overrule: these need the rotations too.
        raise ValueError(f"moefp8 cannot read a checkpoint with rotations ({key})")
    method = _method(quantization)
    qweight = _qweight(method, quantization)
    schemes = list(_schemes(method, qweight, quantization))
    small = {scheme.format for scheme in schemes} - {BLOCK_FP8}
    integers = [scheme for scheme in schemes if scheme.group is not None]
    return Declared(
        frozenset(scheme.granularity for scheme in schemes if scheme.granularity) or ANY,
        any(scheme.format == BLOCK_FP8 for scheme in schemes),
        frozenset(s.format for s in schemes if s.routed or s.format in small or not small),
        not ("ignored_layers" in quantization or quantization.get("activation_scheme") == "moefp8"),
        frozenset(scheme.group for scheme in integers if scheme.group),
        frozenset(scheme.format.fields[-1].name == "zero" for scheme in integers),
        qweight,
        {scheme.module: scheme.format for scheme in schemes if scheme.module},
    )


def _word(value: object) -> str:
    return str(value).strip().lower().replace("-", "_")


def _method(quantization: dict[str, Any]) -> str:
    """The older files of GPTQ and AWQ name none."""
    implied = "gptq" if "desc_act" in quantization else "awq" if "w_bit" in quantization else ""
    return _word(quantization.get("quant_method") or implied).removeprefix("intel/")


def _schemes(method: str, qweight: str | None, quantization: dict[str, Any]) -> Iterator[Scheme]:
    inner = quantization.get("quantization") or quantization
    if qweight:
        yield from _gptq_or_awq(method, qweight, quantization)
    elif method in ("mxfp4", "gpt_oss_mxfp4"):
        yield Scheme(MXFP4)
    elif method == "w4afp8":
        yield from (
            _integers(inner.get("group_size", 128), False, method),
            Scheme(BLOCK_FP8, BLOCK),
        )
    # NVIDIA's DeepSeek files keep the method "fp8", and name their own format beside it.
    elif inner.get("quant_algo") or inner.get("moe_quant_algo") or method.startswith("modelopt"):
        yield from _modelopt(method, inner)
    elif method in ("compressed_tensors", "sparseml") or "config_groups" in quantization:
        yield from _compressed_tensors(quantization)
    elif method == "quark":
        yield from _quark(quantization)
    elif quantization.get("packing_format") == "auto_round:fp8":
        block = quantization.get("group_size")
        yield Scheme(BLOCK_FP8, _block(block) if isinstance(block, list) else None)
    elif method in _FP8_METHODS or (not method and "bits" not in quantization):
        yield from _fp8(quantization)
    else:
        bits = f" INT{quantization['bits']}" if "bits" in quantization else ""
        refuse(f"{quantization.get('packing_format') or method or 'an unnamed format'}{bits}")


def _fp8(settings: dict[str, Any]) -> Iterator[Scheme]:
    if (fmt := _word(settings.get("fmt") or "e4m3")) not in _E4M3:
        refuse(f"FP8 {fmt}")
    block = settings.get("weight_block_size")
    yield Scheme(BLOCK_FP8, _block(block) if block else None)
    experts = str(settings.get("expert_dtype") or "fp8").lower()
    if held := MXFP4 if experts == "fp4" else FORMATS.get(experts):
        yield Scheme(held)
    elif _word(experts) not in ("bf16", "bfloat16", *_E4M3):
        refuse(experts.upper())


def _block(size: Any) -> str:
    given = size if isinstance(size, list | tuple) else str(size).split("x")
    sides = [str(side).removesuffix(".0") for side in given]
    if sides == ["1", str(MX_GROUP)]:
        return GROUP
    if set(sides) != {str(SCALE_BLOCK)}:
        refuse(f"FP8 in {'x'.join(sides)} blocks")
    return BLOCK


def _modelopt(method: str, settings: dict[str, Any]) -> Iterator[Scheme]:
    layers = dict(settings.get("quantized_layers") or {})
    implied = "NVFP4" if method.endswith("fp4") else "MXFP8" if method.endswith("mxfp8") else None
    whole = settings | {"quant_algo": settings.get("quant_algo") or implied}
    experts = settings | {"quant_algo": settings.get("moe_quant_algo")}
    if _word(whole["quant_algo"]) == "mixed_precision":
        if not layers and not experts["quant_algo"]:  # as SGLang reads it
            yield from (_W4AFP8, Scheme(BLOCK_FP8, BLOCK))
    elif whole["quant_algo"]:
        layers[""] = whole
    elif not layers:
        yield Scheme(BLOCK_FP8)
    if method in _FP8_METHODS:
        yield Scheme(BLOCK_FP8)
    for name, layer in (layers | ({"experts": experts} if experts["quant_algo"] else {})).items():
        if (algorithm := _word(layer["quant_algo"]).upper()) not in _MODELOPT:
            refuse(f"ModelOpt {algorithm}")
        scheme = _MODELOPT[algorithm]
        sizes = None, NVFP4.group, str(NVFP4.group)
        if scheme.format == NVFP4 and layer.get("group_size") not in sizes:
            refuse(f"ModelOpt {algorithm} in groups of {layer['group_size']}")
        if layer.get("pre_quant_scale"):
            refuse(f"ModelOpt {algorithm} with smoothed activations (pre_quant_scale)")
        yield scheme._replace(routed=bool(ROUTED.search(name)), module=name)


def _compressed_tensors(settings: dict[str, Any]) -> Iterator[Scheme]:
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors {sparse}")
    for name, group in (settings.get("config_groups") or {}).items():
        if isinstance(group, list):  # a preset's name, with the layers that it applies to
            if name.upper() not in (*_PRESETS, "UNQUANTIZED"):
                refuse(f"compressed-tensors {name}")
            scheme, targets, packing = _PRESETS.get(name.upper()), group, None
        else:
            scheme = _compressed_weights(group["weights"]) if group.get("weights") else None
            targets, packing = group.get("targets") or [], group.get("format")
        if scheme is None:
            continue
        packing = _word(packing or settings.get("format") or "dense")
        if scheme.format != BLOCK_FP8 and not re.search("pack_quantized|mixed|dense", packing):
            refuse(f"compressed-tensors {scheme.format.title}, stored as {packing}")
        yield scheme._replace(routed=any(ROUTED.search(t) or t == "Linear" for t in targets))


def _compressed_weights(weights: dict[str, Any]) -> Scheme:
    kind = {"float": "FP"}.get(word := _word(weights.get("type") or "int"), word.upper())
    kind += str(weights.get("num_bits", 8))
    size, has_zero = weights.get("group_size"), not weights.get("symmetric", True)
    strategy = _word(weights.get("strategy") or {None: TENSOR, -1: CHANNEL}.get(size, GROUP))
    if _word(weights.get("actorder")) in ("group", "dynamic", "true"):
        refuse(f"compressed-tensors {kind} with scattered groups (actorder: group)")
    if kind == "INT4" and strategy in (GROUP, CHANNEL):
        return _integers(size or (-1 if strategy == CHANNEL else 0), has_zero, "compressed-tensors")
    if has_zero and kind.startswith("FP"):
        refuse(f"compressed-tensors {kind} with zero points")
    if kind == "FP8" and strategy in ANY:
        block = weights.get("block_structure") or SCALE_BLOCK
        return Scheme(BLOCK_FP8, _block(block) if strategy == BLOCK else strategy)
    if (kind, strategy, size) == ("FP8", GROUP, MX_GROUP):
        return Scheme(BLOCK_FP8, GROUP)
    for own, wanted in ((NVFP4, "tensor_group"), (MXFP4, GROUP)):
        if (kind, strategy, size or own.group) == ("FP4", wanted, own.group):
            return Scheme(own)
    refuse(f"compressed-tensors {kind} with a scale per {strategy}{f' of {size}' * bool(size)}")


def _qweight(method: str, settings: dict[str, Any]) -> str | None:
    """How the files of GPTQ, AWQ and AutoRound lie. None for those of other tools."""
    if method == "auto_round":
        return _AUTO_ROUND.get(settings.get("packing_format") or "auto_round:auto_gptq")
    if method not in ("gptq", "gptq_marlin", "awq", "awq_marlin"):
        return None
    named = filter(None, map(settings.get, ("checkpoint_format", "format", "version")))
    layout = "marlin" if settings.get("is_marlin_format") else _word(next(named, ""))
    if method.startswith("awq") and layout in ("", "gemm"):
        if _word(settings.get("backend")) != "llm_awq":
            return "awq"
        layout = "llm-awq"
    elif method.startswith("gptq") and layout in ("", "gptq", "gptq_v2"):
        by_words = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))
        return "gptq_v2" if layout == "gptq_v2" else "gptqmodel" if by_words else "gptq"
    refuse(f"{method.upper()} in the {layout} layout")


def _gptq_or_awq(method: str, qweight: str, settings: dict[str, Any]) -> Iterator[Scheme]:
    tool = method.replace("_", "-").upper()
    changed = settings.get("dynamic") or settings.get("extra_config") or {}  # for some layers
    for own in (settings, *(settings | c for name, c in changed.items() if name[:2] != "-:")):
        if (bits := int(own.get("bits") or own.get("w_bit") or 4)) >= 16:
            continue
        kind = _word(own.get("data_type") or "int")
        if bits != 4 or not kind.startswith("int"):
            refuse(f"{tool} {kind.upper()}{bits}")
        if not _word(own.get("pack_dtype") or "int32").endswith("int32"):
            refuse(f"{tool} packed in {own['pack_dtype']}")
        group = own.get("group_size") or own.get("q_group_size") or 0
        static = own.get("static_groups") or (own.get("meta") or {}).get("static_groups")
        if own.get("desc_act") and not static and group != -1:
            refuse(f"{tool} with scattered groups (desc_act)")
        yield _integers(group, qweight == "awq" or not own.get("sym"), tool)


def _quark(settings: dict[str, Any]) -> Iterator[Scheme]:
    schemes = [settings.get("global_quant_config") or {}]
    for table in ("layer_quant_config", "layer_type_quant_config"):
        schemes += (settings.get(table) or {}).values()
    for stages in (scheme.get("weight") for scheme in schemes):
        for weight in stages if isinstance(stages, list) else filter(None, [stages]):
            dtype, per = _word(weight.get("dtype")), _word(weight.get("qscheme"))
            strategy = per.removeprefix("per_")
            if dtype not in _E4M3 or strategy not in ANY:
                refuse(f"Quark {dtype.upper()} with a scale per {strategy}")
            block = weight.get("block_size") or SCALE_BLOCK
            yield Scheme(BLOCK_FP8, _block(block) if strategy == BLOCK else strategy)
