"""Which of a model's expert layers are ours. The others get the back end that vLLM would choose."""

import functools
import logging
from typing import Any

from moefp8.core import checks
from moefp8.core.constants import SCALE_BLOCK
from moefp8.core.formats import BLOCK_FP8, PRECISIONS
from moefp8.kernels.runtime import launch
from moefp8.serving import NAME, compat, limits, methods, spellings
from moefp8.serving.activations import alternates
from moefp8.serving.limits import Declined

logger = logging.getLogger(f"vllm.{NAME}")


@functools.cache
def install() -> None:
    compat.on_new_layer(_choose, _finish)
    compat.on_new_model(_review)
    compat.on_reserved_multiprocessors(launch.limit_multiprocessors)


def _asked_precision() -> str | None:
    """From `--additional-config '{"moefp8": {"precision": "bf16"}}'`."""
    extra = compat.get_current_vllm_config().additional_config
    own = extra.get(NAME, {}) if isinstance(extra, dict) else {}
    if not isinstance(own, dict) or own.keys() - {"precision"}:
        raise ValueError(
            f'--additional-config takes {{"{NAME}": {{"precision": ...}}}}, got {own!r}'
        )
    if (precision := own.get("precision")) is not None:
        checks.choice(f"{NAME}.precision in --additional-config", precision, PRECISIONS)
    return precision


def _choose(layer: Any, select: compat.Select) -> Any:
    config = layer.moe_config
    if config.moe_backend != NAME:
        return select()
    precision, config.moe_backend = _asked_precision(), "auto"
    stock = compat.without_backend(select)
    try:
        if spell := spellings.METHODS.get(type(stock).__name__):
            return _four_bits(config, stock, spell(stock), precision)
        return _fp8(config, stock, select, precision)
    except Declined as reason:
        layer.moefp8_declined = str(reason)
        logger.info("%s stays with vLLM and not %s, since %s", layer.layer_name, NAME, reason)
    return select()


def _fp8(config: Any, stock: Any, select: compat.Select, precision: str | None) -> Any:
    if not hasattr(stock, "fp8_backend"):
        name = type(stock).__name__
        if "Unquantized" in name:
            raise Declined("its weights are not quantised. --quantization fp8_per_block does that")
        raise Declined(f"there are no kernels for the weights of {name}")
    if (block := getattr(stock, "weight_block_size", None)) is None or [*block] != [
        SCALE_BLOCK
    ] * 2:
        raise Declined(f"FP8 weights need scales for blocks of 128 x 128, got {block or 'none'}")
    if alternates(config.activation):
        raise Declined("its gate and up rows alternate, and so share their FP8 scales")
    precision = precision or limits.usual_precision(config, BLOCK_FP8)
    limits.check(config, BLOCK_FP8, precision)
    if not stock.uses_meta_device:  # quantising on load pads each shard afterwards
        limits.pad_shard(config, SCALE_BLOCK, SCALE_BLOCK, config.has_bias)
    config.moe_backend = NAME
    return methods.adopt(select(), precision)


def _four_bits(config: Any, stock: Any, spelling: spellings.Spelling, precision: str | None) -> Any:
    own = spelling.format
    precision = precision or limits.usual_precision(config, own)
    multiple = max(spelling.multiple, own.group)
    limits.check(config, own, precision)
    if alternates(config.activation) and not spelling.alternates:
        raise Declined("it is not known whether this checkpoint's gate and up rows alternate")
    if "sharded" in compat.get_current_vllm_config().load_config.load_format:
        raise Declined("a sharded state holds 4-bit weights in the layout of whatever saved it")
    if config.hidden_dim % multiple:
        raise Declined(f"the hidden size must be a multiple of {multiple}, got {config.hidden_dim}")
    # gpt-oss's own loader gives each rank whole groups, biases included.
    biased = config.has_bias and not alternates(config.activation)
    limits.pad_shard(config, multiple, own.group, biased)
    config.moe_backend = NAME
    return methods.adopt(stock, precision, spelling)


def _is_ours(layer: Any) -> bool:
    return isinstance(layer.quant_method, methods.Method)


def _finish(layer: Any) -> None:
    if _is_ours(layer):
        compat.clear_padding(layer)


def _review(layers: list[Any], engine: Any, model_config: Any) -> None:
    """A draft may be all BF16, and so may one stage of a pipeline."""
    ours = [layer.quant_method for layer in layers if _is_ours(layer)]
    reasons = [layer.moefp8_declined for layer in layers if hasattr(layer, "moefp8_declined")]
    is_named = engine.kernel_config.moe_backend == NAME
    is_stage = engine.parallel_config.pipeline_parallel_size > 1
    if ours:
        kinds = ", ".join(sorted({f"{m.format.title} at precision {m.precision}" for m in ours}))
        logger.info("%s serves %d of %d expert layers: %s", NAME, len(ours), len(layers), kinds)
    elif is_named and not is_stage and model_config.runner_type != "draft":
        raise ValueError(
            f"--moe-backend {NAME} serves no layer of this model, since "
            + "; and since ".join(
                dict.fromkeys(reasons or ["it has no experts that take a back end"])
            )
        )
