"""A real model on two processes."""

import granite_layer
import pytest
import torch.distributed as dist
from granite_layer import GRANITE
from ranks import run_ranks
from tiny_models import expert_layers, plain_load

import moefp8
from moefp8.diagnostics import accuracy

pytestmark = pytest.mark.slow


def predict_every_other(texts):
    model = moefp8.from_pretrained(GRANITE, expert_parallel=True)
    tensors = [t for layer in expert_layers(model).values() for t in layer.parameters()]
    held = sum(t.untyped_storage().nbytes() for t in tensors)
    return held, accuracy.predict(model, texts[dist.get_rank() :: 2])


def test_granite_on_two_processes_stays_close_to_bf16(tmp_path):
    texts = accuracy.windows(granite_layer.download().tokenizer())
    model = plain_load(GRANITE)
    exact = accuracy.predict(model, texts)
    weights = sum(t.numel() for t in model.parameters() if t.dim() == 3)
    del model

    held, logits = zip(
        *run_ranks(2, tmp_path, predict_every_other, texts, timeout=600, deadline=1800), strict=True
    )
    all_bytes = weights + 4 * weights // 128**2  # a byte for each weight, and the scales
    assert held == (all_bytes // 2,) * 2
    result = accuracy.compare(texts, exact, [logits[i % 2][i // 2] for i in range(len(texts))])
    print(f"{result}\nEach rank holds {held[0] / 2**20:.1f} MiB of experts")
    assert result.tokens == 2048
    assert 0 < result.kl <= 0.015
    assert result.same_top_token >= 0.93
    assert result.perplexity_change <= 0.015
