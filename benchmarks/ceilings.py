"""The two ceilings of the card."""

import torch
import triton
import triton.language as tl
from timing import race


@triton.jit
def _read(src, dst, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(dst + block, tl.sum(tl.load(src + block * BLOCK + tl.arange(0, BLOCK))))


def ceilings() -> tuple[float, float]:
    """(bytes read per microsecond, FP8 FLOP per microsecond), both on random data."""
    data = torch.randn(1 << 29, device="cuda")
    sums = torch.empty(data.numel() // 8192, device="cuda")
    size = 8192
    a, b = (torch.randn(size, size, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    one = torch.ones((), device="cuda")

    def product() -> torch.Tensor:
        return torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    def read() -> torch.Tensor:
        _read[(sums.numel(),)](data, sums, 8192, num_warps=8)
        return sums

    times, _ = race({"read": [read] * 2, "product": [product] * 4})
    return data.nbytes / times["read"], 2 * size**3 / times["product"]
