"""How each of vLLM's methods holds 4-bit experts once it has loaded them.

Several files can lead to one method: AutoRound's become GPTQ's or AWQ's, and SGLang's `w4afp8`
becomes compressed-tensors'. A model's own subclass may compute anything, so names must match.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefp8.core.formats import MXFP4, NVFP4, Format, int4, nibbles
from moefp8.serving.limits import Declined

ALIGNED = 32  # codes in the 16 bytes that the kernels need between the starts of rows
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # for each of a word's outputs, the nibble that holds it


def _as_it_is(t: Tensor) -> Tensor:
    return t


class Held(NamedTuple):
    """A parameter, by its name after "w13_" or "w2_", and how it becomes a field of the format."""

    name: str
    read: Callable[[Tensor], Tensor] = _as_it_is


class Spelling(NamedTuple):
    format: Format
    fields: tuple[Held, ...]
    multiple: int = ALIGNED  # of the channels that the method allocates
    alternates: bool = False  # whether it loads gpt-oss, whose gate and up rows alternate


def _words(t: Tensor) -> Tensor:
    """Codes in order along K, in integers of any size."""
    return t.contiguous().view(torch.uint8)


def _unpacked(t: Tensor) -> Tensor:
    return nibbles.unpacked(_words(t))


def _zeros_down_columns(t: Tensor) -> Tensor:
    return _unpacked(t.mT).mT


def _awq_unpacked(t: Tensor) -> Tensor:
    return _unpacked(t).unflatten(-1, (-1, 8))[..., AWQ_ORDER].flatten(-2).mT


def _awq_codes(t: Tensor) -> Tensor:
    return torch.stack([nibbles.packed(_awq_unpacked(expert)).contiguous() for expert in t])


def _int4(method: Any, bits: int, group: int, *fields: Held | None, **options: Any) -> Spelling:
    dtype = method.moe.in_dtype
    if bits != 4 or group not in int4.GROUPS or dtype not in int4.SCALE_TYPES:
        raise Declined(
            f"integer weights must have 4 bits, groups of 32, 64 or 128 and 16-bit scales, got "
            f"{bits} bits, groups of {group} and {dtype}"
        )
    held = tuple(filter(None, fields))
    return Spelling(int4.variant(group, dtype, len(held) > 2), held, **options)


def _compressed_int4(method: Any, multiple: int = ALIGNED) -> Spelling:
    given = method.weight_quant
    zeros = None if given.symmetric else Held("weight_zero_point", _zeros_down_columns)
    fields = Held("weight_packed", _words), Held("weight_scale"), zeros
    return _int4(method, given.num_bits, given.group_size, *fields, multiple=multiple)


def _gptq(method: Any) -> Spelling:
    """vLLM has refused zero points and `desc_act`, as compressed-tensors has `actorder: group`."""
    given = method.quant_config
    fields = Held("qweight", lambda t: _words(t.mT)), Held("scales", lambda t: t.mT)
    return _int4(method, given.weight_bits, given.group_size, *fields)


def _awq(method: Any) -> Spelling:
    given = method.quant_config
    zeros = Held("qzeros", _awq_unpacked) if given.zero_point else None
    fields = Held("qweight", _awq_codes), Held("scales", lambda t: t.mT), zeros
    return _int4(method, given.weight_bits, given.group_size, *fields)


def _repacked(
    method: Any, bits: int, group: int, codes: str, scales: str, zero_points: str | None
) -> Spelling:
    """These loaders repack as they go. They halve the groups until a shard has whole ones."""
    sizes = method.moe.hidden_dim, method.moe.intermediate_size_per_partition
    while group > ALIGNED and any(size % group for size in sizes):
        group //= 2
    if sizes[1] % ALIGNED:  # nor can they pad one
        raise Declined(f"a shard must have a multiple of {ALIGNED} channels, got {sizes[1]}")
    zeros = Held(zero_points, _zeros_down_columns) if zero_points else None
    return _int4(method, bits, group, Held(codes), Held(scales), zeros)


def _wna16(method: Any) -> Spelling:
    given = method.quant_config
    zeros = "qzeros" if given.has_zp else None
    return _repacked(method, given.weight_bits, given.group_size, "qweight", "scales", zeros)


def _quark_int4(method: Any) -> Spelling:
    zeros = None if method.is_symmetric else "weight_zero_point"
    return _repacked(method, 4, method.group_size, "weight", "weight_scale", zeros)


def _nvfp4(codes: str, whole: Held, group: int) -> Spelling:
    if group != NVFP4.group:
        raise Declined(f"NVFP4 weights must have groups of {NVFP4.group}, got {group}")
    return Spelling(NVFP4, (Held(codes), Held("weight_scale"), whole))


_MXFP4 = Spelling(MXFP4, (Held("weight"), Held("weight_scale")))
_GPT_OSS_MXFP4 = _MXFP4._replace(alternates=True)
_PACKED_MXFP4 = Spelling(MXFP4, (Held("weight_packed"), Held("weight_scale")))


def _quark_mx(method: Any) -> Spelling:
    if method.weight_dtype != "mxfp4":
        raise Declined(f"there are no kernels for {method.weight_dtype} weights")
    return _GPT_OSS_MXFP4


METHODS: dict[str, Callable[[Any], Spelling]] = {
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsW4A8Fp8MoEMethod": lambda method: _compressed_int4(method, 256),
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _wna16,
    "QuarkW4A16Int4MoEMethod": _quark_int4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda method: _nvfp4(
        "weight_packed", Held("weight_global_scale", torch.reciprocal), method.group_size
    ),
    "ModelOptNvFp4FusedMoE": lambda method: _nvfp4(
        "weight", Held("weight_scale_2"), method.quant_config.group_size
    ),
    "QuarkNvfp4MoEMethod": lambda method: _nvfp4(
        "weight", Held("weight_scale_2"), method.group_size
    ),
    "GptOssMxfp4MoEMethod": lambda method: _GPT_OSS_MXFP4,
    "Mxfp4MoEMethod": lambda method: _MXFP4,
    "MarlinMxfp4MoEMethod": lambda method: _MXFP4,  # DeepSeek-V4.1's, on Hopper
    "QuarkOCP_MX_MoEMethod": _quark_mx,
    "PackedMxfp4MoEMethod": lambda method: _PACKED_MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda method: _PACKED_MXFP4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": lambda method: _PACKED_MXFP4,
    "INCMxfp4MoEMethod": lambda method: _PACKED_MXFP4,
}
