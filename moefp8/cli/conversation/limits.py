"""Where a checkpoint says that an answer ends, and how long its context is."""

import sys
from typing import Any, NamedTuple

from moefp8.hf.source import Source

UNLIMITED = sys.maxsize
_STRETCHING = ("linear", "dynamic", "yarn")  # other kinds of RoPE leave the length to the config


class TooLong(ValueError):
    """The prompt leaves no room for an answer."""


class Ends(NamedTuple):
    tokens: tuple[int, ...] = ()
    strings: tuple[str, ...] = ()


def ends_of(source: Source, tokenizer: Any) -> Ends:
    """A fine-tune may keep its base model's generation config, so the tokenizer counts too."""
    settings = source.generation_config()
    configs = source.settings, source.settings.get("text_config") or {}
    said = settings.eos_token_id, *(config.get("eos_token_id") for config in configs)
    tokens = next(filter(None, map(_listed, said)), [])
    for name in ("eos_token_id", "eot_token_id"):
        tokens += _listed(getattr(tokenizer, name, None))
    tokens = _checked(source.name, "eos_token_id", tokens, int)
    return Ends(tuple(dict.fromkeys(tokens)), strings_of(source.name, settings.stop_strings))


def strings_of(owner: str, stop_strings: Any) -> tuple[str, ...]:
    return tuple(filter(None, _checked(owner, "stop_strings", _listed(stop_strings), str)))


def context_length(config: Any) -> int:
    """The most tokens in a prompt and its answer.

    The tokenizer's `model_max_length` does not count: it is often only the length of some training.
    """
    text = config.get_text_config(decoder=True)
    if length := getattr(text, "model_max_length", None):  # Kimi Linear's name, and Cohere's
        return int(length)
    if not (length := getattr(text, "max_position_embeddings", None)):
        return UNLIMITED
    # Some configs have the stretched length already. Qwen's users add YaRN, and leave it as it was.
    stretched = (
        (rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1)
        for rope in _ropes(text)
        if rope["rope_type"] in _STRETCHING
    )
    return int(max([length, *stretched]))


def room_after(length: int, context: int) -> int:
    """For the answer to a prompt of this length. One that cannot be answered raises."""
    if not length:
        raise ValueError("the prompt is empty")
    if length >= context:
        raise TooLong(
            f"the prompt has {length:,} tokens, and the model takes {context:,} with its answer"
        )
    return context - length


def steady_length(config: Any) -> int:
    """Past this many tokens, the encoding of every position depends on how many there are."""
    text = config.get_text_config(decoder=True)
    lengths = [UNLIMITED]
    for rope in _ropes(text):
        if rope["rope_type"] == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif rope["rope_type"] == "dynamic":
            lengths.append(text.max_position_embeddings)
    return min(lengths)


def _ropes(config: Any) -> list[dict[str, Any]]:
    """There is one for the model, or one for each kind of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    return [r for r in (given, *given.values()) if isinstance(r, dict) and "rope_type" in r]


def _checked(owner: str, name: str, values: list[Any], kind: type) -> list[Any]:
    for wrong in (value for value in values if type(value) is not kind):
        raise ValueError(f"{owner} has {wrong!r} in {name}, which is no {kind.__name__}")
    return values


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [*value] if isinstance(value, list | tuple) else [value]
