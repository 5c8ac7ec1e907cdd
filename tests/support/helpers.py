"""Inputs and comparisons that make a wrong kernel show."""

import contextlib
import functools
import math
import warnings

import torch

from moefp8 import (
    Activation,
    FP4Experts,
    FP8Experts,
    FP8Tensor,
    MXFP4Tensor,
    QuantizedExperts,
    kernels,
)
from moefp8.core.constants import FP8_MAX, blocks
from moefp8.core.experts import parts_of
from moefp8.kernels.runtime import support

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)

# Bounds on row_error. Hopper sums each block of 128 products with about 13 bits.
GEMM_BOUND = {torch.float32: 2e-3, torch.float16: 2.5e-3, torch.bfloat16: 6e-3}
# The layer requantises between its GEMMs. One flipped rounding of a value that dominates its row
# is worth up to 32 / 448, so use `formulas.assert_layer_close`, which also bounds the median row.
LAYER_BOUND = 8e-2
BF16_BOUND = 2e-2  # with BF16 operands, whose twin misses by 1.6e-2 in the worst of 3,000 rows


def row_error(got, expected):
    """The worst row's relative error, or inf if a value is not finite.

    A row is the last axis. One that should be zero must be exactly zero.
    """
    assert got.shape == expected.shape, f"{got.shape} is not {expected.shape}"
    if not got.numel():
        return 0.0
    got, expected = got.detach().double(), expected.detach().to(got.device).double()
    miss = (got - expected).norm(dim=-1)
    error = torch.where(miss == 0, 0, miss / expected.norm(dim=-1))
    return error.nan_to_num(nan=math.inf, posinf=math.inf).max().item()


