"""Tensor maps, which a launcher makes on the host for TMA."""

from typing import Any

import cutlass
from cutlass import Int64
from cutlass.experimental.cuda import tensor_map as tma

_BY_SIZE = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Uint32}


def tensor_map(
    address: Any,
    size: int,
    shape: list,
    strides: list,
    box: tuple,
    swizzle: bool = True,
    paired: Any = 0,
) -> Any:
    """Axes run from the contiguous one outward. L2 fetches whole lines, or `paired` ones."""
    return tma.create_tensor_map_tiled(
        address,
        _BY_SIZE[size],
        [Int64(extent) for extent in shape],
        [stride // 16 for stride in strides],
        box,
        swizzle=tma.TensorMapSwizzle.s128b if swizzle else tma.TensorMapSwizzle.none,
        l2_promotion=int(tma.TensorMapL2Promotion.l2_128b) + paired,
    )
