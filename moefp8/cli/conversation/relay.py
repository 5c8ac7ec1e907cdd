"""An answer's tokens on their way to the server, which would show a client all that it is given."""

import contextlib
import functools
import time
from typing import Any

import torch
from torch import Tensor
from transformers.generation import BaseStreamer

from moefp8.cli.conversation.limits import Ends
from moefp8.cli.conversation.spelling import first_stop, text_after, text_of

# Seconds between deliveries. Each wakes the server's other threads, which take the GIL from the
# decoding loop, and that has none to spare when a step takes a millisecond or two.
PAUSE = 0.025


class _Stopped(Exception):
    """Ends `generate`. A stopping criterion would keep recurrent models from starting early."""


class Relay(BaseStreamer):
    """Hands tokens to the server's streamer in batches, and leaves out what ends the answer."""

    def __init__(self, tokenizer: Any, ends: Ends, streamer: Any = None) -> None:
        self._tokenizer, self._stops, self._streamer = tokenizer, ends.strings, streamer
        # The server hides a special token itself, and may need it to parse the answer.
        self._hidden = {token for token in ends.tokens if text_of(tokenizer, [token])}
        self._tokens: list[int] = []
        self._sure = self._sent = 0  # of those: before any stop string, and delivered
        self._known = 0  # where a whole character starts, shortly before the unsure ones
        self._read = functools.cache(functools.partial(_is_read, tokenizer, ends.strings))
        self._due = 0.0
        self._prompted = False

    def generate(self, model: Any, input_ids: Tensor, **options: Any) -> Tensor:
        """The prompt and the answer, as from `model.generate`."""
        if self._streamer is None and not self._stops:
            answer = model.generate(input_ids=input_ids, **options)[0, input_ids.shape[1] :]
            self._take(answer)
        else:
            with contextlib.suppress(_Stopped):
                model.generate(input_ids=input_ids, streamer=self, **options)
        if self._streamer is not None:
            self._deliver(len(self._tokens))
            self._streamer.end()
        return torch.cat([input_ids, input_ids.new_tensor([self._tokens])], 1)

    def put(self, value: Tensor) -> None:
        if self._prompted:
            self._take(value)
        if self._streamer is None:
            pass
        elif not self._prompted:
            self._streamer.put(value)
        elif time.monotonic() >= self._due:
            self._deliver(self._sure)
        self._prompted = True

    def end(self) -> None:
        """`generate` ends the server's stream, since a stop string bypasses this."""

    def _deliver(self, count: int) -> None:
        """Even with nothing new, since this is where the server notes that its client has left."""
        self._streamer.put(torch.tensor(self._tokens[self._sent : count], dtype=torch.long))
        self._sent, self._due = count, time.monotonic() + PAUSE

    def _take(self, tokens: Tensor) -> None:
        self._tokens += [token for token in tokens.tolist() if token not in self._hidden]
        if self._stops:
            text = self._text(self._tokens[self._sure :])
            length, found = first_stop(text, self._stops)
            if found:
                self._cut(text[:length])
                raise _Stopped
            if length < len(text) or text.endswith("\ufffd"):
                return
        self._known, self._sure = self._sure, len(self._tokens)

    def _cut(self, kept: str) -> None:
        """Keep this much of the unsure text. It may end inside a token, which is spelt anew."""
        while not kept.startswith(text := self._text(self._tokens[self._sure :])):
            self._tokens.pop()
        rest = kept[len(text) :]
        for start in ("", "\n"):  # some tokenizers put a space before a text's first word
            lead, whole = (
                self._tokenizer.encode(start + end, add_special_tokens=False) for end in ("", rest)
            )
            if self._text(self._tokens[self._sure :] + whole[len(lead) :]) == kept:
                self._tokens += whole[len(lead) :]
                return

    def _text(self, tokens: list[int]) -> str:
        """Of `tokens`, if they followed the sure ones."""
        before = [*filter(self._read, self._tokens[self._known : self._sure])]
        return text_after(self._tokenizer, before, [*filter(self._read, tokens)], special=True)


def _is_read(tokenizer: Any, stops: tuple[str, ...], token: int) -> bool:
    """A special token counts only if a stop string names it: "end" is no part of <|end|>."""
    name = text_of(tokenizer, [token], special=True)
    return name == text_of(tokenizer, [token]) or any(name in stop for stop in stops)
