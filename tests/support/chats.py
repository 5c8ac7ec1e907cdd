"""Tiny checkpoints to talk to, and what they answer without the commands."""

import json

import torch
from decoding import FAMILIES
from tiny_models import saved_model
from tiny_tokenizer import TEMPLATE, save_tokenizer
from transformers import AutoTokenizer

import moefp8

SETTINGS = {
    "num_hidden_layers": 1,
    "eos_token_id": None,
    "head_dim": 128,
    "max_position_embeddings": 40,
}


def with_template(folder, template=TEMPLATE, family="mixtral", **changes):
    save_tokenizer(saved_model(folder, family, **FAMILIES.get(family, {}) | SETTINGS | changes))
    (folder / "chat_template.jinja").unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def edit(folder, files):
    """For each file, its text, settings to put into it, or None to remove it."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content)
        path.unlink() if content is None else path.write_text(content, "utf-8")
    return folder


def answer(folder, prompt, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    model = moefp8.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(7)
    mask = torch.ones_like(tokens)
    output = model.generate(tokens, attention_mask=mask, max_new_tokens=4, **options)
    return tokenizer.decode(output[0, tokens.shape[1] :])
