"""Messages, tools and a template's options as data sets write them, brought to OpenAI's form."""

import json
from functools import lru_cache
from typing import Any

from rawloop.data.columns import loosely
from rawloop.data.prepare import as_list, as_text
from rawloop.data.records import is_filled
from rawloop.errors import UsageError

Messages = list[dict[str, Any]]
Extras = dict[str, Any]  # what a chat template gets besides the messages: `tools`, and options of its own
PICTURE = "\ufdd1"  # stands in a message's text where a picture does
ROLES = dict.fromkeys(("gpt", "bot", "model", "ai", "chatgpt"), "assistant") | {"human": "user"}
ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "tool_result"), "tool")
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
CALL_ROLES = ("function_call", "tool_call", "tool_calls")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read
# The fields by which trainers mark a reply that is only read, each with the value that says so.
UNTRAINED = dict.fromkeys(("weight", "loss", "loss_mask", "loss_weight", "train", "training"), 0) | {"masked": 1}
PICTURE_KEYS = ("image", "images")
KNOWN_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call"}
KNOWN_KEYS |= {*REASONING_KEYS, *UNTRAINED, *PICTURE_KEYS}
TRUTHS = {"true": True, "1": True, "false": False, "0": False}
# Arguments of `apply_chat_template` itself, which a row must not reach, and the names that rows are stored under.
RESERVED = {"chat_template", "conversation", "conversations", "messages", "chats", "texts", "add_generation_prompt"}
RESERVED |= {"continue_final_message", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"}


def as_messages(value: Any, where: str, *, sees: bool = False) -> Messages:
    """Return turns with a `role` and a text `content`, and where they have them `tool_calls`, `reasoning_content`,
    and a `weight` of 0 for a reply that is not trained. Any other field is passed on to the chat template.

    If the model `sees`, `pictures` has an entry for each `PICTURE` in the content: its source, or None.
    """
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UsageError(f"{where}: the messages should be a list of objects with a role and a content.")
    messages: Messages = []
    calls: list[dict[str, Any]] = []  # those that have no result yet
    for number, turn in enumerate(value, 1):
        message = _as_message(turn, f"{where}: message {number}", number, sees)
        before = messages[-1] if messages else {}
        goes_on = before.get("role") == "assistant" and before.get("weight") == message.get("weight")
        if goes_on and _written_role(turn) in CALL_ROLES:  # the model does not stop between its text and its calls
            message = messages.pop() | {"tool_calls": before.get("tool_calls", []) + message["tool_calls"]}
        if message["role"] == "tool" and calls:  # some templates name the tool above its result
            call = next((call for call in calls if call["id"] == message.get("tool_call_id")), calls[0])
            calls.remove(call)
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        calls = list(message.get("tool_calls", calls))
        messages.append(message)
    return messages


def role_of(turn: Any) -> str:
    role = _written_role(turn)
    return "assistant" if role in CALL_ROLES else ROLES.get(role, role)


def opening(messages: Messages) -> int:
    """Return how many system turns begin a conversation."""
    return next((at for at, turn in enumerate(messages) if turn["role"] not in ("system", "developer")), len(messages))


def as_extras(fields: dict[str, Any], where: str) -> Extras:
    """Return the tools and the template's options among a row's filled fields."""
    options = _parsed(fields.get("chat_template_kwargs", {}), "chat_template_kwargs", where)
    if not isinstance(options, dict):
        raise UsageError(f"{where}: chat_template_kwargs should be an object, but is {str(options)[:60]}.")
    options = {name: value for name, value in options.items() if is_filled(value)}
    if wrong := [name for name in options if name in RESERVED or name.startswith(("return_", "processor_"))]:
        raise UsageError(f"{where}: chat_template_kwargs may not set {wrong[0]}, which is no option of a template.")
    given = {"tools": fields.get("functions")} | fields
    for name in ("tools", "enable_thinking", "reasoning_effort"):
        if given.get(name) is not None and options.setdefault(name, given[name]) != given[name]:
            raise UsageError(f"{where}: the row and its chat_template_kwargs disagree about {name}. Keep one.")
    if "enable_thinking" in options:  # a table's cell holds it as text, which a template would take for true
        if (thinks := TRUTHS.get(str(options["enable_thinking"]).strip().lower())) is None:
            raise UsageError(f"{where}: enable_thinking should be true or false, not {options['enable_thinking']!r}.")
        options["enable_thinking"] = thinks
    tools = as_tools(options.pop("tools", None), where)
    return ({"tools": tools} if tools else {}) | options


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
    if (history := as_list(value, "history", where)) and isinstance(history[0], dict):
        return only_read(as_messages(history, f"{where}: history"))
    for pair in history:
        if not isinstance(pair, list) or len(pair) != 2:
            raise UsageError(f"{where}: the history should be a list of [question, answer] pairs.")
        question, answer = (as_text(text, "history", where, strip=False) for text in pair)
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer, "weight": 0}]
    return messages


