"""Conversations in the forms that data sets use (OpenAI's, ShareGPT's and Alpaca's), brought to OpenAI's."""

import json
from typing import Any

from rawloop.data.prepare import as_list, as_text
from rawloop.errors import UsageError

Messages = list[dict[str, Any]]
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read
KNOWN_KEYS = ("role", "from", "content", "value", "tool_calls", "function_call", "weight", *REASONING_KEYS)


def as_messages(value: Any, where: str) -> Messages:
    """Return turns with a `role` and a text `content`, and where they have them `tool_calls`, `reasoning_content`,
    and a `weight` of 0 for a reply that is not trained. Any other field is passed on to the chat template."""
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UsageError(f"{where}: the messages should be a list of objects with a role and a content.")
    messages: Messages = []
    calls: list[dict[str, Any]] = []  # those that have no result yet
    for number, turn in enumerate(value, 1):
        message = _as_message(turn, f"{where}: message {number}", number)
        if message["role"] == "tool" and calls:  # some templates name the tool above its result
            call = next((call for call in calls if call["id"] == message.get("tool_call_id")), calls[0])
            calls.remove(call)
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        calls = list(message.get("tool_calls", calls))
        messages.append(message)
    return messages


def as_tools(value: Any, where: str) -> list[dict[str, Any]]:
    """Return a row's tools, each wrapped as `{"type": "function", "function": ...}`."""
    tools = as_list(value, "tools", where)
    if not all(isinstance(tool, dict) for tool in tools):
        raise UsageError(f"{where}: the tools should be a list of objects.")
    return [
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool} for tool in tools
    ]


def from_history(value: Any, where: str) -> Messages:
    """Return Alpaca's earlier turns, which are read but not trained."""
    messages: Messages = []
    for pair in as_list(value, "history", where):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UsageError(f"{where}: the history should be a list of [question, answer] pairs.")
        question, answer = (as_text(text, "history", where, strip=False) for text in pair)
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer, "weight": 0}]
    return messages


def _as_message(turn: dict[str, Any], where: str, number: int) -> dict[str, Any]:
    # Parquet gives every turn the fields of all the others, as nulls.
    turn = {key: value for key, value in turn.items() if value is not None}
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if isinstance(role, str) and role.lower() == "function_call":
        role, content, calls = "assistant", "", content
    thoughts = [as_text(turn[key], key, where, strip=False) for key in REASONING_KEYS if turn.get(key)]
    if not isinstance(role, str) or (content is None and not calls and not thoughts):
        raise UsageError(f"{where} needs a role and a content, both as text.")
    role = ROLES.get(role.lower(), role.lower())
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: dict[str, Any] = {"role": role, "content": _as_content(content, where)}
    if calls:
        calls = _parsed(calls, "tool call", where)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_as_call(call, f"c{number:05}{at:03}", where) for at, call in enumerate(calls)]
    if len(set(thoughts)) > 1:
        raise UsageError(f"{where} has two different reasonings. Keep one of {', '.join(REASONING_KEYS)}.")
    if thoughts:
        message["reasoning_content"] = thoughts[0]
    if turn.get("weight", 1) not in (0, 1):
        raise UsageError(f"{where} has the weight {turn['weight']!r}. It may be 0 (not trained) or 1.")
    if role == "assistant" and turn.get("weight") == 0:
        message["weight"] = 0
    return message | {key: value for key, value in turn.items() if key not in KNOWN_KEYS}


def _as_content(content: Any, where: str) -> str:
    if not isinstance(content, list):
        return as_text(content, "content", where, strip=False)
    texts = []
    for part in content:
        if isinstance(part, dict) and (part.get("type") or "text") not in ("text", "input_text", "output_text"):
            raise UsageError(
                f"{where} has a part of type {part['type']!r}, but only text can be read here. For images, see "
                "vision_language.py, which takes their paths in `images` and <image> in the text."
            )
        texts.append(as_text(part.get("text", part) if isinstance(part, dict) else part, "content", where, strip=False))
    return "".join(texts)


def _as_call(call: Any, spare_id: str, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"{where} has a tool call without a name.")
    arguments = _parsed(function.get("arguments") or function.get("parameters") or {}, "tool call's arguments", where)
    if not isinstance(arguments, dict):
        raise UsageError(f"{where}: a tool call's arguments should be an object, but are {str(arguments)[:60]}.")
    named = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id") or spare_id, "type": "function", "function": named}


def _parsed(value: Any, name: str, where: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UsageError(f"{where}: the {name} is not valid JSON: {value[:60]!r}.") from None
