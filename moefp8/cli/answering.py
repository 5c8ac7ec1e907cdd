"""What `generate` and `chat` share: the model, the prompt's tokens and the sampling options."""

import argparse
from typing import Any

import jinja2
import torch
from torch import Tensor
from transformers import GenerationMixin

from moefp8.cli.devices import choose_device
from moefp8.cli.placement import place
from moefp8.hf import from_pretrained, optimize
from moefp8.hf.source import Source

Message = dict[str, str]


def load_tokenizer(args: argparse.Namespace) -> Any:
    """It first refuses all that can be refused before the weights are read."""
    choose_device(args.device)
    source = Source(args.model, {"revision": args.revision})
    source.declared()
    return source.tokenizer(args.trust_remote_code)


def load_model(args: argparse.Namespace, tokenizer: Any, like: Tensor) -> Any:
    """The model, ready for prompts like these tokens, and with the seed set."""
    if not like.numel():
        raise ValueError("the prompt is empty")
    device_map = place(args)
    if str(device_map) == "cpu":  # its many small steps all stall if one thread has to share a core
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    model: Any = from_pretrained(
        args.model, revision=args.revision, device_map=device_map, dtype=args.dtype
    )
    if hasattr(model, "thinker"):  # of a model that also speaks, the part that writes
        model = model.thinker
        settings = model.generation_config
        settings.eos_token_id = settings.eos_token_id or tokenizer.eos_token_id
    if GenerationMixin not in type(model).__mro__:
        kind = type(model).__name__
        raise ValueError(f"{args.model} is a {kind}, which does not generate text token by token")
    # Settings that training or another program left in the files, and that a user cannot undo here.
    settings = model.generation_config
    settings.use_cache, settings.cache_implementation, settings.num_beams = True, None, 1
    settings.num_return_sequences = 1
    for config in (model.config, model.config.get_text_config(decoder=True)):
        if getattr(config, "output_router_logits", False):
            config.output_router_logits = False
    if not args.eager:
        optimize(model)
    if model.device.type == "cuda":  # compile now, and not in the middle of the answer
        model.generate(**inputs_of(like, model), min_new_tokens=2, max_new_tokens=2)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    return model


def opening(tokenizer: Any, system: str | None) -> list[Message]:
    """The messages that come before the user's first."""
    if system is None:
        return []
    if not tokenizer.chat_template:
        raise ValueError("--system needs a chat template, and this model has none")
    messages, question = [{"role": "system", "content": system}], [{"role": "user", "content": "?"}]
    other = [{"role": "system", "content": f"{system}?"}]
    if _rendered(tokenizer, messages + question) == _rendered(tokenizer, other + question):
        raise ValueError("--system would have no effect: this model's chat template leaves it out")
    return messages


def chat_tokens(tokenizer: Any, messages: list[Message]) -> Tensor:
    text = _rendered(tokenizer, messages)
    return tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids


def inputs_of(tokens: Tensor, model: Any) -> dict[str, Tensor]:
    tokens = tokens.to(model.device)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Options for `generate`. What the user leaves out stays as the model's own config has it."""
    if args.temperature == 0:
        return {"do_sample": False}
    given = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k")}
    given = {name: value for name, value in given.items() if value is not None}
    return {"do_sample": True, **given} if given else {}


def _rendered(tokenizer: Any, messages: list[Message]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        raise ValueError(f"the model's chat template refuses the messages: {error}") from error
