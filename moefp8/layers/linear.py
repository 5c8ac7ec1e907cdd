"""A dense layer."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from moefp8 import kernels, ops
from moefp8.core import checks
from moefp8.core.constants import blocks
from moefp8.core.formats.fp8 import checked_fp8
from moefp8.layers.base import FP8Module, frozen
from moefp8.matmul import multiply
from moefp8.quant import quantize, quantize_weight
from moefp8.reference import FP8


class FP8Linear(FP8Module, nn.Linear):  # PEFT adapts what is an nn.Linear
    """`nn.Linear` with a block-scaled FP8 weight [N, K] and activations quantised on each call."""

    exact = ("weight", "weight_scale_inv")
    compute_dtype = torch.float32  # of PEFT's adapters, which it would otherwise round to FP8

    def __init__(self, weight: Tensor, weight_scale: Tensor, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        n, k = checks.tensor("weight", weight, (FP8,), ("N", "K")).shape
        scales = (blocks(n), blocks(k))
        checks.tensor("weight_scale", weight_scale, (torch.float32,), scales, weight.device)
        if bias is not None:
            checks.tensor("bias", bias, checks.FLOATS, weight.shape[:1], weight.device)
        self.out_features, self.in_features = n, k
        self.weight = frozen(weight)
        self.weight_scale_inv = frozen(weight_scale)
        self.bias = frozen(bias)
        self._lay_out()

    def _lay_out(self) -> None:
        if self.weight.is_cuda:
            self.weight.data = kernels.addressable(self.weight.data)

    @classmethod
    def from_float(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        checks.tensor("weight", weight, checks.FLOATS, ("N", "K"))
        return cls(*quantize_weight(weight), bias)

    def forward(self, x: Tensor) -> Tensor:
        checks.tensor("x", x, checks.FLOATS, ("...", self.in_features), self.weight.device)
        rows = x.reshape(math.prod(x.shape[:-1]), self.in_features)
        out = torch.empty((rows.shape[0], self.out_features), dtype=x.dtype, device=x.device)
        pair, shape = (self.weight, self.weight_scale_inv), (self.out_features, self.in_features)
        weight = checked_fp8("weight", pair, shape, weight=True, device=x.device)
        out = multiply(ops.gemm, quantize(rows), weight, out, hints=(True,))  # weights load early
        if self.bias is not None:
            out += self.bias
        return out.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, bias={self.bias is not None}"
