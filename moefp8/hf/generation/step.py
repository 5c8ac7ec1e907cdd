"""One decoding step as a graph, for one batch size and one size of cache."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from moefp8 import offload
from moefp8.core import graphs
from moefp8.hf.generation import turns
from moefp8.hf.generation.attention import decoding
from moefp8.hf.generation.cache.form import Cursor, Frame
from moefp8.hf.generation.cache.whole import FixedCache, capacity_for, structure_of
from moefp8.hf.generation.obstacles import Obstacle
from moefp8.hf.generation.replica import room_to_compile, run_compiled

# Positions count up, and token types stay as they are at the first step.
_TENSORS = ("input_ids", "position_ids", "token_type_ids", "mm_token_type_ids")
CACHE_NAMES = ("cache", "past_key_values")  # transformers' newer and older name


class StepKey(NamedTuple):
    """What tells one graph of a model from another."""

    batch: int
    capacity: int
    form: tuple[Any, ...]  # of the cache's layers and the other arguments


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments with which `generate` asks the model for a step."""

    cache: Cache
    cache_name: str
    real: Tensor  # [B, tokens in the cache], false at padding
    tensors: dict[str, Tensor]
    constants: dict[str, Any]
    key: StepKey

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Request":
        rest = {name: value for name, value in arguments.items() if value is not None}
        rest.pop("tokenizer", None)  # it is for `stop_strings`, and generate passes it on unread
        cache_name = next((name for name in CACHE_NAMES if name in rest), None)
        if cache_name is None:
            raise Obstacle("the model keeps no cache that moefp8 knows")
        cache, mask = rest.pop(cache_name), rest.pop("attention_mask", None)
        layers = structure_of(cache)
        tensors = {name: rest.pop(name) for name in _TENSORS if name in rest}
        for name, value in rest.items():
            if not isinstance(value, bool | int | float | str):
                raise Obstacle(f"each step takes {name}")
        tokens, length = tensors.get("input_ids"), int(cache.get_seq_length())
        if tokens is None or tokens.shape[1:] != (1,):
            raise Obstacle("the model does not take one token at each step")
        batch = len(tokens)
        if mask is None:
            mask = tokens.new_ones(batch, length + 1)
        if not isinstance(mask, Tensor) or mask.shape != (batch, length + 1):
            raise Obstacle("the attention mask does not have one entry for each token")
        # One row of positions may stand for all.
        tensors = {name: t.expand(*t.shape[:-2], batch, 1) for name, t in tensors.items()}
        kinds = tuple((name, t.dtype, t.shape[:-2]) for name, t in tensors.items())
        key = StepKey(batch, capacity_for(length + 1), (layers, kinds, tuple(rest.items())))
        return cls(cache, cache_name, mask[:, :-1].bool(), tensors, rest, key)


class Step:
    """Each `launch` takes a token for each row into the cache, and writes the next logits."""

    def __init__(self, replica: Any, request: Request, compiled: bool = False) -> None:
        self.replica, self.key, self.compiled = replica, request.key, compiled
        self.device = request.tensors["input_ids"].device
        config = replica.config.get_text_config(decoder=True)
        self.cache = FixedCache(request.cache, Frame(config, *self.key[:2], self.device))
        self.inputs = {name: t.new_zeros(t.shape) for name, t in request.tensors.items()}
        self.constants = request.constants | {request.cache_name: self.cache.for_model}
        frame = self.cache.frame
        self.constants |= frame.arguments
        self.counters = [frame.counts, frame.seen]
        self.counters += [t for name, t in self.inputs.items() if name == "position_ids"]
        self.graph: graphs.Graph | None = None

    def capture(self) -> None:
        """Compile, and on a GPU capture. It spoils the cache, so it comes before `take`."""
        with room_to_compile():
            if self.device.type == "cuda":
                self.graph, self.logits = graphs.capture(self._work, self.device)
            else:
                self.logits = self._work()

    def take(self, request: Request) -> None:
        self._wait()
        self.cache.take(request.cache, request.real)
        for name, tensor in request.tensors.items():
            self.inputs[name].copy_(tensor)

    def launch(self, tokens: Tensor) -> None:
        """It runs on a stream of its own, so that the host can wait for `tokens` and not for it."""
        with turns.on(self.device):
            if self.graph is None:
                self.run(tokens)
                return
            self.inputs["input_ids"].copy_(tokens, non_blocking=True)
            self.follow_caller()
            with torch.cuda.stream(self.graph.stream), offload.turn(self.device):
                self.graph.replay()

    def run(self, tokens: Tensor) -> None:
        """The same without a graph."""
        self.inputs["input_ids"].copy_(tokens)
        self.logits = self._work()

    def undo(self) -> None:
        """Take back the last launch. The next then writes the same slots again."""
        self._wait()
        self.cache.check_repeatable()
        torch._foreach_sub_(self.counters, 1)

    def result(self) -> Tensor:
        """The logits, which hold until the next launch. The host does not wait."""
        self._wait()
        return self.logits

    def follow_caller(self) -> None:
        """Put the step's stream behind all that the current one has been given."""
        if self.graph is not None:
            self.graph.stream.wait_stream(torch.cuda.current_stream(self.device))

    def _wait(self) -> None:
        if self.graph is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.graph.stream)

    def _work(self) -> Tensor:
        frame = self.cache.frame
        move = functools.partial(run_compiled, _Move, []) if self.compiled else _Move.forward
        move(frame.counts, list(frame.cursors.values()))
        with decoding.masks_from(frame.spans):
            logits = self.replica.forward(**self.inputs, **self.constants).logits
        self.cache.check_addresses()
        torch._foreach_add_(self.counters, 1)
        return logits


class _Move:
    @staticmethod
    def forward(counts: Tensor, cursors: list[Cursor]) -> None:
        for cursor in cursors:
            cursor.move_to(counts)
