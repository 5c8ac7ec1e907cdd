"""The text of tokens that come one by one, and the stop strings in it."""

from typing import Any


def text_of(tokenizer: Any, tokens: list[int], special: bool = False) -> str:
    options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(tokens, **options)) if tokens else ""


def text_after(tokenizer: Any, before: list[int], tokens: list[int], special: bool = False) -> str:
    """A token's text depends on what it follows."""
    return text_of(tokenizer, before + tokens, special)[len(text_of(tokenizer, before, special)) :]


def first_stop(text: str, stops: tuple[str, ...]) -> tuple[int, bool]:
    """How much of `text` comes before a stop string, or what may become one, and which it is."""
    if found := [text.index(stop) for stop in stops if stop in text]:
        return min(found), True
    begun = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
    return next(begun, len(text)), False
