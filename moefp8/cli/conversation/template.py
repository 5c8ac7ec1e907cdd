"""A checkpoint's chat template: where it is kept, and how it takes a message."""

import contextlib
from typing import Any

import jinja2
from torch import Tensor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from moefp8.hf.source import Source

Message = tuple[str, str]  # a role and its text
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")  # in a processor's order
_QUESTION = ("user", "?")


def find_template(source: Source, tokenizer: Any) -> str | None:
    """A multimodal model's is its processor's. Of several with names, it is the default."""
    template = getattr(tokenizer, "chat_template", None)
    if not template or source.settings.get("model_type") in PROCESSOR_MAPPING_NAMES:
        kept = (source.side_settings(name).get("chat_template") for name in _PROCESSOR_FILES)
        template = next(filter(None, kept), template)
    if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
        template = {entry.get("name"): entry.get("template") for entry in template}
    if template and isinstance(template, dict):
        if "default" not in template:
            names = ", ".join(map(str, template))
            raise ValueError(
                f"{source.name} has chat templates named {names}, and no default: save the one "
                "that you want as chat_template.jinja"
            )
        template = template["default"]
    if template and not isinstance(template, str):
        raise ValueError(f"the chat template of {source.name} must be text, got {template!r:.80}")
    return template.removeprefix("\ufeff") if template else None


def has_template(tokenizer: Any) -> bool:
    return _words_messages_itself(tokenizer) or bool(tokenizer.chat_template)


def _words_messages_itself(tokenizer: Any) -> bool:
    """Mistral's checkpoints get this tokenizer wherever mistral-common is installed."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


class Template:
    """Turns messages into the prompt for the next answer.

    A multimodal template may read only a list of parts, and leave a plain string out without a
    word. So a trial finds the form in which it shows each role's text.
    """

    def __init__(self, tokenizer: Any, system: str | None) -> None:
        self._tokenizer = tokenizer
        self._opening: list[Message] = [] if system is None else [("system", system)]
        self._in_parts: dict[str, bool] = {}
        if _words_messages_itself(tokenizer):
            return
        asks = self._find_form([], "user", [])
        instructs = system is None or self._find_form([], "system", [_QUESTION])
        self._find_form([_QUESTION], "assistant", [_QUESTION])
        self.tokens([_QUESTION])  # a template that refuses gives its own reason
        if not asks:
            raise ValueError("this model's chat template leaves the user's message out")
        if not instructs:
            raise ValueError(
                "--system would have no effect: this model's chat template leaves it out"
            )

    def tokens(self, messages: list[Message]) -> Tensor:
        try:
            return self._apply([*self._opening, *messages], return_tensors="pt")["input_ids"]
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from error

    def _find_form(self, before: list[Message], role: str, after: list[Message]) -> bool:
        """Whether there is one."""
        for in_parts in (False, True):
            self._in_parts[role] = in_parts
            with contextlib.suppress(jinja2.TemplateError, TypeError):
                one, other = (
                    self._apply([*before, (role, t), *after], tokenize=False) for t in "ab"
                )
                if one != other:
                    return True
        # Of a role that never shows, nothing is known but that it may be like the user's.
        self._in_parts[role] = role != "user" and self._in_parts["user"]
        return False

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        def content(role: str, text: str) -> Any:
            return [{"type": "text", "text": text}] if self._in_parts.get(role) else text

        chat = [{"role": role, "content": content(role, text)} for role, text in messages]
        return self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options)
