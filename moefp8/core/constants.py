"""The number formats, which the kernels and their PyTorch twins share."""

SCALE_BLOCK = 128  # channels (and weight rows) under one scale
FP8_MAX = 448.0  # the largest float8_e4m3fn
MIN_SCALE = 2.0**-126  # the smallest normal float32, so that every scale has a finite reciprocal
MX_GROUP = 32  # channels under one scale of a microscaled format
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # magnitudes: a code's top bit is its sign
MX_TOP = 6  # each magnitude times 2^k is exact in FP8 for k up to this,
MX_SPREAD = 14  # and down to this much less
NV_GROUP = 16  # channels under one of NVFP4's own scales
NV_UNIT = 8.0  # such a scale times a magnitude, over this, is within FP8's range
INT4_ZERO = 8  # the zero point of weights that have none
INT4_TOP = 3  # any INT4 value is within that range, under a scale below twice 2 to this power


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def blocks(size: int) -> int:
    """The number of scales along an axis of this size."""
    return ceil_div(size, SCALE_BLOCK)
