"""Find the replies in a conversation as any chat template renders it, with no help from the template.

A reply is all that the model must generate after the template's generation prompt, up to and with its stop token. It is
trained in the context that it would have at inference. Many templates rewrite earlier turns, most often to remove their
reasoning. Then the conversation's tokens form a tree: each reply is a branch off the rewritten history.
"""

import json
import re
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from rawloop.errors import UsageError
from rawloop.text.control import ANCHOR, shared_start
from rawloop.text.messages import Messages
from rawloop.text.template import ASK, CALL, REPLY, ChatTemplate

# Rendering the whole history for each reply is quadratic. With more replies than this, only recent turns are rendered.
MAX_WHOLE_RENDERS = 8
OWN_KEYS = ("role", "content", "tool_calls", "reasoning_content", "weight", "images", "tool_call_id")


@dataclass
class Chat:
    """A conversation's tokens in the order of training. A token's position falls back where a branch ends."""

    tokens: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)  # what the template left out, in words for the summary


@dataclass
class _Turn:
    tokens: list[int]  # the context, the reply, and whatever the template writes after its stop token
    reply: slice
    text: str
    reply_text: str


def encode_chat(messages: Messages, template: ChatTemplate, tools: Any = None) -> Chat:
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant" and at > 0]
    chat = _encode(messages, replies, template, tools, whole=False) if len(replies) > MAX_WHOLE_RENDERS else None
    chat = chat or _encode(messages, replies, template, tools, whole=True)
    assert chat is not None
    if messages and messages[0]["role"] == "assistant":
        chat.notes.add("that start with a reply, which is read but not trained")
    unknown = {key for turn in messages if turn["role"] != "tool" for key in turn if key not in OWN_KEYS}
    chat.notes |= {f"with the unused message field {key!r}" for key in unknown if key not in template.source}
    return chat


def encode_as_history(messages: Messages, template: ChatTemplate) -> Chat:
    """As `encode_chat`, but never a tree: the tokens are those of the whole conversation, rendered once."""
    chat, text = encode_chat(messages, template), template.render(messages)
    tokens, ends = template.control.encode(text)
    if chat.positions == [*range(len(chat.positions))] and chat.tokens[: len(tokens)] == tokens[: len(chat.tokens)]:
        trained = (chat.trained + [False] * len(tokens))[: len(tokens)]
        return Chat(tokens, trained, [*range(len(tokens))], chat.notes)
    trained = [False] * len(tokens)
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or not message.get("weight", 1):
            continue
        # Whatever changes when only this reply changes is the reply, however the template trims or wraps it.
        other = template.render([*messages[:index], message | {"content": ANCHOR}, *messages[index + 1 :]])
        start = shared_start(text, other)
        end = len(text) - shared_start(text[start:][::-1], other[start:][::-1])
        for at in range(bisect_right(ends, start), len(tokens)):
            trained[at] = True
            if ends[at] > end and template.is_special(tokens[at]):
                break
    return Chat(tokens, trained, [*range(len(tokens))], chat.notes | {"whose earlier replies the template rewrites"})


def stop_tokens(template: ChatTemplate) -> list[int]:
    """Return the token that ends a reply, and then the one that ends a tool call if that is another."""
    plain = _render_turn([ASK, REPLY], template, None)
    stops = [plain.tokens[plain.reply.stop - 1]]
    if template.writes_calls:
        call = _render_turn([ASK, CALL], template, None)
        stops.append(call.tokens[call.reply.stop - 1])
    return list(dict.fromkeys(stops))


