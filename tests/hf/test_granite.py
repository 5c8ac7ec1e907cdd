"""A real model: what Granite answers, and what FP8 experts cost it in accuracy, disk and memory."""

import granite_layer
import pytest
import torch
from decoding import count_launches, fused_jobs
from granite_layer import GRANITE
from helpers import same_bits
from peak_memory import added_memory, needs_proc
from tiny_models import expert_layers, plain_load
from transformers import AutoModelForCausalLM

import moefp8
from moefp8.cli import main
from moefp8.diagnostics import accuracy
from moefp8.hf.experts import WEIGHTS
from moefp8.hf.source import Source
from moefp8.hf.source.architecture import float_config
from moefp8.reference import FP8, dequantize

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France? Answer in one sentence."
BF16_PERPLEXITY = 11.34  # on the sample text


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


@pytest.mark.filterwarnings("error:moefp8")
def test_the_command_answers_rightly_and_ends(device, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    launches = count_launches(monkeypatch)
    words = "generate", granite_layer.whole_model(), QUESTION, "--device", device
    assert main([*words, "--max-new-tokens", "32", "--traceback"]) == 0
    out, err = capsys.readouterr()
    assert "Paris" in out and "was cut" not in err
    assert (" kernels on " in err) == bool(launches) == (device == "cuda")


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:moefp8")
def test_optimized_granite_answers_rightly_and_keeps_its_perplexity(capsys, monkeypatch):
    name, launches = granite_layer.whole_model(), count_launches(monkeypatch)
    tokenizer = Source(name).tokenizer()
    model = moefp8.optimize(moefp8.from_pretrained(name, device_map="cuda"))
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    output = model.generate(**inputs, max_new_tokens=32)
    answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])

    texts = accuracy.windows(tokenizer)
    logits = accuracy.predict(model, texts)
    perplexity = accuracy.compare(texts, logits, logits).fp8_perplexity
    # That was read as prompts. The graphs and the kernels for one token get the first window too.
    launches.clear()
    stepped = logits_of_steps(model, texts[0], start=16)
    steps = accuracy.compare([texts[0][15:-1]], [logits[0][15:-1]], [stepped])
    with capsys.disabled():
        print(f"\nGranite's perplexity: {perplexity:.3f}, and {BF16_PERPLEXITY} in BF16")
        print(f"Its decoding steps against the same text as a prompt:\n{steps}")
    assert "Paris" in answer and answer.endswith(tokenizer.eos_token)
    assert 0.98 <= perplexity / BF16_PERPLEXITY <= 1.025
    assert len(launches) >= len(stepped) - 1
    assert steps.kl <= 0.03 and abs(steps.perplexity_change) <= 0.05


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:moefp8")
def test_optimized_granite_decodes_as_transformers_does_on_the_same_weights(capsys, monkeypatch):
    name, launches = granite_layer.whole_model(), count_launches(monkeypatch)
    model = moefp8.optimize(moefp8.from_pretrained(name, device_map="cuda"))
    # One text's KL is between 0.005 and 0.008, by the text, with or without `optimize`.
    texts = [window[: 16 + 300] for window in accuracy.windows(Source(name).tokenizer())]
    tokens, exact, unoptimized = (
        [whole[15:-1] for whole in each]
        for each in (texts, *(accuracy.predict(m, texts) for m in (expanded(model), model)))
    )
    steps = accuracy.compare(tokens, exact, [logits_of_steps(model, text, 16) for text in texts])
    with capsys.disabled():
        print(f"\nGranite's decoding steps against BF16 on the same weights:\n{steps}")
    assert len(launches) >= 4 * 299 and set(fused_jobs(model)) == {"1 norm-3 norm-block"}
    assert steps.tokens == 4 * 300 and 0 < steps.kl <= 0.007
    assert steps.kl <= 1.15 * accuracy.compare(tokens, exact, unoptimized).kl


def expanded(model):
    """transformers' own model, with the values that the experts' codes and scales stand for."""
    weights = {k: t for k, t in model.state_dict().items() if not k.endswith("_scale_inv")}
    for name, experts in expert_layers(model).items():
        for leaf, weight in zip(WEIGHTS, experts.weights(), strict=True):
            weights[f"{name}.{leaf}"] = weight.dequantize()
    with model.device:
        plain = AutoModelForCausalLM.from_config(float_config(model.config), dtype=torch.bfloat16)
    plain.load_state_dict(weights)
    return plain.eval()


def logits_of_steps(model, text, start):
    """Those with which `generate` would choose each token from `start` on."""
    prompt, tokens = text[None, :start].to(model.device), text.tolist()
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=len(tokens) - start,
        prefix_allowed_tokens_fn=lambda row, so_far: [tokens[len(so_far)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).cpu()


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
