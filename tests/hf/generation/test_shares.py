"""FlexAttention over shares of the keys. On a CPU, plain code stands in for its kernel."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxOutput

from moefp8.hf.generation import replica
from moefp8.hf.generation.attention import products, shares
from moefp8.hf.generation.attention.span import Span


def plain_flex(query, key, value, score_mod, mask, scale, **options):
    """Unlike torch's uncompiled function, it reads only the blocks that the mask lists."""
    places, block = torch.arange(key.shape[2]), mask.BLOCK_SIZE[1]
    firsts, counts = mask.kv_indices * block, mask.kv_num_blocks[..., None] * block
    read = (firsts <= places) & (places < firsts + counts)
    seen = read & mask.mask_mod(torch.arange(len(key)).view(-1, 1, 1, 1), None, None, places)
    scores = score_mod(query @ key.mT * scale).masked_fill(~seen, -torch.inf)
    out = scores.softmax(-1).nan_to_num() @ value.where(read.mT, 0)
    return out, AuxOutput(lse=scores.logsumexp(-1))


# Key heads, their group, the widths of keys and values, a window, a soft cap, and sinks.
CASES = {
    "qwen3": (4, 8, 128, 128, None, None, False),
    "gpt-oss": (8, 8, 64, 64, 128, None, True),
    "latent": (1, 20, 576, 512, None, None, False),
    "odd": (3, 3, 72, 72, 1000, 2.0, False),
}


@pytest.mark.parametrize("batches", [[[0], [2500]], [[0, 63, 64, 700, 9000], [1, 3071]]])
@pytest.mark.parametrize("case", CASES)
def test_attention_reads_only_the_blocks_in_use(case, batches, device, monkeypatch):
    heads, group, width, value_width, window, softcap, sunk = CASES[case]
    attend, dtype = shares.attend, torch.float32
    if device == "cpu":
        monkeypatch.setattr(shares, "flex_attention", plain_flex)
    else:
        torch.compiler.reset()
        attend, dtype = (
            torch.compile(attend, fullgraph=True, options=replica.OPTIONS),
            torch.bfloat16,
        )
    for counts in batches:
        span = Span(len(counts), 3072, window, False, torch.device(device))
        span.serve(heads, width)
        span.move_to(torch.tensor(counts, device=device))
        share, like = span.shares[heads, width], {"device": device, "dtype": dtype}
        query = torch.randn(len(counts), heads, group, width, **like)
        key, value = torch.randn(2, len(counts), heads, span.size, width, **like)
        sinks = torch.randn(heads * group, **like) + 3 if sunk else None
        rest = width**-0.5, softcap, sinks
        wide = (t.float() for t in (query, key, value[..., :value_width]))
        expected = products.attend(*wide, span.visible, *rest)
        firsts = torch.arange(span.size, device=device) // share.block * share.block
        unread = ~span.visible[:, None, firsts, None]
        key, value = (t.masked_fill(unread, torch.nan) for t in (key, value))
        got = attend(query, key, value[..., :value_width], share, *rest)
        error = ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
        assert error < (1e-5 if device == "cpu" else 0.01)
