"""Printing an answer as it comes."""

import sys
import time
from typing import Any

from torch import Tensor
from transformers import TextStreamer

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"


class TimedStreamer(TextStreamer):
    """Prints an answer, and notes when each token came.

    gpt-oss writes several messages, each after a header that names its channel. Only `final` is the
    answer, so the others, such as its reasoning, go to standard error.
    """

    def __init__(self, tokenizer: Any) -> None:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        super().__init__(tokenizer, skip_prompt=True, **options)
        self.start = time.perf_counter()
        self.times: list[float] = []
        self._answer: list[int] = []
        self._has_channels = CHANNEL in str(tokenizer.chat_template)
        self._header: list[int] | None = None  # while one is being written
        self._aside = False

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt:
            return super().put(value)
        for token in value.flatten().tolist():
            self.times.append(time.perf_counter())
            mark = self._has_channels and self.tokenizer.convert_ids_to_tokens(token)
            if mark in (START, CHANNEL):
                self._end_message()
                self._header = []
            elif self._header is None:
                if not self._aside:
                    self._answer.append(token)
                super().put(value.new_tensor([token]))
            elif mark == MESSAGE:
                self._aside = not self._text(self._header).lstrip().startswith("final")
                self._header = None
            else:
                self._header.append(token)

    def end(self) -> None:
        if self._header:  # cut short, or not a header after all
            print(self._text(self._header), file=sys.stderr)
        if self._aside:
            self._end_message()
        super().end()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        stream = sys.stderr if self._aside else sys.stdout
        print(text, end="\n" if stream_end else "", file=stream, flush=True)

    def answer(self) -> str:
        return self._text(self._answer)

    def speed(self) -> str:
        first = f"first token after {self.times[0] - self.start:.2f} s"
        if not (steps := len(self.times) - 1):
            return first
        rate = steps / (self.times[-1] - self.times[0])
        return f"{first}, then {rate:.1f} tokens/s ({len(self.times)} tokens)"

    def _end_message(self) -> None:
        if self.token_cache:
            super().end()
        self.next_tokens_are_prompt = self._aside = False

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, **self.decode_kwargs))
