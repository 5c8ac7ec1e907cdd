"""gpt-oss writes several messages, each after a header that names its channel."""

from typing import Any

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_ROLE, _REST = r"(?:<\|start\|>\s*assistant\s*)?", r".*?<\|message\|>"
_CALL = r"(?:<\|channel\|>\s*\w+)? ?to=functions\.(?P<name>[\w.-]+)"
_HEADER = rf"<\|(?:start|channel)\|>(?:{_REST}|.*\Z)"  # whole, or cut short
_END = r"<\|(?:end|return|call)\|>"
_TEXT = {"content": "text", "repeats": True, "join": ""}

# For transformers' server, which otherwise gives reasoning, headers and answer as one text.
RESPONSE_TEMPLATE = {
    "start_anchor": f"{START}assistant",
    "fields": {
        "reasoning_content": _TEXT
        | {"open_pattern": rf"{_ROLE}<\|channel\|>\s*analysis{_REST}", "close_pattern": _END},
        "tool_calls": {
            "open_pattern": rf"{_ROLE}{_CALL}{_REST}",
            "close_pattern": _END,
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": _TEXT | {"close_pattern": f"{_HEADER}|{_END}"},
    },
}


def has_channels(tokenizer: Any) -> bool:
    return CHANNEL in str(getattr(tokenizer, "chat_template", None))
