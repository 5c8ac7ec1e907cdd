"""transformers' own OpenAI server, for a model that is loaded our way.

It has no public way to take one, so this overrides private names. They are not in compat.py
because they need the `serve` extra.
"""

import contextlib
import itertools
from typing import Any, Protocol
from unittest import mock

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from transformers import GenerationConfig, PreTrainedConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager, server, utils
from transformers.cli.serving.utils import BaseHandler

# Newer versions run the model in a process of its own, and have a class for loading.
_OWN: Any = getattr(model_manager, "ModelLoader", model_manager.ModelManager)
_TEXT = ("text", "input_text", "output_text")
_build_server = server.build_server
_read_messages = BaseHandler.get_processor_inputs_from_messages


class Served(Protocol):
    """It is pickled, if the model gets a process."""

    @property
    def name(self) -> str: ...

    @property
    def tokenizer(self) -> Any: ...

    def configs(self) -> tuple[PreTrainedConfig, GenerationConfig]: ...

    def model(self) -> Any: ...


def serve(served: Served, host: str, port: int) -> None:
    """Until the process is interrupted."""
    if not hasattr(_OWN, "_load_model"):  # it would serve a plain model, and say nothing
        raise RuntimeError("this transformers is too new for moefp8 serve, which has run on 5.27")
    with (
        mock.patch.object(model_manager, _OWN.__name__, _Loader),
        mock.patch.object(_Loader, "served", served, create=True),
        mock.patch.object(BaseHandler, _read_messages.__name__, staticmethod(_text_alone)),
        mock.patch.object(server, _build_server.__name__, _saying_why),
        _within_context() if hasattr(model_manager, "EngineClient") else _joining_text(),
    ):
        Serve(served.name, host=host, port=port, log_level="warning")


class _Loader(_OWN):
    served: Served

    def __init__(self, *args: Any, **options: Any) -> None:
        self.served = type(self).served  # only an instance's own attributes are pickled
        super().__init__(*args, **options)

    def load_config(self, name: str) -> tuple[PreTrainedConfig, GenerationConfig]:
        return self.served.configs()

    def load_processor(self, name: str, **options: Any) -> Any:
        if name not in (self.served.name, f"{self.served.name}@main"):  # from /load_model
            raise ValueError(f"this server has only {self.served.name}")
        return self.served.tokenizer

    _load_processor = load_processor

    def _load_model(self, name: str, **options: Any) -> Any:
        return self.served.model()


def _saying_why(*args: Any, **options: Any) -> FastAPI:
    """An older server answers a refusal with a bare 500."""
    app = _build_server(*args, **options)
    app.add_exception_handler(
        ValueError, lambda _, error: JSONResponse({"detail": str(error)}, 400)
    )
    return app


def _within_context() -> Any:
    """The server would let an answer run past the context. It reads the limit again to say why."""
    engine = model_manager.EngineClient

    def limited(plain: Any) -> Any:
        def generate(self: Any, inputs: Any, options: Any, *args: Any, **more: Any) -> Any:
            room = self.generation_state.context_length(self.model_config)
            room -= inputs["input_ids"].shape[-1]
            options["max_new_tokens"] = min(options["max_new_tokens"], room)
            return plain(self, inputs, options, *args, **more)

        return generate

    names = "generate_streaming", "generate_non_streaming"
    return mock.patch.multiple(engine, **{name: limited(getattr(engine, name)) for name in names})


def _joining_text() -> Any:
    """An older server sends an event for each token, even of a batch, from the model's process."""
    if not (streamer := getattr(utils, "DirectStreamer", None)):
        return contextlib.nullcontext()
    plain = streamer.put

    def put(self: Any, tokens: Any) -> None:
        items: list[Any] = []
        with mock.patch.object(self, "_enqueue", items.append):
            plain(self, tokens)
        for kind, group in itertools.groupby(items, type):  # text, reasoning or calls of tools
            for item in [kind("".join(group))] if issubclass(kind, str) else group:
                self._enqueue(item)

    return mock.patch.object(streamer, "put", put)


def _text_alone(messages: list[Any], *args: Any) -> Any:
    """Given a tokenizer, the server would drop a picture and answer the rest."""
    try:
        for message in messages:
            for part in content if isinstance(content := message.get("content"), list) else ():
                if part["type"] not in _TEXT:
                    raise HTTPException(400, f"moefp8 serve takes text, got {part['type']}")
        return _read_messages(messages, *args)
    except (AttributeError, KeyError, TypeError) as error:
        raise HTTPException(400, f"each message needs a role and its content: {error!r}") from None
