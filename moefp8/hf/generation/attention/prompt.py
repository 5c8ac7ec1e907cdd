"""Attention of a part of a prompt, after those in the cache, with no matrix of scores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from moefp8.hf.generation.attention.decoding import refuse_tensors
from moefp8.hf.generation.obstacles import Obstacle

NAMES = {"eager": "moefp8_eager", "sdpa": "moefp8_sdpa"}  # ours, for each of transformers'
_ALIGNMENT = 16  # of a mask's rows, for the memory-efficient kernel
_HIDDEN = -3e4  # its arithmetic overflows at a dtype's least value


def _mask_unless_causal(**given: Any) -> Tensor | None:
    """transformers does without a mask only where the cache is empty."""
    real = given.get("attention_mask")
    causal = given["mask_function"] is causal_mask_function and given.get("allow_is_causal_skip")
    if causal and (real is None or real.all()):
        return None
    given["allow_is_causal_skip"] = False
    return sdpa_mask(**given)


def _sdpa(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse_tensors(others)
    if attention_mask is not None:  # only kernels without one take grouped heads
        key, value = _repeated(key, query), _repeated(value, query)
    grouped, (new, length) = key.shape[1] < query.shape[1], (query.shape[2], key.shape[2])
    call = SDPAParams(query, key, value, None, 0.0, False, grouped)
    later = attention_mask is None and 1 < new < length
    if later and query.is_cuda and can_use_cudnn_attention(call):
        out = _by_cudnn(query, key, value, scaling)
    else:
        mask = causal_lower_right(new, length) if attention_mask is None else attention_mask
        out = F.scaled_dot_product_attention(
            query, key, value, mask, scale=scaling, enable_gqa=grouped
        )
    return out.transpose(1, 2).contiguous(), None


def _by_cudnn(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Its kernel is the fastest, but its causal mask starts at the first key. So it runs twice."""
    past = key.shape[2] - query.shape[2]
    (earlier, earlier_log), (own, own_log) = (
        torch.ops.aten._scaled_dot_product_cudnn_attention(
            query, key[:, :, keys], value[:, :, keys], None, True, is_causal=causal, scale=scale
        )[:2]
        for keys, causal in ((slice(past), False), (slice(past, None), True))
    )
    share = (earlier_log - own_log).sigmoid().view(*query.shape[:3], 1)
    return own.lerp_(earlier, share.to(own.dtype))


def _eager(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """For models with sinks, which need the softmax's sum. torch's public call hides it."""
    refuse_tensors(others)
    if softcap is not None:
        raise Obstacle("its attention has a soft cap")
    size = key.shape[2]
    mask = F.pad(attention_mask.to(query.dtype), (0, -size % _ALIGNMENT)).clamp_(min=_HIDDEN)
    mask = mask[..., :size].expand(*query.shape[:3], size)
    key, value = _repeated(key, query), _repeated(value, query)
    if query.is_cuda:
        out, logs, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            query, key, value, mask, compute_log_sumexp=True, scale=scaling
        )
    else:
        out, logs = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=mask, scale=scaling
        )
    if s_aux is not None:
        kept = (logs[..., : query.shape[2]] - s_aux.view(-1, 1)).sigmoid()
        out *= kept[..., None].to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _repeated(heads: Tensor, query: Tensor) -> Tensor:
    group = query.shape[1] // heads.shape[1]
    return heads[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


AttentionInterface.register(NAMES["sdpa"], _sdpa)
AttentionMaskInterface.register(NAMES["sdpa"], _mask_unless_causal)
AttentionInterface.register(NAMES["eager"], _eager)
AttentionMaskInterface.register(NAMES["eager"], eager_mask)