def _encode(messages: Messages, replies: list[int], template: ChatTemplate, tools: Any, *, whole: bool) -> Chat | None:
    """Without `whole`, return None if the template turns out to look further back than the turns that it was given."""
    chat, previous, exchange = Chat(), 0, 0
    context: list[int] = []  # the tokens of the history up to and with the previous reply
    stored = 0  # how many of those the chat's last branch holds
    system = next((at for at, message in enumerate(messages) if message["role"] not in ("system", "developer")), 0)
    for index in replies:
        question = next((at for at in range(index - 1, previous - 1, -1) if messages[at]["role"] == "user"), None)
        if whole or not previous or exchange < system:
            window = messages[: index + 1]
            turn, before = _render_turn(window, template, tools), context
        else:
            # A new question may change how all of the last exchange is written. Otherwise only the last reply counts.
            recent = messages[exchange + 1 if question is not None else previous : index + 1]
            window = [*messages[:system], messages[exchange], *recent]
            turn = _render_turn(window, template, tools)
            before = _render_turn(window[: previous - index], template, tools).tokens
        # The two renderings differ only in their ends, and the real history changes in the same way.
        shared = max(min(shared_start(before, turn.tokens), turn.reply.start - 1), 0)
        shift = len(context) - len(before)
        if shared + shift < 0 or context[shared + shift :] != before[shared:]:
            return None
        del context[shared + shift :]
        stored = min(stored, len(context))
        context += turn.tokens[shared:]

        if messages[index].get("weight", 1):
            start, stop = turn.reply.start + shift, len(context) if index == replies[-1] else turn.reply.stop + shift
            chat.tokens += context[stored:stop]
            chat.positions += range(stored, stop)
            chat.trained += [start <= at < turn.reply.stop + shift for at in range(stored, stop)]
            stored = stop
        chat.notes |= _left_out(messages[previous + bool(previous) : index + 1], None if previous else tools, turn)
        previous, exchange = index, exchange if question is None else question
    if not whole and context != _render_turn(messages[: previous + 1], template, tools).tokens:
        return None
    return chat


def _render_turn(messages: Messages, template: ChatTemplate, tools: Any) -> _Turn:
    """Render a conversation that ends with a reply, and find that reply."""
    *history, reply = messages
    prompt, text = template.render(history, tools, ask=True), template.render(messages, tools)
    start = len(prompt)
    if not text.startswith(prompt):
        # The template writes the reply without part of its generation prompt, or writes the history in another way
        # once a reply follows. A mark at the end of the history shows where the two can be compared.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + ANCHOR}]
        asked, told = (
            template.render(turns, tools, ask=turns is marked).rpartition(ANCHOR)[2]
            for turns in (marked, [*marked, reply])
        )
        shared = shared_start(asked, told)
        if shared < len(asked):  # `<think>` and `<tool_call>` do not share their `<`
            shared = len(re.sub(r"<[^<>\s]*\Z", "", asked[:shared]))
        start = max(len(prompt) - len(asked) + shared, 0)
        text = prompt[:start] + told[shared:]
    end = len(text.removesuffix(template.after_last_turn))
    if template.next_turns:
        text = text + template.next_turns["tool_calls" in reply]
        end = len(text)
    tokens, ends = template.control.encode(text)
    inside = [at for at, token_end in enumerate(ends) if start < token_end and (not at or ends[at - 1] < end)]
    stops = [at for at in inside if template.is_special(tokens[at])]
    if not stops:
        raise UsageError(
            f"The chat template ends no reply in the conversation that starts {messages[0]['content'][:60]!r}."
        )
    return _Turn(tokens, slice(inside[0], stops[-1] + 1), text, text[start:])


def _left_out(messages: Messages, tools: Any, turn: _Turn) -> set[str]:
    """Name what is missing from the rendering of a reply and the messages that lead up to it."""
    *earlier, reply = messages
    context = turn.text[: len(turn.text) - len(turn.reply_text)]
    for call in reply.get("tool_calls", ()):
        # Some templates write the tool's name before the point where the generation prompt ends.
        if not _shows(turn.text[max(len(context) - 100, 0) :], call["function"]["name"]):
            raise UsageError(
                f"The chat template has no way to write tool calls, so the call of {call['function']['name']} would be "
                "lost. Give a template with tools, by --chat_template."
            )
    lost = {f"{message['role']} turn" for message in earlier if not _shows(context, message["content"])}
    inline, _, answer = reply["content"].rpartition("</think>")
    if not all(
        _shows(turn.reply_text, text) for text in (reply.get("reasoning_content", ""), inline.replace("<think>", ""))
    ):
        lost.add("reasoning")
    if not _shows(turn.reply_text, answer):
        lost.add("text beside a tool call" if "tool_calls" in reply else "reply")
    if not all(_shows(context, tool.get("function", {}).get("name", "")) for tool in tools or ()):
        lost.add("tools")
    return {f"whose {what} the chat template leaves out" for what in lost}


def _shows(text: str, content: str) -> bool:
    """Templates trim, indent and quote, so only the content's first line is sought."""
    line = content.strip().partition("\n")[0].strip()[:200]
    return any(form in text for form in (line, json.dumps(line, ensure_ascii=False)[1:-1], json.dumps(line)[1:-1]))
