"""Keep a very long text from taking a tokenizer's memory with it: a few hundred bytes for each character."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from rawloop.data.prepare import PIECE_CHARS, in_pieces

MAX_TOKEN_CHARS = 256  # no vocabulary averages more
_UP_TO_LAST_WORD = re.compile(r"(?s).*\S(?= \S)|.*\S(?=\s)")


def split_long(text: str) -> Iterator[str]:
    """Yield the text in pieces that end where a word does, which changes no token. Most texts are one piece."""
    start = 0
    while len(text) - start > PIECE_CHARS // 2:
        limit = start + PIECE_CHARS // 2
        end = found.end() if (found := _UP_TO_LAST_WORD.match(text, start, limit)) else limit
        yield text[start:end]
        start = end
    yield text[start:]


def plain_tokens(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Return each text's tokens, with no special token added."""
    rows: list[list[int]] = [[] for _ in texts]
    parts = ((row, part) for row, text in zip(rows, texts, strict=True) for part in split_long(text))
    for piece in in_pieces(parts, lambda item: len(item[1])):
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        for (row, _), tokens in zip(piece, tokenizer([part for _, part in piece], **options)["input_ids"], strict=True):
            row += tokens
    return rows


def within_reach(texts: Iterable[str], max_length: int, truncation_side: str = "right") -> list[str]:
    """Return each text without the part that is sure to be lost when it is cut to `max_length` tokens."""
    reach = max(MAX_TOKEN_CHARS * max_length, 2**16)
    return [text[:reach] if truncation_side == "right" else text[-reach:] for text in texts]
