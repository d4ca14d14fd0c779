"""Find the replies in a conversation as any chat template renders it, with no help from the template.

A reply is all that the model must generate after the template's generation prompt, up to and with its stop token. It is
trained in the context that it would have at inference. Many templates rewrite earlier turns, most often to remove their
reasoning. Then the conversation's tokens form a tree: each reply is a branch off the rewritten history.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from rawloop.errors import UsageError
from rawloop.text.chat.control import ANCHOR, AS_TEXT, AS_TOKENS
from rawloop.text.chat.messages import Extras, Messages, opening
from rawloop.text.chat.omissions import check_calls, check_extras, lost_from_context, lost_from_reply, unknown_in
from rawloop.text.chat.template import ASK, CALL, REPLY, ChatTemplate, shared_text
from rawloop.trees import shared_start

# Rendering the whole history for each reply is quadratic. With more replies than this, only recent turns are rendered.
MAX_WHOLE_RENDERS = 8
REWRITTEN = "whose earlier replies the template rewrites, so that each is trained in its own context"


@dataclass
class Turn:
    """The rendering of a conversation that ends with a reply."""

    tokens: list[int]  # the context, the reply, and whatever the template writes after its stop token
    reply: slice
    text: str
    start: int  # of the reply, in the text
    is_stock: bool  # whether the text is just what `apply_chat_template` gives


@dataclass
class Chat:
    """A conversation's tokens in the order of training. A token's position falls back where a branch ends."""

    tokens: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    forks: list[int] = field(default_factory=list)  # the tokens at which a new branch begins
    ends: list[int] = field(default_factory=list)  # for each branch, the number of its last message
    notes: set[str] = field(default_factory=set)  # what the template left out, in words for the summary
    last: Turn | None = field(default=None, compare=False)  # of the last branch

    def cut(self, max_length: int) -> "Chat":
        """`max_length` limits what a token sees. Branches come on top of that, up to as many tokens again."""
        if len(self.tokens) <= max_length:
            return self
        kept = [at for at, position in enumerate(self.positions) if position < max_length][: 2 * max_length]
        tokens, trained, positions = (
            [column[at] for at in kept] for column in (self.tokens, self.trained, self.positions)
        )
        forks = [at for at in range(1, len(kept)) if positions[at] != positions[at - 1] + 1]
        return Chat(tokens, [*map(bool, trained)], positions, forks, notes=self.notes)

    def branches(self, shift: int = 0) -> list[int]:
        """Return the forks as `pack` takes them."""
        return [number for at in self.forks for number in (at + shift, self.positions[at])]


def as_meant(
    chats: list[Messages], extras: Extras, template: ChatTemplate, control: str, counts: Counter[str]
) -> tuple[list[Messages], Extras]:
    """Return one row's conversations with their special strings read as `--control_strings` asks, and count the row."""
    if not template.control.are_in([chats, extras]):
        return chats, extras
    if control != "text":  # a stop string that ends a reply is that reply's stop token, which the template writes
        stops = {template.tokenizer.eos_token, *template.tokenizer.convert_ids_to_tokens(stop_tokens(template))}
        own_stop = re.compile(rf"(?:(?:{'|'.join(map(re.escape, filter(None, stops)))})\s*){{1,4}}\Z")
        chats = [
            [
                turn | {"content": own_stop.sub("", turn["content"])} if turn["role"] == "assistant" else turn
                for turn in chat
            ]
            for chat in chats
        ]
    if template.control.are_in([chats, extras]):
        counts[AS_TOKENS if control == "tokens" else AS_TEXT] += 1
    if control == "tokens":
        return chats, extras
    return template.control.protect(chats), template.control.protect(extras)


def encode_chat(messages: Messages, template: ChatTemplate, extras: Extras | None = None) -> Chat:
    check_calls(messages, template)
    replies = [at for at, turn in enumerate(messages) if turn["role"] == "assistant" and at and turn.get("weight", 1)]
    chat = _encode(messages, replies, template, extras or {}, whole=False) if len(replies) > MAX_WHOLE_RENDERS else None
    chat = chat or _encode(messages, replies, template, extras or {}, whole=True)
    assert chat is not None
    if messages and messages[0]["role"] == "assistant":
        chat.notes.add("that start with a reply, which is read but not trained")
    chat.notes |= unknown_in(messages, template) | ({REWRITTEN} if chat.forks else set())
    return chat


def render_prompt(messages: Messages, template: ChatTemplate, extras: Extras, counts: Counter[str]) -> str:
    """Return the text that the next reply follows, and count what the template leaves out of it."""
    check_calls(messages, template)
    text = template.render(messages, extras, ask=True)
    check_extras(text, extras, template)
    for note in sorted(lost_from_context(messages, 0, text, extras, template) | unknown_in(messages, template)):
        counts[note] += 1
    return text


