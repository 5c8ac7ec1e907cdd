"""`moefp8 serve`: transformers' server, around the model that `generate` would load."""

import argparse
import dataclasses
import functools
import importlib.util
import socket
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from moefp8.cli import answering
from moefp8.cli.conversation import channels, limits, sampling
from moefp8.cli.conversation.memory import reset_rope
from moefp8.cli.conversation.relay import Relay
from moefp8.cli.conversation.template import Template, has_template

EXTRA = ("fastapi", "openai", "uvicorn")


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in EXTRA if not importlib.util.find_spec(name)]:
        raise RuntimeError(f"serve needs {', '.join(missing)}: install the extra, moefp8[serve]")
    _check_address(args.host, args.port)
    served = _Served(args)
    if not has_template(served.tokenizer):
        print("moefp8: this model has no chat template, so use /v1/completions", file=sys.stderr)

    from moefp8.hf.server import serve

    serve(served, args.host, args.port)
    return 0


def _check_address(host: str, port: int) -> None:
    """The server would find out only after loading."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise OSError(f"cannot listen on --host {host!r} --port {port}: {error}") from None


@dataclasses.dataclass
class _Served:
    args: argparse.Namespace

    @property
    def name(self) -> str:
        return self.args.model

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = answering.load_tokenizer(self.args)
        if has_template(tokenizer):
            tokenizer.apply_chat_template = Template(tokenizer).apply
        if channels.has_channels(tokenizer) and not tokenizer.response_template:
            tokenizer.response_template = channels.RESPONSE_TEMPLATE
        return tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        """A tokenizer with its own code could not be unpickled in the model's process."""
        return type(self), (self.args,)

    def configs(self) -> tuple[PreTrainedConfig, GenerationConfig]:
        source = answering.source_of(self.args)
        config = source.config()[0]
        # The server refuses a prompt by this alone, and knows nothing of YaRN.
        config.get_text_config().max_position_embeddings = limits.context_length(config)
        return config, _for_requests(source.generation_config(), self._ends())

    def model(self) -> Any:
        model = answering.load_model(self.args, ends := self._ends())
        if model.device.type == "cuda":  # compile now, and not in the first request
            tokens = torch.ones(1, 8, dtype=torch.long, device=model.device)
            model.generate(tokens, attention_mask=tokens, min_new_tokens=2, max_new_tokens=2)
        _for_requests(model.generation_config, ends)
        return _Relayed(model, ends)

    def _ends(self) -> limits.Ends:
        return limits.ends_of(answering.source_of(self.args), self.tokenizer)


@dataclasses.dataclass
class _Relayed:
    """The model as the server sees it."""

    _model: Any
    _ends: limits.Ends

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def generate(self, tokenizer: Any, streamer: Any = None, **options: Any) -> Tensor:
        limits.room_after(options["input_ids"].numel(), limits.context_length(self._model.config))
        # Older servers put a request's settings in a config of its own.
        asked = vars(options["generation_config"]) if "generation_config" in options else options
        stops = limits.strings_of("the request", asked.get("stop_strings"))
        asked["stop_strings"] = None
        sampling.settle(asked)  # the checkpoint's settings, where the request has none
        ends = self._ends._replace(strings=self._ends.strings + stops)
        reset_rope(self._model, options["input_ids"])
        return Relay(tokenizer, ends, streamer).generate(self._model, **options)


def _for_requests(settings: GenerationConfig, ends: limits.Ends) -> GenerationConfig:
    settings.eos_token_id = [*ends.tokens] or None
    # The server turns sampling off at a request's temperature of 0, but never on.
    settings.do_sample = True
    return settings
