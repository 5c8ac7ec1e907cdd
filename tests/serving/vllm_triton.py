"""vLLM's own Triton experts with no GPU: Triton's interpreter, and PyTorch for the CUDA helpers."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from triton import language as tl
from triton.runtime.interpreter import InterpreterBuilder
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe import utils
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.platforms import current_platform
from vllm_layers import DEVICE, swiglu

import moefp8

_DOT = InterpreterBuilder.create_dot


def _dot(builder, a, b, *rest):
    """The interpreter would multiply BF16's bits as integers."""
    if a.dtype == tl.bfloat16:
        a, b = (builder.cast_impl(t, tl.float32) for t in (a, b))
    return _DOT(builder, a, b, *rest)


def _align(ids, experts, block, slots, owners, total, *unused):
    each = [torch.where(ids.flatten() == e)[0] for e in range(experts)]
    each = [F.pad(own, (0, -len(own) % block), value=ids.numel()) for own in each]
    used = total[0] = sum(map(len, each))
    slots[:used] = torch.cat(each)
    owners[: used // block] = ids.flatten()[slots[:used:block]]


def _quantize(rows, *settings, **options):
    data, scale = moefp8.quantize(rows)
    return data, scale


def _activate(experts, kind, out, rows):
    out.copy_(swiglu(*rows.chunk(2, 1)))


@contextlib.contextmanager
def triton_experts():
    """On a GPU this changes nothing."""
    patches = (
        mock.patch.object(InterpreterBuilder, "create_dot", _dot),
        mock.patch.object(type(current_platform), "supports_fp8", return_value=True),
        mock.patch.object(utils, "per_token_group_quant_fp8", _quantize),
        mock.patch.multiple(
            TritonExperts, _supports_current_device=lambda: True, activation=_activate
        ),
        mock.patch.multiple(
            ops,
            moe_align_block_size=_align,
            moe_sum=lambda rows, out, *unused: torch.sum(rows, 1, out=out),
            silu_and_mul_per_block_quant=lambda rows, **_: _quantize(swiglu(*rows.chunk(2, 1))),
        ),
    )
    with contextlib.ExitStack() as stack:
        for patch in patches if DEVICE == "cpu" else ():
            stack.enter_context(patch)
        yield
