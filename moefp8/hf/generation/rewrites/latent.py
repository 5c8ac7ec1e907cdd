"""Absorbed attention, for the latent caches of DeepSeek-V2 and its heirs.

transformers expands the whole cache into keys and values at each step. The expansion is linear, so
its half for keys can be applied to the query, and its half for values to the result. All else stays
the module's own code.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from moefp8.core.formats.fp8 import dequantize
from moefp8.hf.generation import replica
from moefp8.hf.generation.step import CACHE_NAMES
from moefp8.layers import FP8Linear


def rewrite(module: nn.Module) -> nn.Module | None:
    expansion: Any = module._modules.get("kv_b_proj")
    plain = type(expansion) in (nn.Linear, FP8Linear) and expansion.bias is None
    if not plain or not hasattr(module, "expand_kv"):
        return None
    absorbed = replica.shallow_copy(module)
    absorbed.__class__ = _absorbing(absorbed.__class__)
    return absorbed


@functools.cache
def _absorbing(kind: type) -> type:
    return type(kind.__name__, (Absorbed, kind), {})


class Absorbed(nn.Module):
    """Our attention function calls `to_latent` and `from_latent`, when it is given the latents."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        (cache,) = (kwargs[name] for name in CACHE_NAMES if name in kwargs)
        latents = cache.layers[self.layer_idx].latents
        return super().forward(*args, **kwargs, moefp8_latents=latents)

    def expand_kv(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        return latent, rotated

    def to_latent(self, query: Tensor) -> Tensor:
        """[B, heads, 1, D] becomes [B, heads, 1, the latent's width and the rotated part's]."""
        keys = self._expansion(query)[0]
        # The compiler cancels a split against the module's own cat, if they are spelled alike.
        plain, rotated = query.split([keys.shape[1], query.shape[3] - keys.shape[1]], -1)
        absorbed = torch.bmm(plain[:, :, 0].transpose(0, 1), keys).transpose(0, 1)
        return torch.cat((absorbed[:, :, None], rotated), 3)

    def from_latent(self, out: Tensor) -> Tensor:
        """[B, 1, heads, the latent's width] becomes [B, 1, heads, D]."""
        values = self._expansion(out)[1]
        return torch.bmm(out[:, 0].transpose(0, 1), values.mT).transpose(0, 1)[:, None]

    def _expansion(self: Any, like: Tensor) -> tuple[Tensor, ...]:
        """The weights for keys and for values, each [heads, D, the latent's width]."""
        linear, widths = self.kv_b_proj, (self.qk_nope_head_dim, self.v_head_dim)
        weight = linear.weight
        if isinstance(linear, FP8Linear):  # for one row, the compiler does this within the product
            weight = dequantize(weight, linear.weight_scale_inv).to(like.dtype)
        return weight.unflatten(0, (-1, sum(widths))).split(widths, 1)