def stop_tokens(template: ChatTemplate) -> list[int]:
    """Return the token that ends a reply, and then the one that ends a tool call if that is another."""
    if not template.stops:
        replies: Messages = [REPLY, CALL] if template.writes_calls else [REPLY]
        turns = (render_turn([ASK, reply], template, {}) for reply in replies)
        template.stops = list(dict.fromkeys(turn.tokens[turn.reply.stop - 1] for turn in turns))
    return template.stops


def written_answer(reply: dict[str, Any], template: ChatTemplate) -> tuple[str, str, str]:
    """Return what the model would write for a made-up reply before its text or calls, for those, and up to its stop."""

    def written(message: dict[str, Any]) -> str:
        turn = render_turn([ASK, message], template, {})
        return turn.text[turn.start :].rpartition(template.tokenizer.decode(turn.tokens[turn.reply][-1:]))[0]

    text = written(reply)
    return text.partition(reply["content"] or text.removeprefix(shared_text(text, written(REPLY))).strip("\n"))


def _encode(
    messages: Messages, replies: list[int], template: ChatTemplate, extras: Extras, *, whole: bool
) -> Chat | None:
    """Without `whole`, return None if the template turns out to look further back than the turns that it was given."""
    chat, previous, exchange = Chat(), 0, 0
    context: list[int] = []  # the tokens of the history up to and with the previous reply
    stored = 0  # how many of those the chat's last branch holds
    system = opening(messages)
    final = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    for index in replies:
        question = next((at for at in range(index - 1, previous - 1, -1) if messages[at]["role"] == "user"), None)
        if whole or not previous or exchange < system:
            window = messages[: index + 1]
            turn, before = render_turn(window, template, extras), context
        else:
            # A new question may change how all of the last exchange is written. Otherwise only the last reply counts.
            recent = messages[exchange + 1 if question is not None else previous : index + 1]
            window = [*messages[:system], messages[exchange], *recent]
            turn = render_turn(window, template, extras)
            before = render_turn(window[: previous - index], template, extras).tokens
        # The two renderings differ only in their ends, and the real history changes in the same way.
        shared = max(min(shared_start(before, turn.tokens), turn.reply.start - 1), 0)
        shift = len(context) - len(before)
        if shared + shift < 0 or context[shared + shift :] != before[shared:]:
            return None
        del context[shared + shift :]
        stored = min(stored, len(context))
        context += turn.tokens[shared:]

        start, stop = turn.reply.start + shift, turn.reply.stop + shift
        end = len(context) if index == final else stop
        if chat.tokens and stored <= chat.positions[-1]:
            chat.forks.append(len(chat.tokens))
        chat.ends[len(chat.forks) :] = [index]  # the current branch, old or new, now ends with this reply
        chat.tokens += context[stored:end]
        chat.positions += range(stored, end)
        chat.trained += [False] * (start - stored) + [True] * (stop - start) + [False] * (end - stop)
        stored, chat.last = end, turn

        chat.notes |= lost_from_reply(messages[index], turn.text, turn.start)
        first = len(window) - (index - previous) if previous else 0
        chat.notes |= lost_from_context(window[:-1], first, turn.text[: turn.start], extras, template)
        if not previous:
            check_extras(turn.text[: turn.start], extras, template)
        previous, exchange = index, exchange if question is None else question
    if not whole:
        chat.last = render_turn(messages[: previous + 1], template, extras)
        if context != chat.last.tokens:
            return None
    return chat


def render_turn(messages: Messages, template: ChatTemplate, extras: Extras) -> Turn:
    """Render a conversation that ends with a reply, and find that reply."""
    *history, reply = messages
    prompt, text = template.render(history, extras, ask=True), template.render(messages, extras)
    start, stock = len(prompt), text
    if not text.startswith(prompt):
        # The template writes the reply without part of its generation prompt, or writes the history in another way
        # once a reply follows. A mark at the end of the history shows where the two can be compared.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + ANCHOR}]
        asked, told = (
            template.render(turns, extras, ask=turns is marked).rpartition(ANCHOR)[2]
            for turns in (marked, [*marked, reply])
        )
        shared = len(asked if told.startswith(asked) else shared_text(asked, told))
        start = max(len(prompt) - len(asked) + shared, 0)
        text = prompt[:start] + told[shared:]
    end = len(text.removesuffix(template.after_last_turn))
    if template.next_turns:
        text = text + template.next_turns["tool_calls" in reply]
        end = len(text)
    tokens, ends = template.control.encode(text)
    first, last = bisect_right(ends, start), min(bisect_left(ends, end), len(ends) - 1)
    stop = next((at for at in range(last, first - 1, -1) if template.is_special(tokens[at])), None)
    if stop is None:
        raise UsageError(
            f"The chat template ends no reply in the conversation that starts {messages[0]['content'][:60]!r}."
        )
    return Turn(tokens, slice(first, stop + 1), text, start, text == stock)
