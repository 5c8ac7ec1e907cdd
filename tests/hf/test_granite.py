"""A real model: what FP8 experts cost Granite, in accuracy, disk and memory."""

import granite_layer
import pytest
import torch
from granite_layer import GRANITE
from helpers import same_bits
from peak_memory import added_memory, needs_proc
from tiny_models import plain_load

import moefp8
from moefp8.diagnostics import accuracy
from moefp8.reference import FP8, dequantize

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source():
    return granite_layer.download()


def test_converted_and_swapped_granite_stay_close_to_bf16(source, tmp_path):
    texts = accuracy.windows(source.tokenizer())
    model = plain_load(GRANITE)
    exact = accuracy.predict(model, texts)
    swapped = moefp8.replace_experts(model).state_dict()

    conversion = moefp8.convert(GRANITE, tmp_path / "fp8")
    folder_bytes = sum(file.stat().st_size for file in conversion.destination.iterdir())
    assert folder_bytes <= 0.56 * conversion.source_bytes
    reloaded = moefp8.from_pretrained(conversion.destination)
    # The same weights, so one measurement serves both.
    assert reloaded.state_dict().keys() == swapped.keys()
    assert all(same_bits(tensor, swapped[key]) for key, tensor in reloaded.state_dict().items())

    result = accuracy.compare(texts, exact, accuracy.predict(reloaded, texts))
    print(result)
    assert result.tokens == 2048
    assert 0 < result.kl <= 0.015
    assert result.same_top_token >= 0.93
    assert result.perplexity_change <= 0.015


@needs_proc
def test_the_bf16_model_is_never_whole_in_memory(source):
    bf16_bytes = sum(file.stat().st_size for file in source.checkpoint().files)
    added = added_memory("RssAnon", f"model = moefp8.from_pretrained({GRANITE!r})")
    print(f"RssAnon grew by {added / bf16_bytes:.1%} of the BF16 size")
    assert 0.4 * bf16_bytes < added <= 0.7 * bf16_bytes


@pytest.mark.parametrize("with_nan", [False, True])
def test_the_fast_widening_that_the_demo_relies_on_is_exact(with_nan):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)
    data = codes[None] if with_nan else codes[~codes.float().isnan()][None]
    torch.testing.assert_close(
        dequantize(data, torch.ones(1, 2)), data.float(), rtol=0, atol=0, equal_nan=True
    )
