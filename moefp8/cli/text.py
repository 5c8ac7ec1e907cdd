"""The text in a user's file or pipe."""

import charset_normalizer

# Only Unicode: a guess between code pages could change the text without a word.
UNICODE = ("utf_8", "utf_16", "utf_32")


def decoded(data: bytes, name: str, encodings: tuple[str, ...] = UNICODE) -> str:
    # With no threshold, since code or a table can look to the library like a wrong guess.
    text = charset_normalizer.from_bytes(
        data, cp_isolation=list(encodings), threshold=float("inf")
    ).best()
    if text is None:
        raise ValueError(f"{name} must be saved as UTF-8")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")
