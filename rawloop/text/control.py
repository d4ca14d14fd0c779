"""Strings such as `</s>` or `<|im_end|>` in users' text, which a tokenizer would turn into control tokens."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import Regex, models, pre_tokenizers

AS_TEXT = "with a special token's string, read as text (--control_strings tokens changes that)"
AS_TOKENS = "with a special token's string, read as that token (--control_strings text changes that)"
BESIDE_FORMAT = "with a special token's string, read as that token because the format holds one too"
REASONING_TAGS = ("<think>", "</think>")  # chat templates look for these in a reply
BREAK, ANCHOR = "\ue001", "\ue000"  # private-use characters


class ControlStrings:
    """Finds one tokenizer's special strings, and tokenises them as the characters that they are made of."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.strings = sorted({text for text in special if text[1:].strip()} - {*REASONING_TAGS}, key=len, reverse=True)
        self.pattern = re.compile("(" + ("|".join(map(re.escape, self.strings)) or "(?!)") + ")")

    @cached_property
    def literal(self) -> Any:
        """A copy of the tokenizer for which these strings are ordinary text. It still frames a row as usual."""
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.split_special_tokens = True
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is not None and isinstance(backend.model, models.Unigram):
            # They are pieces of a unigram vocabulary too, so each is cut after its first character.
            starts = Regex("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in self.strings))
            steps = [backend.pre_tokenizer, pre_tokenizers.Split(starts, "merged_with_previous")]
            backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        return tokenizer

    @cached_property
    def adds_a_space(self) -> bool:
        """Whether it starts every text with a space, as SentencePiece does."""
        return self.tokenizer.decode(_encode(self.tokenizer, "a") * 2).strip() != "aa"

    def choose(self, texts: Sequence[str], counts: Counter[str], *, as_text: bool, format: str = "") -> Any:
        """Return the tokenizer for one row's texts, and count the row if they hold more such strings than `format`."""
        if not any(map(self.pattern.search, texts)):  # nearly every row, so this is kept cheap
            return self.tokenizer
        own = len(self.pattern.findall(format))
        if sum(len(self.pattern.findall(text)) for text in texts) <= own:
            return self.tokenizer
        counts[AS_TOKENS if not as_text else BESIDE_FORMAT if own else AS_TEXT] += 1
        return self.literal if as_text and not own else self.tokenizer

    def protect(self, value: Any) -> Any:
        """Break each such string in any JSON value, so that `encode` can tell it from a template's own."""
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.protect(item) for item in value]
        return (
            self.pattern.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
            if isinstance(value, str)
            else value
        )

    def encode(self, text: str) -> tuple[list[int], list[int]]:
        """Return the tokens of a template's output, and where in it each token ends. Protected strings stay text."""
        # The template writes its own special tokens; letting the tokenizer add more would double the BOS.
        if BREAK not in text:
            return _with_ends(self.tokenizer, text)
        tokens, ends, start = [], [], 0
        for piece in filter(None, self.pattern.split(text)):
            is_own = self.pattern.fullmatch(piece)
            mended = piece.replace(BREAK, "")
            some, within = (
                self.continuation(self.literal, mended)
                if start and not is_own
                else _with_ends(self.tokenizer if is_own else self.literal, mended)
            )
            places = [at + 1 for at, character in enumerate(piece) if character != BREAK]
            tokens += some
            ends += [start + places[max(end, 1) - 1] for end in within]
            start += len(piece)
        return tokens, ends

    def join(self, tokenizer: Any, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        """Return the tokens of each, such that together they decode as the joined text does."""
        first, whole = _encode(tokenizer, prompt), _encode(tokenizer, prompt + completion)
        if whole[: len(first)] != first and getattr(tokenizer, "is_fast", False):
            # A prompt is tokenised alone when generating, so its own tokens are kept if at all possible.
            second = self.continuation(tokenizer, completion)[0]
            if tokenizer.decode(first + second) == tokenizer.decode(whole):
                return first, second
        shared = shared_start(first, whole)
        return whole[:shared], whole[shared:]

    def continuation(self, tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
        """As `encode`, for text that goes on from other text, and so must not gain a space."""
        if not self.adds_a_space:
            return _with_ends(tokenizer, text)
        kept = [(token, end - 1) for token, end in zip(*_with_ends(tokenizer, ANCHOR + text), strict=True) if end > 1]
        return [token for token, _ in kept], [end for _, end in kept]


def control_strings(tokenizer: Any) -> ControlStrings:
    return _remembered(tokenizer, tuple(tokenizer.added_tokens_decoder))


@lru_cache(maxsize=4)
def _remembered(tokenizer: Any, added: tuple[int, ...]) -> ControlStrings:
    """Copying a large tokenizer takes seconds, so it is done once, unless the tokenizer has gained tokens."""
    return ControlStrings(tokenizer)


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of what two texts, or two lists of tokens, begin with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _with_ends(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
