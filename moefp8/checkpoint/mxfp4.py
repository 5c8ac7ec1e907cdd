"""MXFP4 weights in a checkpoint: two codes to a byte, and an exponent for each 32 of them.

DeepSeek-V4 stores a weight [N, K] under its own name, as bytes [N, K/2]. gpt-oss stores its
[E, K, N] turned round, as NAME_blocks [E, N, K/32, 16] with NAME_scales [E, N, K/32].
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moefp8.checkpoint import scales
from moefp8.checkpoint.formats import refuse
from moefp8.checkpoint.reader import Checkpoint, Stored
from moefp8.core.formats.mxfp4 import GROUP_BYTES, NAN

_BYTES, _EXPONENTS = ("U8", "I8"), ("U8", "F8_E8M0")
_BLOCKS, _SCALES = "_blocks", "_scales"


class Found(NamedTuple):
    name: str  # that the float tensor would have
    shape: tuple[int, ...]  # likewise
    codes: str
    scales: str


def find(
    tensors: Mapping[str, Stored], scale_names: Mapping[str, str], known: Callable[[str], bool]
) -> list[Found]:
    """The MXFP4 weights that the model has a place for. Raises if one is misshapen."""
    found = []
    for codes, (file, dtype, shape, _) in tensors.items():
        name = codes.removesuffix(_BLOCKS)
        scale = scale_names.get(codes) if name == codes else name + _SCALES
        if dtype not in _BYTES or scale is None or len(shape) < 2 or not known(name):
            continue
        if scale not in tensors:
            raise ValueError(f"{codes} is MXFP4, and its scales {scale} are missing")
        _, scale_dtype, scale_shape, _ = tensors[scale]
        if scale_dtype == "F8_E4M3":
            refuse(f"NVFP4 ({codes})")
        if name == codes:
            stands_for, needed = (
                (*shape[:-1], 2 * shape[-1]),
                (*shape[:-1], shape[-1] // GROUP_BYTES),
            )
            if scale_dtype not in _EXPONENTS and scale_shape != needed:
                continue  # integers, which are refused by their type
            whole = shape[-1] % GROUP_BYTES == 0
        else:
            whole = len(shape) == 4 and shape[-1] == GROUP_BYTES
            stands_for, needed = (shape[0], 2 * GROUP_BYTES * shape[-2], shape[1]), shape[:-1]
        if not whole:
            raise ValueError(
                f"{codes} in {file} has shape {list(shape)}, which is not that of MXFP4 weights in "
                f"groups of {GROUP_BYTES} bytes"
            )
        if scale_shape != needed:
            raise ValueError(
                f"the scale {scale} must have shape {list(needed)} for {codes} of "
                f"{list(shape)}, got {list(scale_shape)}"
            )
        if name != codes and name in tensors:
            raise ValueError(f"the checkpoint is ambiguous: it holds both {name} and {codes}")
        found.append(Found(name, stands_for, codes, scale))
    return found


def read(checkpoint: Checkpoint, name: str, scale_name: str, count: int) -> tuple[Tensor, Tensor]:
    """Codes [count, N, K/2] and exponents [count, N, K/32], both as uint8."""
    exponents = scales.as_e8m0(checkpoint.read(scale_name))
    if exponents is None:
        refuse(f"INT4 or another format whose scales are no powers of two ({scale_name})")
    if exponents.max() == NAN:
        raise ValueError(f"the scale {scale_name} holds the byte 255, which stands for NaN")
    groups = exponents.shape[-1]
    codes = checkpoint.read(name).view(torch.uint8)
    return codes.view(count, -1, groups * GROUP_BYTES), exponents.view(count, -1, groups)
