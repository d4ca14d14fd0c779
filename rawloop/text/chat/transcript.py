"""The tokens of a conversation that grows, in which each sampled reply keeps the very tokens that were drawn.

Decoding a reply and tokenising it again often gives other tokens. So the template gets marks in place of each reply,
and only the text between the marks is tokenised. If it drops a reply's reasoning, those tokens are dropped too.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache

from rawloop.text.chat.control import BREAK
from rawloop.text.chat.messages import PICTURE, Extras, Messages
from rawloop.text.chat.reasoning import tags_of, writes_thoughts
from rawloop.text.chat.template import ChatTemplate

MARK = "\ufdd2"  # a noncharacter
REPLY_MARKS = re.compile(f"({MARK}thought{MARK}[^{MARK}]*)?{MARK}(\\d+){MARK}")
NOT_TEXT = re.compile(f"[{MARK}{BREAK}{PICTURE}\ud800-\udfff]")


class Transcript:
    """One conversation as the model reads it. The prompt's special strings must already be as they are meant."""

    def __init__(self, template: ChatTemplate, prompt: Messages, extras: Extras) -> None:
        self.template, self.extras, self.prompt_turns = template, extras, len(prompt)
        self.turns = [turn | {"content": turn["content"].replace(MARK, "\ufffd")} for turn in prompt]
        # Each reply's tokens, where its answer starts, and the tag with which it opens a thought, if it does.
        self.replies: list[tuple[list[int], int, str]] = []

    def add_reply(self, tokens: list[int], text: str) -> None:
        """Add a sampled reply and its text. Leave out its stop token, because the template closes the turn."""
        turn = {"role": "assistant", "content": f"{MARK}{len(self.replies)}{MARK}"}
        tokenizer = self.template.tokenizer
        opening, closing = next((pair for pair in tags_of(tokenizer) if pair[1] in text), ("", ""))
        opening = opening if text.lstrip().startswith(opening) else ""
        if closing and writes_thoughts(self.template):
            turn["reasoning_content"] = f"{MARK}thought{MARK}"
        elif closing:
            turn["content"] = f"{opening}{MARK}thought{MARK}{closing}{turn['content']}"
        self.turns.append(turn)
        answer = _answer_start(tokens, text.count(closing), closing, tokenizer.decode) if closing else 0
        self.replies.append((tokens, answer, opening))

    def add(self, messages: Messages) -> None:
        """Add messages that the model did not write. Whatever they spell stays text."""
        self.turns += self.template.control.protect(messages, tags_too=True)

    def context(self) -> list[int]:
        """Return the tokens that the next reply follows."""
        pieces = REPLY_MARKS.split(self.template.render(self.turns, self.extras, ask=True))
        context: list[int] = []
        for text, thought, number in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            tokens, answer, opening = self.replies[int(number)]
            if thought and opening:  # the reply has a tag of its own
                text = re.sub(rf"{re.escape(opening)}(thought)?\s*\Z", "", text)
            context += _tokens(self.template, text, bool(context)) + (tokens if thought else tokens[answer:])
        return context + _tokens(self.template, pieces[-1], bool(context))


def as_plain(text: str) -> str:
    """Return a text without the characters that serve as marks here, and without lone surrogates."""
    return NOT_TEXT.sub("\ufffd", text)


@lru_cache(maxsize=1024)  # every turn meets all the earlier pieces again, and a group shares the first
def _tokens(template: ChatTemplate, text: str, goes_on: bool) -> list[int]:
    return template.control.following(text) if goes_on else template.control.tokens(text)


def _answer_start(tokens: list[int], closings: int, closing: str, decode: Callable[[list[int]], str]) -> int:
    start = bisect_left(range(len(tokens)), closings, key=lambda size: decode(tokens[:size]).count(closing))
    return next((at for at in range(start, len(tokens)) if decode(tokens[at : at + 1]).strip()), len(tokens))
