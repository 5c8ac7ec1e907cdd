"""Printing an answer as it comes."""

import sys
import time
from typing import Any, TextIO

from torch import Tensor
from transformers.generation import BaseStreamer

from moefp8.cli.conversation.channels import CHANNEL, MESSAGE, START, has_channels
from moefp8.cli.conversation.limits import Ends
from moefp8.cli.conversation.spelling import first_stop, text_after, text_of


class TimedStreamer(BaseStreamer):
    """Prints an answer up to its end, and notes when each token came.

    Of gpt-oss's channels only `final` is the answer, so the others go to standard error.
    """

    def __init__(self, tokenizer: Any, ends: Ends | None = None) -> None:
        self.tokenizer, self.ends = tokenizer, ends or Ends()
        self.start = time.perf_counter()
        self.times: list[float] = []
        self.ended = False  # by the model, and not at a limit
        self._prompted = False
        self._has_channels = has_channels(tokenizer)
        self._header: list[int] | None = None  # while one is being written
        self._messages = [_Message(tokenizer, self.ends.strings, sys.stdout)]

    def put(self, value: Tensor) -> None:
        tokens = value.flatten().tolist() if self._prompted else []
        self._prompted = True
        for token in tokens:
            if self.ended:  # generate may hear of a stop string a step late
                return
            self.times.append(time.perf_counter())
            mark = self._has_channels and self.tokenizer.convert_ids_to_tokens(token)
            if token in self.ends.tokens:
                self.ended = True
            elif mark in (START, CHANNEL):
                self._header = []
            elif self._header is None:
                self.ended = self._messages[-1].add(token)
            elif mark == MESSAGE:
                final = text_of(self.tokenizer, self._header).lstrip().startswith("final")
                self._messages[-1].close()
                stream = sys.stdout if final else sys.stderr
                self._messages.append(_Message(self.tokenizer, self.ends.strings, stream))
                self._header = None
            else:
                self._header.append(token)

    def end(self) -> None:
        self.ended |= self._messages[-1].close()
        if self._header:  # cut short, or not a header after all
            print(text_of(self.tokenizer, self._header), file=sys.stderr)
        if not self.answer():
            print(flush=True)

    def answer(self) -> str:
        return "".join(message.text for message in self._messages if message.stream is sys.stdout)

    def speed(self) -> str:
        first = f"first token after {self.times[0] - self.start:.2f} s"
        if not (steps := len(self.times) - 1):
            return first
        rate = steps / (self.times[-1] - self.times[0])
        return f"{first}, then {rate:.1f} tokens/s ({len(self.times)} tokens)"


class _Message:
    """Prints text once it is sure: in whole characters, and not the start of a stop string."""

    def __init__(self, tokenizer: Any, stops: tuple[str, ...], stream: TextIO) -> None:
        self.tokenizer, self.stops, self.stream = tokenizer, stops, stream
        self.text = ""  # that has been printed
        self._before: list[int] = []
        self._waiting: list[int] = []
        # Each character that is held back, and whether it shows. Those of special tokens do not,
        # but a stop string may name them.
        self._held: list[tuple[str, bool]] = []
        self._stopped = False

    def add(self, token: int) -> bool:
        """Whether a stop string has ended the message."""
        self._waiting.append(token)
        text = self._new_text()
        if not text and self.stops:
            self._held += [(char, False) for char in text_of(self.tokenizer, [token], special=True)]
        elif text and not text.endswith("\ufffd"):
            self._held += [(char, True) for char in text]
            self._before, self._waiting = self._waiting, []
        return self._release(last=False)

    def close(self) -> bool:
        if not self._stopped:
            self._held += [(char, True) for char in self._new_text()]
            self._release(last=True)
        if self.text:
            print(file=self.stream, flush=True)
        return self._stopped

    def _new_text(self) -> str:
        return text_after(self.tokenizer, self._before, self._waiting)

    def _release(self, last: bool) -> bool:
        held = "".join(char for char, _ in self._held)
        sure, found = first_stop(held, self.stops)
        sure = len(held) if last and not found else sure
        text = "".join(char for char, shows in self._held[:sure] if shows)
        self.text, self._held, self._stopped = self.text + text, self._held[sure:], found
        print(text, end="", file=self.stream, flush=True)
        return self._stopped
