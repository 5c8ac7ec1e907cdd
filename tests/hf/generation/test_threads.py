"""Optimized models in several threads."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from decoding import (
    as_on_a_gpu,
    assert_same_logits,
    count_launches,
    forced,
    pair,
    prompts,
    small_model,
)

import moefp8
from moefp8.hf.generation import decoder, replica
from moefp8.hf.generation.step import Step

pytestmark = pytest.mark.filterwarnings("error:moefp8")

BATCHES = {"qwen3_moe": (1, 3, 2, 5, 1, 4, 3, 2), "mixtral": (2, 4, 3, 1, 5, 2, 1, 3)}
PATIENCE = 60  # seconds, for what takes none unless the threads are stuck


def in_threads(*jobs):
    with ThreadPoolExecutor(len(jobs)) as threads:
        return [job.result() for job in [threads.submit(job) for job in jobs]]


def answers(model, batches):
    """Each batch's greedy text, and then its logits under sampling, which uses the generator."""
    found = []
    for batch in batches:
        inputs = prompts(range(4, 4 + batch), model.device)
        found.append(model.generate(**inputs, max_new_tokens=8, eos_token_id=None))
        found.append(torch.stack(forced(model, inputs, 8, do_sample=True).logits))
    return found


@pytest.mark.slow
def test_two_models_answer_at_changing_batch_sizes_beside_a_thread_that_copies(device, monkeypatch):
    if device == "cpu":
        launches, dtype = as_on_a_gpu(monkeypatch), torch.float32
        compiled = torch.compile(
            replica.forward, backend="aot_eager", fullgraph=True, dynamic=False
        )
        monkeypatch.setattr(replica, "compiled_forward", lambda one_token: compiled)
    else:
        launches, dtype = count_launches(monkeypatch), torch.bfloat16
    monkeypatch.setattr(decoder, "IDLE_STEPS", 2)  # so that graphs come and go throughout
    models = [moefp8.optimize(small_model(family, device, dtype)) for family in BATCHES]
    jobs = [functools.partial(answers, *job) for job in zip(models, BATCHES.values(), strict=True)]
    values, done = torch.arange(4096), threading.Event()

    def copy():
        copies = 0
        while not done.wait(0.002):
            stream = torch.cuda.Stream() if device == "cuda" and copies % 2 else None
            with torch.cuda.stream(stream):
                assert torch.equal(values.to(device).clone().cpu(), values)
            copies += 1
        return copies

    def generate():
        try:
            return in_threads(*jobs)
        finally:
            done.set()

    torch.compiler.reset()  # each model compiles while the other answers
    together, copies = in_threads(generate, copy)
    assert copies > 10 and {key.batch for key in launches} == {1, 2, 3, 4, 5}
    torch.testing.assert_close(together, [job() for job in jobs], rtol=0, atol=0)


@pytest.mark.parametrize("part", ["prompt", "sampling", "step"])
def test_no_step_is_built_while_another_thread_runs_its(part, monkeypatch):
    as_on_a_gpu(monkeypatch)
    (running, plain), building = pair(), pair()[0]
    forced(running, prompts([4]), 2)
    inside, built, seen = threading.Event(), threading.Event(), []
    owner, name = {
        "prompt": (type(plain), "forward"),
        "sampling": (torch, "multinomial"),
        "step": (Step, "_work"),
    }[part]
    original, capture = getattr(owner, name), Step.capture

    @functools.wraps(original)
    def linger(*args, **kwargs):
        if threading.current_thread() is threading.main_thread() and not inside.is_set():
            inside.set()
            seen.append(built.wait(0.5))
        return original(*args, **kwargs)

    def wait_for_it(tokens, scores):
        ready.set()
        return torch.tensor([not inside.wait(PATIENCE)])

    monkeypatch.setattr(owner, name, linger)
    monkeypatch.setattr(Step, "capture", lambda step: built.set() or capture(step))
    with ThreadPoolExecutor(1) as thread:
        ready = threading.Event()
        other = thread.submit(forced, building, prompts([4]), 2, stopping_criteria=[wait_for_it])
        assert ready.wait(PATIENCE)
        forced(running, prompts([4]), 2, do_sample=True)
        other.result()
    assert seen == [False] and built.is_set()


@pytest.mark.parametrize("callback", ["logits_processor", "stopping_criteria"])
def test_two_answers_may_wait_for_each_other_at_every_token(callback, monkeypatch):
    launches, barrier = as_on_a_gpu(monkeypatch), threading.Barrier(2, timeout=PATIENCE)

    def meet(tokens, scores):
        barrier.wait()
        return scores if callback == "logits_processor" else torch.tensor([False])

    options = {"max_new_tokens": 6, "eos_token_id": None, callback: [meet]}
    jobs = [functools.partial(pair()[0].generate, **prompts([n]), **options) for n in (13, 15)]
    assert [tokens.shape[1] for tokens in in_threads(*jobs)] == [19, 21]
    assert {key.capacity for key in launches} == {16, 32}


def test_an_error_while_sampling_holds_up_no_other_thread(monkeypatch):
    as_on_a_gpu(monkeypatch)
    options = {"do_sample": True, "logits_processor": [lambda tokens, scores: scores * torch.nan]}
    with pytest.raises(RuntimeError, match="probability tensor"):
        pair()[0].generate(**prompts([4]), max_new_tokens=2, **options)
    other = threading.Thread(target=forced, args=(pair()[0], prompts([4]), 2), daemon=True)
    other.start()
    other.join(PATIENCE)
    assert not other.is_alive()


def test_the_threads_of_one_model_take_turns(monkeypatch):
    as_on_a_gpu(monkeypatch)
    (fast, plain), lengths = pair(), (4, 7)
    jobs = [functools.partial(forced, fast, prompts([length]), 5) for length in lengths]
    for length, got in zip(lengths, in_threads(*jobs), strict=True):
        assert_same_logits(got, forced(plain, prompts([length]), 5))
