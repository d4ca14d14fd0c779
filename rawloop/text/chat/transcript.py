"""The tokens of a conversation that grows, in which each sampled reply keeps the very tokens that were drawn.

Decoding a reply and tokenising it again often gives other tokens. So the template gets a stand-in for each reply, with
marks for its reasoning and for its text or its calls' arguments. What it writes for that gives way to the reply's
tokens, and only the rest is tokenised. If it drops a reply's reasoning, those tokens are dropped too.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from rawloop.errors import UsageError
from rawloop.text.chat.control import BREAK
from rawloop.text.chat.messages import PICTURE, Extras, Messages, as_messages
from rawloop.text.chat.reasoning import ReplyText, tags_of, writes_thoughts
from rawloop.text.chat.render import written_answer
from rawloop.text.chat.template import ASK, ChatTemplate, calling

MARK = "\ufdd2"  # a noncharacter
THOUGHT = f"{MARK}thought{MARK}"
EMPTY = ("", "thought")  # all that is between the tags of an empty thought; Gemma names its channel there
NOT_TEXT = re.compile(f"[{MARK}{BREAK}{PICTURE}\ud800-\udfff]")


@dataclass
class _Reply:
    tokens: list[int]
    answer: list[int]  # those that follow its reasoning
    written: str  # what the template writes for its stand-in's answer
    before: str  # what the template writes next to that, if the reply has it too
    after: str
    opening: str  # a pattern for how it opens a thought, which the template would write again
    is_unfinished: bool  # whether it ends inside that thought


class Transcript:
    """One conversation as the model reads it. The prompt's special strings must already be as they are meant."""

    def __init__(self, template: ChatTemplate, prompt: Messages, extras: Extras) -> None:
        self.template, self.extras, self.prompt_turns = template, extras, len(prompt)
        self.turns = [turn | {"content": turn["content"].replace(MARK, "\ufffd")} for turn in prompt]
        self.replies: list[_Reply] = []

    def add(self, tokens: list[int], text: ReplyText, calls: Sequence[str], messages: Messages) -> None:
        """Add a sampled reply that calls these tools, and the messages that follow it, which stay text.

        Leave out its stop token, because the template closes the turn.
        """
        template, decode = self.template, self.template.tokenizer.decode
        names = template.control.protect([name or "unknown" for name in calls], tags_too=True)
        turn, (before, written, after) = _stand_in(template, len(self.replies), tuple(names))
        tags, stripped = tags_of(template.tokenizer), text.lstrip()
        opening = next((opening for opening, _ in tags if stripped.startswith(opening)), "")
        closing = next((closing for _, closing in tags if closing in text), "")
        is_unfinished = bool(stripped) and not (closing or text.says) and writes_thoughts(template)
        if closing and not writes_thoughts(template):
            inline = turn | {"content": opening + THOUGHT + closing + turn["content"]}
            is_moved = THOUGHT in template.render([ASK, inline]).partition(written)[2]  # behind the calls
            turn, closing = (turn, "") if is_moved else (inline, closing)  # the model's own order stays
        elif is_unfinished or (closing and stripped.partition(closing)[0].removeprefix(opening).strip() not in EMPTY):
            turn = turn | {"reasoning_content": THOUGHT}
        self.turns += as_messages([turn, *template.control.protect(messages, tags_too=True)], "an episode")

        answer = [] if is_unfinished else _after(closing, tokens, decode) if closing else tokens
        said, gap = decode(answer), re.escape(text.removesuffix(stripped))
        before = next(filter(said.startswith, (before, before.removeprefix(before.rstrip()), "")))
        after = after if said.endswith(after) else ""
        opening = rf"({gap})?{re.escape(opening)}(thought)?\s*\Z" if opening else rf"{gap}\Z"
        self.replies.append(_Reply(tokens, answer, written, before, after, opening, is_unfinished))

    def context(self) -> list[int]:
        """Return the tokens that the next reply follows."""
        rest, context = self.template.render(self.turns, self.extras, ask=True), list[int]()
        for reply in self.replies:
            if reply.written not in rest:  # the template has dropped it
                continue
            text, _, rest = rest.partition(reply.written)
            text, keeps_thought, closing = text.partition(THOUGHT)
            text = re.sub(reply.opening, "", text) if keeps_thought else text.removesuffix(reply.before)
            context += _tokens(self.template, text, bool(context)) + (reply.tokens if keeps_thought else reply.answer)
            rest = closing + rest if reply.is_unfinished else rest.removeprefix(reply.after)
        if MARK in rest:
            raise UsageError("The chat template writes a reply in another way once it is past. Give another template.")
        return context + _tokens(self.template, rest, bool(context))


def as_plain(text: str) -> str:
    """Return a text without the characters that serve as marks here, and without lone surrogates."""
    return NOT_TEXT.sub("\ufffd", text)


@lru_cache(maxsize=1024)
def _stand_in(template: ChatTemplate, number: int, names: tuple[str, ...]) -> tuple[dict, tuple[str, str, str]]:
    """Return a turn with marks, and its `written_answer`. It has calls, as some templates show a result only then."""
    mark = f"{MARK}{number}{MARK}"
    turn = calling(names, {"mark": mark}) if names and template.writes_calls else {"role": "assistant", "content": mark}
    return turn, written_answer(turn, template)


@lru_cache(maxsize=1024)  # every turn meets all the earlier pieces again, and a group shares the first
def _tokens(template: ChatTemplate, text: str, goes_on: bool) -> list[int]:
    return template.control.following(text) if goes_on else template.control.tokens(text)


def _after(closing: str, tokens: list[int], decode: Callable[[list[int]], str]) -> list[int]:
    """Return the tokens after the last closing tag, and after the line breaks that follow it."""
    closings = decode(tokens).count(closing)
    start = bisect_left(range(len(tokens)), closings, key=lambda size: decode(tokens[:size]).count(closing))
    return next((tokens[at:] for at in range(start, len(tokens)) if decode(tokens[at : at + 1]).strip("\n")), [])
