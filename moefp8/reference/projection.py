"""Products of a few tokens with float weights."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.projection import Fused, Linear, RMSNorm
from moefp8.reference.layer import swiglu


def normed(x: Tensor, norm: RMSNorm) -> Tensor:
    if x.is_cuda and not (norm.offset or norm.rounded) and norm.weight.dtype == x.dtype:
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)  # in one launch
    unit = x.float() * (x.float().square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    unit = unit.to(x.dtype).float() if norm.rounded else unit
    return (unit * (norm.offset + norm.weight.float())).to(x.dtype)


def _product(x: Tensor, linear: Linear) -> Tensor:
    weight, bias, wide = linear
    if not wide:
        return F.linear(x, weight, bias)
    if x.is_cuda and x.dtype == weight.dtype != torch.float32 and not x.requires_grad:
        y = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:
        y = x.float() @ weight.float().T
    return y if bias is None else y + bias


def project(x: Tensor, linears: Sequence[Linear], fused: Fused) -> list[Tensor]:
    """For x [T, K]: each product, and after a norm also the normed x."""
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return project(x, linears, fused)
    if fused.norm is not None:
        x = normed(x, fused.norm)
    if fused.up is not None:
        x = (fused.activation or swiglu)(x.float(), fused.up.float()).to(x.dtype)
    results = [_product(x, linear) for linear in linears]
    if fused.gate is not None:
        results[0] = results[0] * fused.gate.sigmoid()
    if fused.residual is not None:
        results[0] = results[0] + fused.residual
    return results if fused.norm is None else [*results, x]
