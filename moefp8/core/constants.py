"""The number format, which the kernels and their PyTorch twins share."""

SCALE_BLOCK = 128  # channels (and weight rows) under one scale
FP8_MAX = 448.0  # the largest float8_e4m3fn
MIN_SCALE = 2.0**-126  # the smallest normal float32, so that every scale has a finite reciprocal


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def blocks(size: int) -> int:
    """The number of scales along an axis of this size."""
    return ceil_div(size, SCALE_BLOCK)
