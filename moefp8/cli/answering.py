"""What `generate`, `chat` and `serve` share: the model, and one answer from it."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin

from moefp8.cli import fitting
from moefp8.cli.conversation import limits
from moefp8.cli.conversation.memory import Memory, reset_rope
from moefp8.cli.conversation.sampling import is_greedy
from moefp8.cli.conversation.template import find_template
from moefp8.cli.devices import choose_device
from moefp8.cli.streaming import TimedStreamer
from moefp8.hf import from_pretrained, optimize
from moefp8.hf.source import Source
from moefp8.layers.offloading import hit_counts

# Settings that training or another program left in the files, and that a user cannot undo here.
_UNSET = (
    # Other ways to decode than one sequence, token by token, from the usual cache.
    *("num_beams", "num_return_sequences", "penalty_alpha", "dola_layers", "token_healing"),
    *("constraints", "force_words_ids", "prompt_lookup_num_tokens", "assistant_early_exit"),
    *("use_mtp", "use_cache", "cache_implementation", "prefill_chunk_size"),
    # Records of every step, which nothing here reads.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    # Other limits, and an end that would hide a cut. The streamer looks for the stop strings.
    *("max_length", "max_time", "forced_eos_token_id", "stop_strings"),
)


class Answer(NamedTuple):
    text: str
    speed: str
    cut: str | None  # says so, if a limit ended it


class Answerer:
    """A model, ready for prompts like `first`. What it must refuse, it does before loading."""

    def __init__(self, args: argparse.Namespace, tokenizer: Any, first: Tensor) -> None:
        source = source_of(args)
        self.args, self.tokenizer = args, tokenizer
        self.ends = limits.ends_of(source, tokenizer)
        self.context = limits.context_length(source.config()[0])
        limits.room_after(first.numel(), self.context)
        self.model = load_model(args, self.ends)
        self.memory = Memory(self.model.config)
        if self.model.device.type == "cuda":  # compile now, and not in the middle of the answer
            self.model.generate(**self._inputs(first), min_new_tokens=2, max_new_tokens=2)
        if args.seed is not None:
            torch.manual_seed(args.seed)

    def answer(self, tokens: Tensor, stopped: Callable[[], bool] | None = None) -> Answer:
        """Stream it. With `stopped`, which can end it, it is a turn that others may follow."""
        room, wanted = limits.room_after(tokens.numel(), self.context), self.args.max_new_tokens
        inputs, streamer = self._inputs(tokens), TimedStreamer(self.tokenizer, self.ends)
        reset_rope(self.model, inputs["input_ids"])

        def done(ids: Tensor, scores: Any, **unused: Any) -> Tensor:
            return ids.new_full((1,), streamer.ended or bool(stopped and stopped())).bool()

        before = hit_counts(self.model)
        output = self.model.generate(
            **inputs,
            **sampling(self.args),
            **self.memory.take(tokens[0]),
            max_new_tokens=min(wanted, room),
            streamer=streamer,
            stopping_criteria=[done],
            return_dict_in_generate=bool(stopped),
        )
        if stopped:
            self.memory.keep(output)
        cut = None
        if not streamer.ended and len(streamer.times) >= min(wanted, room):
            full = f"the end of the model's context of {self.context:,} tokens"
            cut = f"the answer was cut at {f'--max-new-tokens {wanted}' if wanted < room else full}"
        needed, hits = (
            now - then for now, then in zip(hit_counts(self.model), before, strict=True)
        )
        rate = f", with a hit rate of {hits / needed:.0%}" if needed else ""
        return Answer(streamer.answer(), streamer.speed() + rate, cut)

    def _inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        tokens = tokens.to(self.model.device)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def load_tokenizer(args: argparse.Namespace) -> Any:
    """With the model's chat template. It first refuses a bad device or format."""
    choose_device(args.device)
    source = source_of(args)
    source.declared()
    tokenizer = source.tokenizer(args.trust_remote_code)
    tokenizer.model_max_length = limits.UNLIMITED  # or it warns of a length that does not count
    if not getattr(args, "raw", False):
        tokenizer.chat_template = find_template(source, tokenizer)
    return tokenizer


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Options for `generate`. What the user leaves out stays as the model's own config has it."""
    if is_greedy(args.temperature):
        return {"do_sample": False}
    given = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k")}
    given = {name: value for name, value in given.items() if value is not None}
    return {"do_sample": True, **given} if given else {}


def source_of(args: argparse.Namespace) -> Source:
    return Source(args.model, {"revision": args.revision})


def load_model(args: argparse.Namespace, ends: limits.Ends) -> Any:
    device = choose_device(args.device)
    if device.type == "cpu":  # its many small steps all stall if one thread has to share a core
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    whole: Any = from_pretrained(
        args.model,
        precision=args.precision,
        format=args.format,
        exclude=args.exclude,
        revision=args.revision,
        dtype=args.dtype,
        **fitting.placed(args, device),
    )
    model = getattr(whole, "thinker", whole)  # of a model that also speaks, the part that writes
    if GenerationMixin not in type(model).__mro__:
        kind = type(model).__name__
        raise ValueError(f"{args.model} is a {kind}, which does not generate text token by token")
    settings = model.generation_config = whole.generation_config
    vars(settings).update(dict.fromkeys(vars(settings).keys() & _UNSET))
    settings.eos_token_id = [*ends.tokens] or None
    settings.pad_token_id = next(iter(ends.tokens), None)  # one sequence is never padded
    for config in (model.config, model.config.get_text_config(decoder=True)):
        if getattr(config, "output_router_logits", False):
            config.output_router_logits = False
    return model if args.eager else optimize(model)
