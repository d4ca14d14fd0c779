"""Rows in every form (OpenAI's, ShareGPT's, Alpaca's, TRL's, verl's, plain text) to one kind of conversation.

A field that changes what a row means is made part of it here, or else refused by name.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rawloop.data.prepare import as_list, as_text
from rawloop.data.records import is_filled
from rawloop.errors import UsageError
from rawloop.text.chat.example import Example, one_ending
from rawloop.text.chat.messages import Extras, Messages, as_extras, as_messages, from_history, opening, role_of
from rawloop.text.chat.recognition import (
    AFTER,
    BEFORE,
    CHAT_NAMES,
    MEDIA,
    PARTS,
    PICTURES,
    PROMPT_NAMES,
    SYSTEM_NAMES,
    UNPLACED,
    WHOLE_CHAT,
    Form,
)

LISTED_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")  # as a table's cell holds them


def prompt_of(form: Form, record: dict[str, Any], where: str) -> Any:
    """Return the prompt of a row with no ending or two. A conversation serves as one without its last reply."""
    prompt = record["prompt"]
    if form.prompt not in PROMPT_NAMES and isinstance(prompt, list):
        return _without_last_reply(prompt)
    if form.prompt in CHAT_NAMES:
        return _without_last_reply(as_list(prompt, form.prompt, where))
    if not is_filled(record.get(WHOLE_CHAT)):
        return prompt
    chat = _without_last_reply(as_list(record[WHOLE_CHAT], "conversation", where))
    own, other = (as_messages(turns, where) for turns in (as_turns(prompt, "user", where), chat))
    if is_within(own, other):
        return chat
    if not is_within(other, own):
        raise UsageError(
            f"{where}: the {form.prompt} differs from the row's messages. Choose one with --prompt_column."
        )
    return prompt


def bare_prompt(form: Form, prompt: Any, record: dict[str, Any], where: str, *, known: str = "") -> str:
    """Return the prompt of a row that goes through no template. `known` is any other text that the model reads."""
    text = as_text(prompt, form.prompt or "prompt", where, strip=False)
    if LISTED_TURNS.match(text) or LISTED_TURNS.match(known):
        raise UsageError(
            f"{where}: the row holds a list of messages as text. --apply_chat_template reads it as a chat."
        )
    if not form.beside:
        return text
    text, left = _with_parts(form, text, record, where)
    _refuse_lost(form, left, [text, known], record, where)
    return text


def conversations(
    form: Form, prompt: Any, answers: Sequence[Any], record: dict[str, Any], where: str, *, sees: bool = False
) -> tuple[list[Messages], Extras]:
    """Return the prompt continued by each answer, and what the template gets besides.

    Each is a text, a message or a list of them. If the model `sees`, a message may have pictures.
    """
    if _has_turns(prompt):
        left = [name for name in AFTER if name in form.beside]
    else:
        prompt, left = _with_parts(form, as_text(prompt, form.prompt or "prompt", where, strip=False), record, where)
    start = as_turns(prompt, "user", where)
    chats = _continued(start, [as_turns(answer, "assistant", where) for answer in answers], form, where, sees)
    if not form.beside:
        return chats, {}
    given = {name: record[name] for name in form.beside if is_filled(record[name])}
    chats = [_with_context(chat, given, where) for chat in chats]
    _refuse_lost(form, left, [turn["content"] for turn in chats[0] if turn["role"] != "assistant"], record, where)
    return chats, as_extras(given, where)


def whole(form: Form, chat: Any, record: dict[str, Any], where: str, *, sees: bool = False) -> Example | None:
    """Return the example of a row that is one list of messages; None if that is empty."""
    (messages,), extras = conversations(form, as_list(chat, form.prompt, where), [None], record, where, sees=sees)
    return one_ending(messages, extras) if messages else None


def completed(
    form: Form, prompt: Any, completion: Any, record: dict[str, Any], where: str, *, sees: bool = False
) -> Example | None:
    """The same for a prompt and its completion. None of the prompt is trained."""
    if not (answer := as_turns(completion, "assistant", where)):
        return None
    if _has_turns(prompt):
        turns = as_turns(prompt, "user", where)
        prompt = [turn | {"weight": 0} if role_of(turn) == "assistant" else turn for turn in turns]
    (messages,), extras = conversations(form, prompt, [answer], record, where, sees=sees)
    return one_ending(messages, extras)


def media_in(form: Form, record: dict[str, Any]) -> str | None:
    return next((name for name in form.beside if name in MEDIA and is_filled(record[name])), None)


def as_turns(value: Any, role: str, where: str) -> list[Any]:
    """Return messages as a list, a text as one turn of this role, and nothing as no turns."""
    if isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    text = as_text(value, role, where)
    if LISTED_TURNS.match(text):
        return as_list(text, "list of messages", where)
    return [{"role": role, "content": text}] if text else []


def _without_last_reply(turns: list[Any]) -> list[Any]:
    return turns[:-1] if turns and role_of(turns[-1]) == "assistant" else turns


def is_within(part: Messages, messages: Messages) -> bool:
    """Whether each of these turns is in the conversation too, in the same order."""
    rest = iter(messages)
    return all(
        any(turn["role"] == other["role"] and _words(turn["content"]) in _words(other["content"]) for other in rest)
        for turn in part
    )


def _has_turns(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(LISTED_TURNS.match(value)))


def _continued(start: list[Any], answers: list[list[Any]], form: Form, where: str, sees: bool) -> list[Messages]:
    if not start or all(not answer or role_of(answer[0]) == "assistant" for answer in answers):
        return [as_messages(start + answer, where, sees=sees) for answer in answers]
    # An answer that does not begin with a reply repeats the prompt, or the prompt's end, or goes on from it.
    prompt, chats = as_messages(start, where, sees=sees), []
    for answer in answers:
        chat = as_messages(answer, where, sees=sees)
        before = next(at for at in range(len(prompt) + 1) if is_within(prompt[at:], chat))
        if not chat or chat[0]["role"] in ("assistant", "tool"):
            chats.append(as_messages(start + answer, where, sees=sees))
        elif before and (prompt[before - 1]["role"] == "user" or chat[0]["role"] == "system"):
            raise UsageError(
                f"{where}: the {form.prompt} differs from the start of the conversation beside it. Make them agree, "
                f"or remove the field {form.prompt}."
            )
        else:
            # A reply that the prompt has is not trained, although the answer repeats it.
            read = [turn["content"] for turn in prompt[before:] if "weight" in turn]
            for at, turn in enumerate(chat):
                if read and turn["role"] == "assistant" and turn["content"] == read[0]:
                    chat[at], read = turn | {"weight": 0}, read[1:]
            chats.append(prompt[:before] + chat)
    return chats


def _with_parts(form: Form, text: str, record: dict[str, Any], where: str) -> tuple[str, list[str]]:
    """Return an instruction with the other parts of its question, and the names of the parts that have no place."""
    parts = [name for name in form.beside if name in PARTS and is_filled(record[name])]
    placed = {
        name: as_text(record[name], name, where, strip=False)
        for name in parts
        if form.is_instruction and name not in UNPLACED and not isinstance(record[name], list | dict)
    }
    # Alpaca's input may well be a word of its instruction. Any other part that the question repeats is needed once.
    new = {name: part for name, part in placed.items() if name == "input" or _words(part) not in _words(text)}
    lines = [*map(new.get, BEFORE), text, *map(new.get, AFTER)]
    return "\n".join(filter(None, lines)), [name for name in parts if name not in placed]


def _refuse_lost(form: Form, parts: list[str], said: list[str], record: dict[str, Any], where: str) -> None:
    if media := media_in(form, record):
        hint = " For pictures, use vision_language.py." if media in PICTURES else ""
        raise UsageError(f"{where}: the row has {media}, which this recipe cannot show to a model.{hint}")
    for name in parts:
        if form.advice and not all(_words(text) in _words(" ".join(said)) for text in _texts_in(record[name])):
            raise UsageError(
                f"{where}: the row has {name}, which is not in its {form.prompt or 'prompt'}, so the model would not "
                f"see it. Put it there, or {form.advice}."
            )


def _with_context(messages: Messages, given: dict[str, Any], where: str) -> Messages:
    if not messages:
        return messages
    at = opening(messages)
    if (history := from_history(given.get("history"), where)) and not is_within(history, messages[:-1]):
        messages = messages[:at] + history + messages[at:]
    for name in SYSTEM_NAMES:
        system = {"role": "system", "content": as_text(given.get(name), name, where, strip=False)}
        if system["content"].strip() and not is_within([system], messages[:1]):
            if messages[0]["role"] == "system":
                raise UsageError(f"{where}: the row has both a {name} field and another system turn. Keep one.")
            messages = [system, *messages]
    return messages


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif value is not None and value == value:  # pandas writes NaN for an empty cell
        yield str(value)


def _words(text: str) -> str:
    return " ".join(text.split())