def same_bits(a, b):
    """Unlike torch.equal, this takes FP8, equates NaNs, and tells 0 from -0."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.detach().view(bits), b.detach().view(bits).to(a.device))


def magnitudes(*shape, low, high, device="cpu"):
    """Float32 numbers from 10**low to 10**high, evenly spread over the orders of magnitude."""
    return 10 ** torch.empty(shape, device=device).uniform_(low, high)


def _random_fp8(shape, scale_shape, device, integers):
    if integers:
        data = torch.randint(-4, 5, shape, device=device, dtype=torch.float32)
        # A table, since a GPU's pow need not be exact.
        powers = torch.tensor([0.25, 0.5, 1, 2, 4], device=device)
        scale = powers[torch.randint(len(powers), scale_shape, device=device)]
    else:
        data = torch.randn(shape, device=device).mul_(100).clamp_(-FP8_MAX, FP8_MAX)
        scale = magnitudes(*scale_shape, low=-4, high=-1, device=device)
    return FP8Tensor(data.to(FP8), scale)


def random_activations(*shape, device="cpu", integers=False):
    """Contiguous FP8 [..., K], with row-major scales over three orders of magnitude.

    With `integers`, data is from -4 to 4 and scales are powers of two. A product with such weights
    is exact on every path: block sums stay under 2**12, and totals fit float32 up to K = 4096.
    """
    return _random_fp8(shape, (*shape[:-1], blocks(shape[-1])), device, integers)


def random_weights(*shape, device="cpu", integers=False):
    """FP8 [..., N, K] with a scale per 128 x 128 block, drawn like `random_activations`."""
    return _random_fp8(shape, (*shape[:-2], *map(blocks, shape[-2:])), device, integers)


def random_experts(experts, hidden, inter, device="cpu", **options):
    """FP8Experts whose block scales differ up to 30 times, and that keep unit tokens near 1."""

    def weights(*shape):
        data, scale = random_weights(*shape, device=device)
        spread = magnitudes(*scale.shape, low=-1, high=0.5, device=device)
        return data, spread / (100 * math.sqrt(shape[-1]))

    parts = parts_of(options.get("activation"))
    gate_up = (t.flatten(1, 2) for t in weights(experts, parts, inter, hidden))
    return FP8Experts.from_fp8(*gate_up, *weights(experts, hidden, inter), **options)


def random_mxfp4(*shape, device="cpu"):
    """Every code, under scales that differ up to 16 times, and that keep unit tokens near 1."""
    *lead, k = shape
    lowest = 127 - round(math.log2(20 * math.sqrt(k)))
    draw = functools.partial(torch.randint, dtype=torch.uint8, device=device)
    return MXFP4Tensor(draw(256, (*lead, k // 2)), draw(lowest, lowest + 5, (*lead, k // 32)))


def random_fp4_experts(experts, hidden, inter, device="cpu", **options):
    rows = parts_of(options.get("activation")) * inter
    gate_up = random_mxfp4(experts, rows, hidden, device=device)
    return FP4Experts.from_mxfp4(
        *gate_up, *random_mxfp4(experts, hidden, inter, device=device), **options
    )


def random_quantized(own, *shape, device="cpu", parts=1):
    """A weight of any format whose scales differ up to 30 times, and that keeps tokens near 1."""
    *lead, n, k = shape
    rows, group = own.fields[1].rows, own.group
    spread = magnitudes(*lead, -(-n // rows), -(-k // group), low=-1, high=0.5, device=device)
    spread = spread.repeat_interleave(rows, -2).repeat_interleave(group, -1)[..., :n, :k]
    centres = torch.randn(*lead, n, 1, device=device) / 3  # which move any zero points
    weight = own.quantize((torch.randn(shape, device=device) + centres) * spread / k**0.5, parts)
    for field, t in zip(own.fields, weight, strict=False):
        if field.channels is None:  # a factor for each row, which rounding leaves all alike
            t *= torch.rand_like(t) + 0.5
    return weight


def random_layer(own, experts, hidden, inter, device="cpu", **options):
    parts = parts_of(options.get("activation"))
    gate_up = random_quantized(own, experts, parts * inter, hidden, device=device, parts=parts)
    down = random_quantized(own, experts, hidden, inter, device=device)
    return QuantizedExperts(gate_up, down, **options)


# The limits and caps are low, so that random tokens meet them.
ACTIVATIONS = {
    "clamped": Activation(limit=0.75),
    "clamped after": Activation(limit=0.5, limit_after=True),
    "gpt-oss": Activation(limit=1.0, alpha=1.702, up_offset=1.0),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu": Activation("relu"),
    "capped": Activation(gate_cap=0.5, up_cap=1.0),
    "ungated relu2": Activation("relu2", gated=False),
    "ungated gelu": Activation("gelu", limit=1.0, gated=False),
    "ungated silu": Activation(gated=False),
}
EXTRAS = ("gate_up_bias", "down_bias", "norm", "first norm")


def form_options(activation, extras, experts, hidden, inter, device="cpu", dtype=torch.bfloat16):
    """For `random_experts`: this activation, and random tensors for these of `EXTRAS`."""

    def draw(*shape):
        return (torch.randn(shape, device=device) / 2).to(dtype)

    every = {
        "gate_up_bias": {"gate_up_bias": draw(experts, parts_of(activation) * inter)},
        "down_bias": {"down_bias": draw(experts, hidden)},
        "norm": {"norm_weight": draw(experts, hidden), "norm_eps": 0.05},
        "first norm": {"norm_weight": draw(hidden), "norm_eps": 1e-6, "norm_first": True},
    }
    return {"activation": activation} | {k: v for name in extras for k, v in every[name].items()}


def clamped_swiglu(gate, up):
    return torch.nn.functional.silu(gate.clamp(max=2)) * up.clamp(-2, 2)


def unfused_options(experts, hidden, inter, device="cpu"):
    """An activation and both biases, for `random_experts`."""
    return {
        "activation": clamped_swiglu,
        "gate_up_bias": torch.randn(experts, 2 * inter, device=device).bfloat16(),
        "down_bias": torch.randn(experts, hidden, device=device) / 4,
    }


def random_tokens(tokens, hidden, device="cpu", dtype=torch.bfloat16):
    """[tokens, hidden], in which each block of 128 channels has a magnitude of its own."""
    spread = magnitudes(tokens, blocks(hidden), low=-1, high=0.5, device=device)
    spread = spread.repeat_interleave(128, -1)[:, :hidden]
    return torch.randn(tokens, hidden, device=device).mul_(spread).to(dtype)


def random_routing(tokens, experts, top_k, device="cpu", skew=0.0):
    """Distinct int32 ids and float32 gates [tokens, top_k]. A `skew` of 3 leaves experts empty."""
    liking = torch.randn(tokens, experts, device=device)
    liking += skew * torch.randn(experts, device=device)
    gates = torch.rand(tokens, top_k, device=device) + 0.25
    return liking.topk(top_k).indices.int(), gates / gates.sum(-1, keepdim=True)


def random_batch(layer, tokens, top_k=2, dtype=torch.bfloat16, skew=0.0):
    """(x, ids, gates) for an FP8Experts."""
    device = layer.down_proj.device
    x = random_tokens(tokens, layer.hidden_size, device, dtype)
    return x, *random_routing(tokens, layer.num_experts, top_k, device, skew)


def ends_of(sizes, device="cpu"):
    return torch.tensor(sizes, dtype=torch.int32, device=device).cumsum(0, dtype=torch.int32)


class Guarded:
    """A NaN-filled output, `out`, with guard rows around each matrix and guard columns after it.

    With `columns=0` its rows are packed. The default keeps them aligned if they would be packed.
    """

    def __init__(self, *shape, dtype=torch.bfloat16, device="cpu", rows=8, columns=8):
        *lead, m, n = shape
        padded = (*lead, m + 2 * rows, n + columns)
        self._whole = torch.full(padded, math.nan, dtype=dtype, device=device)
        self._inside = (..., slice(rows, rows + m), slice(n))
        self.out = self._whole[self._inside]

    def intact(self):
        """Whether nothing outside `out` was written."""
        untouched = self._whole.isnan()
        untouched[self._inside] = True
        return bool(untouched.all())


def poison_free_memory(device, megabytes=64):
    """Fill what the CUDA allocator hands out next with bytes that are NaN in every float type."""
    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
        # Blocks of up to 1 MiB and larger ones come from separate pools.
        sizes = [megabytes << 20] + [1 << 20] * 8
        held = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes]
        del held


LAYOUTS = ("packed", "transposed", "sliced", "misaligned", "odd_rows", "aligned_rows")


def laid_out(t, layout):
    """The same values with other strides, in storage whose other bytes are NaN (or -1)."""

    def storage(*shape):
        size = math.prod(shape) * t.element_size()
        raw = torch.full((size + 8,), 255, dtype=torch.uint8, device=t.device)
        return raw[:size].view(t.dtype).view(shape)

    *lead, width = t.shape
    match layout:
        case "packed":
            target = storage(*t.shape)
        case "transposed":
            target = storage(*lead[:-1], width, lead[-1]).mT if lead else storage(width)
        case "sliced":
            target = storage(*lead, 2 * width)[..., ::2]
        case "misaligned":
            target = storage(t.numel() + 1)[1:].view(t.shape)
        case "odd_rows":
            target = storage(*lead, width + 1 + width % 2)[..., :width]
        case "aligned_rows":
            target = storage(*lead, width + 32 - width % 16)[..., :width]
    return target.copy_(t)


@contextlib.contextmanager
def no_synchronisation():
    """Within this, an operation that makes the host wait for the GPU raises, in every thread."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def pretend_card(monkeypatch, loop):
    """Where weights are placed, every device is a Hopper GPU on this main loop."""
    monkeypatch.setattr(kernels, "why_not", lambda *args: None)
    monkeypatch.setattr(kernels, "path", lambda device: support.Path(support.ARCH, loop))
    monkeypatch.setattr(kernels, "expands", lambda device: loop == "hopper")
