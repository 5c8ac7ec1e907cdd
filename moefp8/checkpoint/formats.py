"""Which quantised formats load, judged from the config before any weight is downloaded."""

from typing import Any, NoReturn

from moefp8.core.constants import SCALE_BLOCK

# What one scale may cover.
TENSOR, CHANNEL, BLOCK = "tensor", "channel", "block"
ANY = frozenset((TENSOR, CHANNEL, BLOCK))

MODELOPT_CONFIG = "hf_quant_config.json"
_MODELOPT = {"FP8": TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL, "FP8_PB_WO": BLOCK}
_MXFP4_ADVICE = """ Let transformers expand it, then swap the experts:
    config = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    moefp8.replace_experts(model)"""


def granularities(quantization: dict[str, Any] | None) -> frozenset[str]:
    """What a scale may cover under this `quantization_config`. Other formats than FP8 raise."""
    if not quantization:
        return ANY
    method = str(quantization.get("quant_method", "")).lower()
    if method == "fp8":
        if (fmt := quantization.get("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
            refuse(f"FP8 {fmt}")
        block = quantization.get("weight_block_size")
        return frozenset((_block(block),) if block else (TENSOR, CHANNEL))
    if method == "compressed-tensors":
        return _compressed_tensors(quantization)
    if method == "fbgemm_fp8":
        return frozenset((CHANNEL,))
    if method.startswith("modelopt") or "quant_algo" in quantization:
        algorithm = str(quantization.get("quantization", quantization).get("quant_algo")).upper()
        if algorithm not in _MODELOPT:
            refuse(f"ModelOpt {algorithm}")
        return frozenset((_MODELOPT[algorithm],))
    if method == "mxfp4":
        refuse("MXFP4", _MXFP4_ADVICE)
    bits = f" INT{quantization['bits']}" if "bits" in quantization else ""
    refuse(f"{method or 'an unnamed format'}{bits}")


def refuse(name: str, advice: str = "") -> NoReturn:
    raise ValueError(
        f"this checkpoint is quantised as {name}, which moefp8 cannot read. It reads BF16, FP16, "
        f"FP32, and FP8 e4m3 with a scale per tensor, per row or per 128x128 block.{advice}"
    )


def _block(size: Any) -> str:
    sides = [str(side) for side in size] if isinstance(size, list | tuple) else [str(size)]
    if "x".join(sides) != f"{SCALE_BLOCK}x{SCALE_BLOCK}":
        refuse(f"FP8 in {'x'.join(sides)} blocks")
    return BLOCK


def _compressed_tensors(quantization: dict[str, Any]) -> frozenset[str]:
    if quantization.get("transform_config"):
        refuse("compressed-tensors with rotations (transform_config)")
    if (sparse := (quantization.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors {sparse}")
    found = set()
    for group in (quantization.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind = f"{'FP' if weights.get('type') == 'float' else 'INT'}{weights.get('num_bits')}"
        strategy = weights.get("strategy")
        if kind != "FP8" or strategy not in ANY:
            refuse(f"compressed-tensors {kind} with a scale per {strategy}")
        if not weights.get("symmetric", True):
            refuse("compressed-tensors FP8 with zero points")
        found.add(_block(weights.get("block_structure")) if strategy == BLOCK else strategy)
    return frozenset(found) or ANY
