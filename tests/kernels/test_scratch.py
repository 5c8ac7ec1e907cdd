"""What a layer asks of the allocator, with nothing launched."""

from unittest import mock

import torch
from variants import H100

from moefp8 import FP8Experts
from moefp8.kernels import layer
from moefp8.kernels.runtime import card, launch, memory, support


def test_no_batch_needs_more_than_a_longer_one(monkeypatch):
    """A server measures its memory at its longest batch. Equal chunks may be half the limit."""
    asked, top_k, hidden = [], 8, 7168
    monkeypatch.setattr(memory, "scratch", lambda size, gpu: asked.append(size) or torch.empty(0))
    monkeypatch.setattr(support, "path", lambda gpu: ("sm_90a", "hopper"))
    monkeypatch.setattr(card, "of", lambda gpu: H100)
    monkeypatch.setattr(layer, "_plan", layer._plan.__wrapped__)
    monkeypatch.setattr(layer, "_launches", mock.Mock())
    with (
        torch.device("meta"),
        mock.patch.multiple(
            launch, run=mock.Mock(), weight_matrix=mock.MagicMock(), multiprocessors=lambda gpu: 132
        ),
    ):
        experts = FP8Experts.from_float(
            torch.empty(64, 4096, hidden), torch.empty(64, hidden, 2048)
        )
        peaks = []
        for tokens in range(1000, 50_000, 1000):
            asked.clear()
            x, gates = torch.empty(tokens, hidden).bfloat16(), torch.empty(tokens, top_k)
            layer.experts(x, gates.int(), gates, experts.as_record())
            peaks.append(max(asked))
    assert len(asked) > 2 and peaks == sorted(peaks) and peaks[-1] == layer.SCRATCH_LIMIT
