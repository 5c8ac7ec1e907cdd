"""`moefp8 chat`: a conversation in the terminal. Only the answers go to standard output."""

import argparse
import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from moefp8.cli import answering
from moefp8.cli.streaming import TimedStreamer
from moefp8.cli.text import decoded
from moefp8.hf.generation import CACHE_NAMES

HELP = "Ctrl-C stops an answer. /clear forgets the conversation, and /exit or Ctrl-D ends it."


class TooLong(ValueError):
    """The conversation has outgrown the model."""


class Conversation:
    """The messages so far, and a cache of their tokens."""

    def __init__(self, model: Any, tokenizer: Any, args: argparse.Namespace) -> None:
        self.model, self.tokenizer, self.args = model, tokenizer, args
        self.clear()

    def clear(self) -> None:
        self.messages = answering.opening(self.tokenizer, self.args.system)
        self.cache: dict[str, Any] = {}  # as an argument of generate
        self.cached = torch.zeros(0, dtype=torch.long)

    def answer(self, question: str) -> str:
        """Stream the answer, and return its figures. A turn that fails is not remembered."""
        messages = [*self.messages, {"role": "user", "content": question}]
        tokens = answering.chat_tokens(self.tokenizer, messages)
        length = tokens.shape[1]
        config = self.model.config.get_text_config(decoder=True)
        limit = getattr(config, "max_position_embeddings", None) or sys.maxsize
        if length >= limit:
            raise TooLong(f"that makes {length:,} tokens, and the model takes {limit:,}")
        cache, streamer = self._take_cache(tokens[0]), TimedStreamer(self.tokenizer)
        with _interruption() as interrupted:
            output = self.model.generate(
                **answering.inputs_of(tokens, self.model),
                **answering.sampling(self.args),
                **cache,
                max_new_tokens=min(self.args.max_new_tokens, limit - length),
                streamer=streamer,
                stopping_criteria=[lambda ids, _: ids.new_full((1,), bool(interrupted)).bool()],
                return_dict_in_generate=True,
            )
        self.messages = [*messages, {"role": "assistant", "content": streamer.answer()}]
        self.cache = next(({name: output[name]} for name in CACHE_NAMES if name in output), {})
        self.cached = output.sequences[0, :-1].cpu()  # the model has not read its last token
        return f"{'stopped; ' if interrupted else ''}{streamer.speed()}"

    def _take_cache(self, tokens: Tensor) -> dict[str, Any]:
        """As much of the cache as `tokens` begin with. A template may rewrite earlier turns."""
        taken, self.cache = self.cache, {}
        most = min(len(self.cached), len(tokens) - 1)
        shared = int((self.cached[:most] == tokens[:most]).cumprod(0).sum())
        if surplus := len(self.cached) - shared:
            for cache in taken.values():
                # A window or a recurrent state cannot go back.
                if not shared or any(type(layer) is not DynamicLayer for layer in cache.layers):
                    return {}
                cache.crop(-surplus)
        return taken


def run(args: argparse.Namespace) -> int:
    tokenizer = answering.load_tokenizer(args)
    if not tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template: use moefp8 generate")
    greeting = [*answering.opening(tokenizer, args.system), {"role": "user", "content": "Hello"}]
    model = answering.load_model(args, tokenizer, answering.chat_tokens(tokenizer, greeting))
    conversation = Conversation(model, tokenizer, args)
    _note(HELP)
    for line in _lines():
        command = line.strip()
        if command == "/exit":
            break
        try:
            if command == "/clear":
                conversation.clear()
            elif command:
                _note(f"[{conversation.answer(line)}]")
        except TooLong as error:
            _note(f"moefp8: {error}. Write less, or /clear the conversation.")
        except KeyboardInterrupt:
            print(flush=True)
            _note("[stopped, and the question is forgotten]")
    return 0


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        # Line by line, so that a program can wait for each answer. Only the first has a BOM.
        for line in sys.stdin.buffer:
            yield decoded(line, "standard input", ("utf_8",)).removesuffix("\n")
        return
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and a history
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except KeyboardInterrupt:
            _note(f"\n{HELP}")
        except EOFError:
            return _note("")


@contextlib.contextmanager
def _interruption() -> Iterator[list[bool]]:
    """A list that Ctrl-C fills, so that the answer ends between two steps. A second one raises."""
    interrupted: list[bool] = []

    def note(*unused: object) -> None:
        if interrupted:
            raise KeyboardInterrupt
        interrupted.append(True)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
