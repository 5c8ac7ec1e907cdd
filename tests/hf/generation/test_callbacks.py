"""A step starts before `generate` asks for it, whatever the user's code then does to its token."""

import pytest
import torch
from decoding import (
    as_on_a_gpu,
    assert_same_logits,
    cache_of,
    count_launches,
    errors,
    forced,
    pair,
    prompts,
    small_model,
)

import moefp8
from moefp8.hf.generation import decoder, replica

pytestmark = pytest.mark.filterwarnings("error:moefp8")

LENGTHS = [9, 4]
REWRITTEN = (10, 12, 13, 16, 17, 19)  # the first, two in a row, as the cache grows, and the last


@pytest.fixture
def launches(monkeypatch):
    return as_on_a_gpu(monkeypatch)


def never(tokens):
    return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)


def rewrite(tokens):
    if tokens.shape[1] in REWRITTEN:
        tokens.data[-1, -1] = 40 + tokens.shape[1]  # of which no version counter knows


def criterion(tokens, scores, **unused):
    rewrite(tokens)
    return never(tokens)


def processor(tokens, scores):
    rewrite(tokens)
    return scores.mul_(-1)


class Streamer:
    """It overwrites what it is given, and rewrites the tokens that it has seen as a criterion."""

    seen = None

    def __call__(self, tokens, scores, **unused):
        self.seen = tokens
        return never(tokens)

    def put(self, tokens):
        if tokens.dim() == 1:
            tokens.fill_(7)
        if self.seen is not None:
            rewrite(self.seen)

    def end(self):
        pass


WRITERS = {
    "criterion": lambda: {"stopping_criteria": [criterion]},
    "processor": lambda: {"logits_processor": [processor]},
    "streamer": lambda: {"streamer": Streamer()},
    "both": lambda: {"streamer": (both := Streamer()), "stopping_criteria": [both]},
}


def answer(model, **options):
    """The tokens, and the scores that chose them. No cache is kept, which would hold steps back."""
    seen = []

    def record(tokens, scores):
        seen.append(scores.clone())
        return scores

    options["logits_processor"] = [record, *options.get("logits_processor", ())]
    tokens = model.generate(**prompts(LENGTHS), max_new_tokens=10, eos_token_id=None, **options)
    return tokens, torch.stack(seen)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_next"])
def test_code_that_writes_to_its_arguments_gets_the_plain_answer(family, writer, launches):
    got, expected = (answer(model, **WRITERS[writer]()) for model in pair(family))
    assert torch.equal(got[0], expected[0])
    assert ((got[1] - expected[1]).norm(dim=-1) / expected[1].norm(dim=-1)).max() < 0.01
    assert launches


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_next"])
def test_a_returned_cache_holds_the_rewritten_tokens(family, launches):
    outputs = []
    for model in pair(family):
        inputs = prompts(LENGTHS)
        first = forced(model, inputs, 10, stopping_criteria=[criterion])
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
        inputs = {"input_ids": first.sequences, "attention_mask": mask}
        outputs.append(forced(model, inputs, 3, **cache_of(first)))
    assert_same_logits(*outputs)


def test_a_step_starts_before_generate_waits_for_its_token_and_runs_once(launches):
    started = []

    def watch(tokens, scores):
        started.append(len(launches))
        return never(tokens)

    forced(pair()[0], prompts([4]), 4, stopping_criteria=[watch])
    assert started == [0, 2, 3, 4]


@pytest.mark.parametrize("watched", [False, True])
def test_a_recurrent_step_starts_early_too_once_the_criteria_have_run(watched, launches):
    fast, asked = pair("qwen3_next")[0], []
    prepare = fast.prepare_inputs_for_generation

    def note(input_ids, **kwargs):
        asked.append(len(launches))
        return prepare(input_ids, **kwargs)

    fast.prepare_inputs_for_generation = note
    fast.generate(
        prompts([4])["input_ids"], max_new_tokens=4, stopping_criteria=[criterion] * watched
    )
    assert asked == [0, 0, 2, 3]


def test_a_recurrent_step_that_cannot_be_taken_back_raises(launches, monkeypatch):
    fast, plain = pair("qwen3_next")
    prepare = type(plain).prepare_inputs_for_generation

    def rewriting(model, input_ids, inputs_embeds=None, **kwargs):
        rewrite(input_ids)
        return prepare(model, input_ids, **kwargs)

    monkeypatch.setattr(type(plain), "prepare_inputs_for_generation", rewriting)
    with pytest.raises(RuntimeError, match="pass disable_compile=True"):
        answer(fast)
    with pytest.warns(RuntimeWarning, match="disable_compile is set"):
        assert torch.equal(answer(fast, disable_compile=True)[0], answer(plain)[0])


def test_a_step_that_is_taken_again_has_the_bits_of_one_taken_once(device, monkeypatch):
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: replica.forward)
    fast = moefp8.optimize(small_model("qwen3_moe", device, torch.bfloat16))
    inputs, launches = prompts(LENGTHS, device), count_launches(monkeypatch)
    got = forced(fast, inputs, 10, stopping_criteria=[criterion])
    assert len(launches) == 10 + len(REWRITTEN[1:-1])

    def given(tokens, scores):
        chosen = got.sequences[:, tokens.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)

    options = {"output_logits": True, "return_dict_in_generate": True}
    expected = fast.generate(**inputs, max_new_tokens=10, logits_processor=[given], **options)
    assert errors(got, expected).max() == 0
