"""Strings such as `</s>` or `<|im_end|>` in users' text, which a tokenizer would turn into control tokens."""

import copy
import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from rawloop.errors import UsageError
from rawloop.trees import shared_start

AS_TEXT = "with a special token's string, read as text (--control_strings tokens changes that)"
AS_TOKENS = "with a special token's string, read as that token (--control_strings text changes that)"
REASONING_TAGS = ("<think>", "</think>")  # chat templates look for these in a reply
TAG = re.compile(r"<.+>|\[.+\]|◁.+▷")
BREAK, ANCHOR = "\ufdd0", "\ue000"  # a noncharacter, which no text has, and a private-use character


class ControlStrings:
    """Finds one tokenizer's special strings, and tokenises them as the characters that they are made of."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.strings = sorted({text for text in special if text[1:].strip()} - {*REASONING_TAGS}, key=len, reverse=True)
        self.pattern = re.compile("(" + ("|".join(map(re.escape, self.strings)) or "(?!)") + ")")
        # Tags such as Qwen's `<tool_response>` are tokens without being special. A tool's result must not forge them.
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        self.tags = sorted({*self.strings, *filter(TAG.fullmatch, added)}, key=len, reverse=True)
        self._tag_pattern = re.compile("|".join(map(re.escape, self.tags)) or "(?!)")
        quoted = (re.escape(json.dumps(text, ensure_ascii=False)[1:-1]) for text in self.tags)
        self._in_json = re.compile("|".join(quoted) or "(?!)")

    @cached_property
    def literal(self) -> Any:
        """A copy of the tokenizer for which these strings are ordinary text. It still frames a row as usual."""
        tokenizer = self._copy()
        tokenizer.split_special_tokens = True
        return tokenizer

    @cached_property
    def mending(self) -> Any:
        """A copy for which they are ordinary text only where `protect` has broken them."""
        if (backend := getattr(tokenizer := self._copy(), "backend_tokenizer", None)) is None:
            raise UsageError(
                "This tokenizer cannot keep a row's special strings as text. Give --control_strings tokens."
            )
        # Special tokens are found before the normalizer runs, and then it takes the breaks out.
        for token in backend.get_added_tokens_decoder().values():
            if token.normalized and (token.special or TAG.fullmatch(token.content)):
                spacing = {name: getattr(token, name) for name in ("lstrip", "rstrip", "single_word")}
                backend.add_tokens([AddedToken(token.content, normalized=False, special=token.special, **spacing)])
        steps = [normalizers.Replace(BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return tokenizer

    def _copy(self) -> Any:
        tokenizer = copy.deepcopy(self.tokenizer)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is not None and isinstance(backend.model, models.Unigram):
            # They are pieces of a unigram vocabulary too, so each is cut after its first character.
            starts = Regex("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in self.tags))
            steps = [backend.pre_tokenizer, pre_tokenizers.Split(starts, "merged_with_previous")]
            backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        return tokenizer

    @cached_property
    def adds_a_space(self) -> bool:
        """Whether it starts every text with a space, as SentencePiece does."""
        return self.tokenizer.decode(_encode(self.tokenizer, "a") * 2).strip() != "aa"

    def choose(self, texts: Sequence[str], counts: Counter[str], *, as_text: bool, format: str = "") -> Any:
        """Return the tokenizer for one row's texts, and count the row if it holds such strings of its own.

        Beside a `format` that has one too, those that are to be text must have gone through `protect`.
        """
        if any(BREAK in text for text in texts):
            counts[AS_TEXT] += 1
            return self.mending
        if not any(map(self.pattern.search, texts)):  # nearly every row, so this is kept cheap
            return self.tokenizer
        own = len(self.pattern.findall(format))
        if sum(len(self.pattern.findall(text)) for text in texts) <= own:
            return self.tokenizer
        counts[AS_TEXT if as_text and not own else AS_TOKENS] += 1
        return self.literal if as_text and not own else self.tokenizer

    def are_in(self, value: Any) -> bool:
        """Whether any JSON value holds such a string."""
        return bool(self._in_json.search(json.dumps(value, ensure_ascii=False))) and self.protect(value) != value

    def protect(self, value: Any, *, tags_too: bool = False) -> Any:
        """Break each such string in any JSON value, so that it can be told from a template's or a format's own.

        In a tool's message, or with `tags_too`, so is every tag that has a token, such as `</think>`.
        """
        if isinstance(value, dict):
            tags_too = tags_too or value.get("role") == "tool"
            return {self.protect(key): self.protect(item, tags_too=tags_too) for key, item in value.items()}
        if isinstance(value, list):
            return [self.protect(item, tags_too=tags_too) for item in value]
        if not isinstance(value, str):
            return value
        pattern = self._tag_pattern if tags_too else self.pattern
        return pattern.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)

    def encode(self, text: str) -> tuple[list[int], list[int]]:
        """Return the tokens of a template's output, and where in it each token ends. Protected strings stay text."""
        # The template writes its own special tokens; letting the tokenizer add more would double the BOS.
        return _with_ends(self.mending if BREAK in text else self.tokenizer, text)

    def tokens(self, text: str) -> list[int]:
        return _encode(self.mending if BREAK in text else self.tokenizer, text)

    def following(self, text: str) -> list[int]:
        """As `tokens`, for a part of a template's output that is not its start."""
        return self._continuation(self.mending if BREAK in text else self.tokenizer, text)

    def join(self, tokenizer: Any, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        """Return the tokens of each, such that together they decode as the joined text does."""
        first, whole = _encode(tokenizer, prompt), _encode(tokenizer, prompt + completion)
        if whole[: len(first)] != first and getattr(tokenizer, "is_fast", False):
            # A prompt is tokenised alone when generating, so its own tokens are kept if at all possible.
            second = self._continuation(tokenizer, completion)
            if tokenizer.decode(first + second) == tokenizer.decode(whole):
                return first, second
        shared = shared_start(first, whole)
        return whole[:shared], whole[shared:]

    def _continuation(self, tokenizer: Any, text: str) -> list[int]:
        """Return the tokens of text that goes on from other text, and so must not gain a space."""
        if not self.adds_a_space:
            return _encode(tokenizer, text)
        return [token for token, end in zip(*_with_ends(tokenizer, ANCHOR + text), strict=True) if end > 1]


def guard_beside(format: str, tokenizer: Any) -> ControlStrings | None:
    """Return what must `protect` a row's fields before they go into a format, if that has such strings of its own."""
    control = control_strings(tokenizer)
    return control if control.pattern.search(format) else None


def mended(text: str) -> str:
    """Return a protected text as the user wrote it."""
    return text.replace(BREAK, "")


def control_strings(tokenizer: Any) -> ControlStrings:
    return _remembered(tokenizer, tuple(tokenizer.added_tokens_decoder))


@lru_cache(maxsize=4)
def _remembered(tokenizer: Any, added: tuple[int, ...]) -> ControlStrings:
    """Copying a large tokenizer takes seconds, so it is done once, unless the tokenizer has gained tokens."""
    return ControlStrings(tokenizer)


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _with_ends(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
