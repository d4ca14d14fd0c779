"""Python functions as a model's tools: describe them, and find their calls in a reply."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial, wraps
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rawloop.errors import UsageError, say
from rawloop.text.chat.reasoning import without_reasoning
from rawloop.text.chat.render import stop_tokens, written_answer
from rawloop.text.chat.template import ASK, CALL, REPLY, ChatTemplate, calling

Tool = Callable[..., Any]
Call = dict[str, Any] | str  # a tool's `name` and its `arguments`, or else what is wrong with the call
Reader = Callable[[str], list[Call]]  # it gets what a reply says after its reasoning
ROW = "row"  # a parameter of this name gets the episode's row, and is hidden from the model
OPEN, CLOSE, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
MALFORMED = "the call is malformed."
# A reader is tried on these, as the arguments of a made-up tool. It must read the first.
TRIALS = {"word": "a", "digits": "007", "code": 'it\'s "a",\n\\n (b)', "integer": -7, "number": 0.5, "boolean": False}
TRIALS |= {"array": ["a", 1], "object": {"a": [True, 1]}}
TYPES = {name: {"type": "string" if isinstance(value, str) else name} for name, value in TRIALS.items()}
TRIED = {"function": {"name": "zqname", "parameters": {"properties": TYPES}}}
# A response template's rule for LFM2's calls, which are in Python. TRL's would leave the escapes in a string.
PYTHON_CALLS = {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"}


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


def call_reader(template: ChatTemplate, schemas: list[dict[str, Any]], own: Reader | None = None) -> Reader:
    """Return the function that finds a reply's calls: the recipe's `own`, or the one that reads the template's best."""
    asked = template.render([ASK], {"tools": schemas}, ask=True)
    if not all(schema["function"]["name"] in asked for schema in schemas):
        raise UsageError("The chat template cannot show tools to the model. Give another with --chat_template.")
    reader = own
    if template.writes_calls:
        reader = _best_reader(template.tokenizer, template.source, json.dumps(schemas), own)
    elif not own:
        raise UsageError("The chat template writes no calls. Give another with --chat_template, or give read_calls.")
    return lambda reply: _calls_in(without_reasoning(reply), reader)


@lru_cache(maxsize=4)
def _best_reader(tokenizer: Any, source: str, schemas: str, own: Reader | None) -> Any:
    """Every step asks again, so the choice is kept. The template's `source` is only a part of the key."""
    template, best, fewest = ChatTemplate(tokenizer), None, [*TRIALS]
    calls = {name: {"name": "zqname", "arguments": {name: value}} for name, value in TRIALS.items()}
    texts = {name: written_answer(calling(["zqname"], {name: value}), template)[1] for name, value in TRIALS.items()}
    for reader in [own] if own else _readers(template, [*json.loads(schemas), TRIED]):
        misread = [name for name in TRIALS if _calls_in(texts[name], reader) != [calls[name]]]
        if "word" not in misread and len(misread) < len(fewest):
            best, fewest = reader, misread
        if not fewest:
            return best
    if best is None:
        advice = "Mend read_calls." if own else 'Try pip install "rawloop[tools]", or give read_calls in the recipe.'
        raise UsageError(f"The chat template writes a call as {texts['word']!r}, which cannot be read back. {advice}")
    say(f"In this chat template's calls, such arguments as these are misread: {[TRIALS[name] for name in fewest]}")
    return best


def _readers(template: ChatTemplate, schemas: list[dict[str, Any]]) -> Iterator[Reader]:
    """Yield readers, the preferred first. Ours come before TRL's, so that installing it changes no run that worked."""
    parser = partial(_by_response_template, template, schemas)
    if declared := vars(template.tokenizer).get("response_template"):
        yield parser(declared)
    yield from (_tagged_calls, _bare_call, _addressed_call)
    yield parser({"start_anchor": "<|im_start|>assistant\n", "fields": {"tool_calls": PYTHON_CALLS}})
    with suppress(ImportError):
        from trl import chat_template_utils

        # TRL picks one only for a chat template's exact text. Trying them all also serves an edited template.
        for value in vars(chat_template_utils).values():
            if isinstance(value, dict) and "tool_calls" in value.get("fields", ()):
                yield parser(value)


def _by_response_template(template: ChatTemplate, schemas: list[dict[str, Any]], rules: dict[str, Any]) -> Reader:
    """Return a reader that uses transformers' parser, which gives each argument the type that its tool asks for."""
    stop = template.tokenizer.decode(stop_tokens(template)[-1:])
    tags = re.fullmatch(r"(<[^<>\s]+>?).*(<[^<>\s]+>)", written_answer(CALL, template)[1], re.DOTALL)

    def parsed(text: str) -> list[Call]:
        message = template.tokenizer.parse_response(text + stop, rules, prefix="", tools=schemas)
        return [call.get("function", call) for call in message.get("tool_calls", ())]

    def between_tags(opening: str, closing: str, text: str) -> list[Call]:
        """Given a whole reply, the parser would pass over a broken call, and accept one that is cut short."""
        calls: list[Call] = []
        for inside, is_closed, _ in (piece.rpartition(closing) for piece in text.split(opening)[1:]):
            calls += (is_closed and _calls_in(opening + inside + closing, parsed)) or [MALFORMED]
        return calls

    has_own_tags = tags and tags[1] not in "".join(written_answer(REPLY, template))
    return partial(between_tags, *tags.groups()) if tags and has_own_tags else parsed


def _calls_in(text: str, reader: Any) -> list[Call]:
    try:
        return [call if isinstance(call, str) else _checked(call) for call in reader(text)]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return [MALFORMED]


def _tagged_calls(reply: str) -> list[Call]:
    """Qwen2.5's and Hermes's: any number of JSON objects, each between tags."""
    return [_from_json(text.partition(CLOSE)[0]) for text in reply.split(OPEN)[1:]]


def _bare_call(reply: str) -> list[Call]:
    """Llama's: the whole reply is one JSON object."""
    text = reply.strip()
    is_call = text.startswith(PYTHON_TAG) or (text.startswith("{") and re.search(r'"(name|parameters)"\s*:', text))
    return [_from_json(text.removeprefix(PYTHON_TAG))] if is_call else []


def _addressed_call(reply: str) -> list[Call]:
    """gpt-oss's: a message to a tool, whose name may stand before or after the channel's. TRL reads only the first."""
    header, is_message, arguments = reply.partition("<|message|>")
    tool = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
    return [{"name": tool[1], "arguments": json.loads(arguments)}] if tool and is_message else []


def _from_json(text: str) -> Call:
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return "the call is not valid JSON."
    return call if isinstance(call, dict) else "the call has no name."


def _checked(call: dict[str, Any]) -> Call:
    json.dumps(call, ensure_ascii=False).encode()  # JSON can spell half a character, which no file could hold
    if not isinstance(call.get("name"), str):
        return "the call has no name."
    if not isinstance(arguments := call.get("arguments", call.get("parameters", {})), dict):
        return "the call's arguments must be an object."
    return {"name": call["name"], "arguments": arguments}
