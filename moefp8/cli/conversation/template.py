"""A checkpoint's chat template: where it is kept, and how it takes a message."""

import contextlib
from typing import Any

import jinja2
from torch import Tensor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from moefp8.hf.source import Source

Message = tuple[str, str]  # a role and its text
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")  # in a processor's order
_FILE = "chat_template.jinja"
_QUESTION = ("user", "?")


def find_template(source: Source, tokenizer: Any) -> str | dict[str, str] | None:
    """A multimodal model's is its processor's. Of several with names, the tokenizer chooses."""
    template = getattr(tokenizer, "chat_template", None)
    if not template or source.settings.get("model_type") in PROCESSOR_MAPPING_NAMES:
        kept = (source.side_settings(name).get("chat_template") for name in _PROCESSOR_FILES)
        template = next(filter(None, kept), template)
    if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
        template = {entry.get("name"): entry.get("template") for entry in template}
    named = template if isinstance(template, dict) else {"default": template} if template else {}
    if not (named := named | _of_adapter(source)):
        return None
    if "default" not in named:
        raise ValueError(
            f"{source.name} has chat templates named {', '.join(map(str, named))}, and no default: "
            f"save the one that you want as {_FILE}"
        )
    for wrong in (text for text in named.values() if not isinstance(text, str)):
        raise ValueError(f"the chat template of {source.name} must be text, got {wrong!r:.80}")
    named = {name: text.removeprefix("\ufeff") for name, text in named.items()}
    return named if len(named) > 1 else named["default"]


def _of_adapter(source: Source) -> dict[str, str]:
    """It was trained with its own template, wherever its base model keeps another."""
    if not source.adapter or (files := source.adapter.files) is source.files:
        return {}
    files.fetch(_FILE, quiet=True)
    return {"default": (files.folder / _FILE).read_text("utf-8")} if files.has(_FILE) else {}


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

    def __init__(self, tokenizer: Any, system: str | None = None) -> None:
        self._render = tokenizer.apply_chat_template
        self._opening: list[Message] = [] if system is None else [("system", system)]
        self._in_parts: dict[str, bool] = {}
        self._left_out: list[str] = []
        if not _words_messages_itself(tokenizer):
            trials = {"user": [], "system": [_QUESTION], "developer": [_QUESTION]}
            self._left_out = [role for role in trials if not self._shows([], role, trials[role])]
            self._shows([_QUESTION], "assistant", [_QUESTION])

    def tokens(self, messages: list[Message]) -> Tensor:
        chat = _chat([*self._opening, *messages])
        return self.apply(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    def apply(self, chat: list[dict[str, Any]], **options: Any) -> Any:
        """As `apply_chat_template`, for messages whose content is a string."""
        try:
            prompt = self._apply(chat, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from error
        for role in (r for r in self._left_out if any(m["role"] == r for m in chat)):
            raise ValueError(
                f"a {role} message would have no effect: this model's chat template leaves it out"
            )
        return prompt

    def _shows(self, before: list[Message], role: str, after: list[Message]) -> bool:
        """Whether it does in some form, which is then noted."""
        for in_parts in (False, True):
            self._in_parts[role] = in_parts
            with contextlib.suppress(jinja2.TemplateError, TypeError):
                chats = (_chat([*before, (role, text), *after]) for text in "ab")
                one, other = (
                    self._apply(chat, add_generation_prompt=True, tokenize=False) for chat in chats
                )
                if one != other:
                    return True
        del self._in_parts[role]
        return False

    def _apply(self, chat: list[dict[str, Any]], **options: Any) -> Any:
        def formed(message: dict[str, Any]) -> dict[str, Any]:
            # A role that no trial has shown may be like the user's.
            if self._in_parts.get(message["role"], self._in_parts.get("user")):
                return message | {"content": [{"type": "text", "text": message["content"]}]}
            return message

        return self._render([*map(formed, chat)], **options)


def _chat(messages: list[Message]) -> list[dict[str, Any]]:
    return [{"role": role, "content": text} for role, text in messages]
