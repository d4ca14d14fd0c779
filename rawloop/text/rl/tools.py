"""Python functions as a model's tools: describe them, and find their calls in a reply."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rawloop.errors import UsageError
from rawloop.text.chat.reasoning import without_reasoning
from rawloop.text.chat.render import render_turn
from rawloop.text.chat.template import ASK, CALL, FUNCTION, ChatTemplate

Tool = Callable[..., Any]
Call = dict[str, Any] | str  # a tool's `name` and its `arguments`, or else what is wrong with the call
ROW = "row"  # a parameter of this name gets the episode's row, and is hidden from the model
OPEN, CLOSE, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
ADVICE = "Give one in the format of Qwen or of Llama 3.1 with --chat_template."


def describe(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """Return each tool's JSON schema, made from its type hints and its docstring."""
    names = [getattr(tool, "__name__", "") for tool in tools]
    for tool, name in zip(tools, names, strict=True):
        if not inspect.isroutine(tool) or names.count(name) > 1:
            raise UsageError(f"The tool {name or tool!r} must be a function with a name of its own.")
    return [*map(_schema, tools)]


def _schema(tool: Tool) -> dict[str, Any]:
    shown: Any = wraps(tool)(lambda: None)
    signature = inspect.signature(tool)
    shown.__signature__ = signature.replace(parameters=[p for name, p in signature.parameters.items() if name != ROW])
    shown.__annotations__ = {name: hint for name, hint in tool.__annotations__.items() if name != ROW}
    try:
        return get_json_schema(shown)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UsageError(f"The tool {tool.__name__} needs type hints, and a docstring with Args: {error}") from None


def call_reader(template: ChatTemplate, schemas: list[dict[str, Any]]) -> Callable[[str], list[Call]]:
    """Return the function that finds the calls in a reply: the one that can read what the template itself writes."""
    asked = template.render([ASK], {"tools": schemas}, ask=True)
    if not template.writes_calls or not all(schema["function"]["name"] in asked for schema in schemas):
        raise UsageError(f"The chat template cannot show tools to the model. {ADVICE}")
    turn = render_turn([ASK, CALL], template, {"tools": schemas})
    written = template.tokenizer.decode(turn.tokens[turn.reply][:-1])
    for reader in (_tagged_calls, _bare_call):
        if reader(written) == [FUNCTION]:
            return reader
    raise UsageError(f"The chat template writes a call as {written[-120:]!r}, which cannot be read back. {ADVICE}")


def _tagged_calls(reply: str) -> list[Call]:
    """Qwen's and Hermes's: any number of JSON objects, each between tags."""
    return [_parsed(text.partition(CLOSE)[0]) for text in without_reasoning(reply).split(OPEN)[1:]]


def _bare_call(reply: str) -> list[Call]:
    """Llama's: the whole reply is one JSON object."""
    text = without_reasoning(reply).strip()
    is_call = text.startswith(PYTHON_TAG) or (text.startswith("{") and re.search(r'"(name|parameters)"\s*:', text))
    return [_parsed(text.removeprefix(PYTHON_TAG))] if is_call else []


def _parsed(text: str) -> Call:
    try:
        call = json.loads(text)
        json.dumps(call, ensure_ascii=False).encode()  # JSON can spell half a character, which no file could hold
    except (ValueError, RecursionError):
        return "the call is not valid JSON."
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return "the call has no name."
    arguments = call.get("arguments", call.get("parameters", {}))
    return (
        {"name": call["name"], "arguments": arguments}
        if isinstance(arguments, dict)
        else "the call's arguments must be an object."
    )
