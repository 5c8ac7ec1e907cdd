"""The code in docs/recipes.md, as it is written there."""

import re
from pathlib import Path

import pytest
import sizes
import torch
from chats import edit, with_template
from tiny_models import assert_same_model, logits, plain_load

import moefp8

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()
PROMPTS = [[5, 6, 7], [8, 9, 10, 11, 12], [13, 14]]


@pytest.fixture
def folder(tmp_path):
    settings = {"eos_token_id": 2, "max_position_embeddings": 128}
    return with_template(tmp_path / "model", **settings)


@pytest.fixture
def recipe(folder, device):
    def run(title, **given):
        opening, *sections = PAGE.replace('"auto"', repr(device)).split("\n## ")
        (section,) = (text for text in sections if text.startswith(title))
        names = {"name": str(folder), **given}
        for code in re.findall(r"```python\n(.*?)```", opening + section, re.DOTALL):
            exec(code, names)
        return names

    return run


@pytest.mark.slow
def test_lm_eval_scores_the_models_own_choices(recipe, folder, device):
    datasets = pytest.importorskip("datasets")
    pytest.importorskip("lm_eval")
    edit(folder, {"tokenizer_config.json": {"eos_token": "w95"}})
    model, questions = moefp8.from_pretrained(folder, device_map=device), []
    for index, prompt in enumerate([*PROMPTS, [20, 21]]):
        scores = model(torch.tensor([prompt], device=device)).logits[0, -1]
        choices = [f"w{int(token)}" for token in (scores.argmax(), scores.argmin())]
        text = " ".join(f"w{token}" for token in prompt)
        questions.append({"text": text, "choices": choices, "label": int(index == 0)})
    rows = datasets.Dataset(datasets.table.InMemoryTable.from_pylist(questions), fingerprint="tiny")
    task = {
        "task": "tiny",
        "custom_dataset": lambda **_: {"test": rows},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    assert recipe("lm-eval", tasks=[task])["scores"]["tiny"]["acc,none"] == 3 / 4


@pytest.mark.slow
def test_generate_batch_gives_each_prompt_the_models_likeliest_tokens(recipe):
    names = recipe("Many prompts", prompts=PROMPTS)
    model = names["model"]
    for prompt, answer in zip(PROMPTS, names["answers"], strict=True):
        assert len(answer) == 16 or answer[-1] == 2
        tokens = torch.tensor([prompt + answer], device=model.device)
        scores = model(tokens).logits[0, len(prompt) - 1 : -1].float()
        chosen = scores.gather(1, tokens[:, len(prompt) :].T)[:, 0]
        assert ((scores.amax(1) - chosen) / scores.std(1)).quantile(0.9) < 0.1  # ties may differ


def test_rollouts_come_from_the_trainers_latest_weights(recipe, folder, device):
    trainer = plain_load(folder, device_map=device, experts_implementation="eager")
    optimizer, lengths = torch.optim.Adam(trainer.parameters(), 0.01), []

    def train(trainer, rollouts):
        lengths.append(rollouts.shape[1])
        trainer(rollouts, labels=rollouts).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    tokens = torch.tensor(PROMPTS[:1] * 2, device=device)
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "eos_token_id": None}
    model = recipe("Rollouts", trainer=trainer, train=train, batches=[batch] * 2)["model"]
    assert lengths == [3 + 16] * 2
    assert not logits(model).equal(logits(moefp8.from_pretrained(folder, device_map=device)))
    fresh = moefp8.replace_experts(trainer.requires_grad_(False))
    assert_same_model(model, moefp8.optimize(fresh))


@pytest.mark.slow
def test_the_table_of_sizes_is_the_scripts():
    assert f"\n{sizes.table()}\n" in PAGE
    assert len({moefp8.format_named(name).bits for name in ("int4", "nvfp4")}) == 1