def only_read(messages: Messages) -> Messages:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def _written_role(turn: Any) -> str:
    role = turn.get("role") or turn.get("from") if isinstance(turn, dict) else None
    return _spelt(role) if isinstance(role, str) else ""


@lru_cache(maxsize=64)
def _spelt(role: str) -> str:
    name = loosely(role).strip(".:")
    return name if name in (*USUAL_ROLES, *ROLES, *CALL_ROLES) else role.strip().lower()


def _as_message(turn: dict[str, Any], where: str, number: int, sees: bool) -> dict[str, Any]:
    role, content = role_of(turn), turn.get("content")
    is_plain = len(turn) == 2 and isinstance(content, str) and turn.get("role") in ("system", "user", "assistant")
    if is_plain:  # nearly every turn, so this is kept cheap
        return {"role": role, "content": as_text(content, "content", where, strip=False)}
    # Parquet gives every turn the fields of all the others, as nulls.
    turn = {key: value for key, value in turn.items() if value is not None}
    content, calls = turn.get("content", turn.get("value")), turn.get("tool_calls") or turn.get("function_call")
    if _written_role(turn) in CALL_ROLES:
        content, calls = "", calls or _parsed(content, "tool call", where) or [None]
    thoughts = [as_text(turn[key], key, where, strip=False) for key in REASONING_KEYS if turn.get(key)]
    if not role or (content is None and not calls and not thoughts):
        raise UsageError(f"{where} needs a role and a content, both as text.")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    beside = [turn[key] for key in PICTURE_KEYS if turn.get(key)]
    if beside:
        sources = beside[0] if isinstance(beside[0], list) else beside
        content = [
            *({"type": "image", "image": one} for one in sources),
            *(content if isinstance(content, list) else [content]),
        ]
    message: dict[str, Any] = {"role": role, **_as_content(content, where, sees)}
    if calls:
        calls = _parsed(calls, "tool call", where)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_as_call(call, f"c{number:05}{at:03}", where) for at, call in enumerate(calls)]
    if len(set(thoughts)) > 1:
        raise UsageError(f"{where} has two different reasonings. Keep one of {', '.join(REASONING_KEYS)}.")
    if thoughts:
        message["reasoning_content"] = thoughts[0]
    for key in UNTRAINED.keys() & turn.keys():
        if turn[key] not in (0, 1):
            raise UsageError(f"{where} has the {key} {turn[key]!r}. It may be 0 (false) or 1 (true).")
        if role == "assistant" and turn[key] == UNTRAINED[key]:
            message["weight"] = 0
    return message | {key: value for key, value in turn.items() if key not in KNOWN_KEYS}


def _as_content(content: Any, where: str, sees: bool) -> dict[str, Any]:
    if not isinstance(content, list):
        return {"content": as_text(content, "content", where, strip=False)}
    texts, pictures = [], []
    for part in content:
        part = (
            {key: value for key, value in part.items() if value is not None}
            if isinstance(part, dict)
            else {"text": part}
        )
        kind = part.get("type") or ("image" if "image" in part else "text")
        if kind in ("text", "input_text", "output_text"):
            text = next((part[key] for key in ("text", "value", "content") if key in part), part)
            texts.append(as_text(text, "content", where, strip=False))
        elif sees and kind in ("image", "image_url", "input_image"):
            texts.append(PICTURE)
            pictures.append(next(filter(None, map(part.get, ("image", "image_url", "url", "path", "value"))), None))
        else:
            hint = "" if sees else " For images, see vision_language.py."
            raise UsageError(f"{where} has a part of type {kind!r}, which this recipe cannot read.{hint}")
    return {"content": "".join(texts)} | ({"pictures": pictures} if pictures else {})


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
