"""The layer's last kernel alone, for rows that several calls have made."""

import torch
from torch import Tensor

from moefp8.core.constants import round_up
from moefp8.core.experts import Experts
from moefp8.kernels.config.arguments import Combine, Finish
from moefp8.kernels.config.spec import LINE, VECTOR, CombineSpec
from moefp8.kernels.extras import extras_of
from moefp8.kernels.runtime import launch
from moefp8.kernels.tuning.form import form_of


def weighted_sum(
    rows: Tensor, ids: Tensor, gates: Tensor, known: Tensor, layer: Experts, dtype: torch.dtype
) -> Tensor:
    """Of the down GEMM's rows [T, top_k, H] where `known`, with the layer's down bias and norm."""
    tokens, top_k, hidden = rows.shape
    width, band = round_up(hidden, VECTOR), round_up(hidden, LINE // 2) // VECTOR
    launch.check_index("x", "pieces of rows", tokens * max(band, top_k))
    ids, gates = ids.contiguous(), gates.float().contiguous()
    position = torch.arange(tokens * top_k, dtype=torch.int32, device=rows.device)
    position.masked_fill_(~known.flatten(), -1)
    extras, _kept = extras_of(layer)
    out = rows.new_empty((tokens, width), dtype=dtype)
    y = rows.new_empty((tokens, top_k, width), dtype=torch.bfloat16)
    y[..., :hidden] = rows  # last, since the kernel waits for its predecessor only to read these
    job = Combine._make([0] * len(Combine._fields))._replace(
        tokens=tokens,
        top_k=top_k,
        vectors=width // VECTOR,
        gate_type=launch.FLOAT_CODES[gates.dtype],
        gates=gates.data_ptr(),
        position=position.data_ptr(),
        y=y.data_ptr(),
        out=out.data_ptr(),
        band=band,
        width=band,
    )
    finish = Finish(ids.data_ptr(), ids.element_size(), hidden, extras.norm_first, extras.norm_eps)
    spec = CombineSpec(launch.FLOAT_NAMES[dtype], form_of(layer).finish)
    launch.one(rows.device, spec, job, finish, extras.down_bias, extras.norm)
    return out[:, :hidden].contiguous()
