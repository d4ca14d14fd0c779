"""Render conversations with any chat template, and learn its habits from a few made-up ones."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any

from jinja2 import TemplateError

from rawloop.errors import UsageError
from rawloop.text.chat.control import control_strings
from rawloop.text.chat.messages import PICTURE, REASONING_KEYS, Extras, Messages
from rawloop.trees import shared_start

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
PLAIN_IMAGE_TEMPLATE = PLAIN_TEMPLATE.replace(
    " + message['content'] }}",
    " }}{% for part in message['content'] %}{{ part['text'] if part['type'] == 'text' else '<image>\\n' }}{% endfor %}",
)
DEFAULT_DATE = "2026-01-01"
SYSTEM, ASK, REPLY, RESULT = (
    {"role": role, "content": f"Zq{role}"} for role in ("system", "user", "assistant", "tool")
)
RESULT = RESULT | {"name": "zqname", "tool_call_id": "c00000000"}


def calling(names: Sequence[str], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a made-up reply that calls each of these tools."""
    functions = ({"name": name, "arguments": arguments} for name in names)
    calls = [{"id": f"c{at:08}", "type": "function", "function": function} for at, function in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


CALL = calling(["zqname"], {"zqkey": "zqvalue"})


def shared_text(first: str, second: str) -> str:
    """Return the start that two texts share, without half a tag: `<think>` and `<tool_call>` do not share their `<`."""
    return re.sub(r"<[^<>\s]*\Z", "", first[: shared_start(first, second)])


class ChatTemplate:
    """The template of a tokenizer or, if one is given, of a processor. It always prints the same `date`."""

    def __init__(self, tokenizer: Any, processor: Any = None, *, date: str = DEFAULT_DATE) -> None:
        self.tokenizer, self.owner, self.date = tokenizer, processor or tokenizer, datetime.fromisoformat(date)
        self.control = control_strings(tokenizer)
        self.source = str(self.owner.chat_template)
        # Templates disagree on the form of a message. Some want their content as a list of parts.
        self.parts = False
        self.text_roles: list[str] = []
        self.call_form: tuple[bool, str | None] = False, ""
        self.stops: list[int] = []  # kept here by `stop_tokens`
        self._asked: tuple[Any, str] = None, ""
        takes_text = REPLY["content"] in self._try([ASK, REPLY])
        if takes_text:  # many that take both forms take parts only from the user and the assistant
            self.text_roles = ["tool", "system"] if SYSTEM["content"] in self._try([SYSTEM, ASK]) else ["tool"]
        self.parts = processor is not None or not takes_text
        if self.parts and takes_text:  # one that knows no parts refuses them, or prints the list itself
            plain = self._try([ASK, REPLY])
            self.parts = REPLY["content"] in plain and not re.search(r"['\"]type['\"]: ['\"]text", plain)
        # Some want a call's arguments as JSON text, and some look for a call only where the content is null.
        for self.call_form in product((False, True), ("", None)):
            if "zqvalue" in (text := self._try([ASK, CALL])) and "{'zqkey'" not in text:
                self.writes_calls = True
                break
        else:
            self.call_form, self.writes_calls = (False, ""), False

    def render(self, messages: Messages, extras: Extras | None = None, *, ask: bool = False) -> str:
        """Return the conversation's text; with `ask`, followed by the generation prompt."""
        extras = extras or {}
        if ask and (asked := self._asked)[0] == (messages, extras):  # both answers of a pair have the same prompt
            return asked[1]
        try:
            text = self.owner.apply_chat_template(
                [self._in_its_form(message) for message in messages],
                tokenize=False,
                add_generation_prompt=ask,
                chat_template=self._with_fixed_date(extras.get("tools")) if "strftime_now" in self.source else None,
                **{name: value for name, value in extras.items() if name == "tools" or name in self.source},
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            start = messages[0]["content"][:60] if messages else ""
            raise UsageError(f"The chat template refuses the conversation that starts {start!r}: {error}") from None
        if ask:
            self._asked = ([*messages], extras), text
        return text

    def is_special(self, token: int) -> bool:
        return bool(self._added.get(token, "").strip())

    @cached_property
    def _added(self) -> dict[int, str]:
        return {number: token.content for number, token in self.tokenizer.added_tokens_decoder.items()}

    @cached_property
    def after_last_turn(self) -> str:
        """What follows the last reply's stop token only because the conversation ends there, such as Phi-3's EOS."""
        last, earlier = (self._after_reply([ASK, REPLY, *more]) for more in ([], [ASK]))
        (tokens, ends), (other, _) = self.control.encode(last), self.control.encode(earlier)
        shared = [at for at in range(shared_start(tokens, other)) if self.is_special(tokens[at])]
        return last[ends[shared[-1]] :] if shared else ""

    @cached_property
    def next_turns(self) -> tuple[str, str] | None:
        """For a template that closes no reply, as GLM's: the tokens that open the user's and a tool's next turn."""
        if any(map(self.is_special, self.control.encode(self._after_reply([ASK, REPLY]))[0])):
            return None
        user = self._first_token(self._after_reply([ASK, REPLY, ASK]))
        call, with_result = (self._try([ASK, CALL, *more]).rpartition("zqvalue")[2] for more in ([], [RESULT]))
        tool = self._first_token(with_result.removeprefix(call))
        if not user:
            raise UsageError(
                "The chat template does not end a reply with a special token, so the model could not learn to stop. "
                "Give another with --chat_template."
            )
        return user, tool or user

    def _with_fixed_date(self, tools: Any) -> str:
        """Return the template with a `strftime_now` of its own in front, which hides the one that reads the clock."""
        named = self.owner.chat_template
        source = named if isinstance(named, str) else named["tool_use" if tools and "tool_use" in named else "default"]
        values = {f"%{code}": self.date.strftime(f"%{code}") for code in "aAbBdDeFHIjmMpSTyYzZ"}
        values |= {"%-d": str(self.date.day), "%-m": str(self.date.month)}
        filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
        return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}\n" + source

    def _first_token(self, text: str) -> str:
        """Return the text up to and with its first token that is not white space, if that is a special one."""
        tokens, ends = self.control.encode(text)
        token, end = next(
            ((token, end) for token, end in zip(tokens, ends, strict=True) if text[:end].strip()), (-1, 0)
        )
        return text[:end] if self.is_special(token) else ""

    def _after_reply(self, messages: Messages) -> str:
        return self.render(messages).rpartition(REPLY["content"])[2]

    def _try(self, messages: Messages) -> str:
        """A template that refuses a made-up form just does not take that form."""
        try:
            return self.render(messages)
        except UsageError:
            return ""

    def _in_its_form(self, message: dict[str, Any]) -> dict[str, Any]:
        turn = {key: value for key, value in message.items() if key not in ("weight", "images")}
        if "reasoning_content" in turn:
            turn |= dict.fromkeys(REASONING_KEYS, turn["reasoning_content"])
        text = PICTURE * message.get("images", 0) + turn["content"]  # `images` counts the pictures that begin the turn
        if self.parts and not (turn["role"] in self.text_roles and PICTURE not in text):
            pieces = filter(None, re.split(f"({PICTURE})", text))
            parts = [{"type": "image"} if piece == PICTURE else {"type": "text", "text": piece} for piece in pieces]
            turn["content"] = parts if turn["content"] else [*parts, {"type": "text", "text": ""}]
        elif PICTURE in text:
            turn["content"] = text.replace(PICTURE, str(getattr(self.owner, "image_token", "<image>")))
        if "tool_calls" in turn:
            as_json, blank = self.call_form
            turn["content"] = turn["content"] if message["content"] else blank
            if as_json:
                turn["tool_calls"] = [call | {"function": _with_json(call["function"])} for call in turn["tool_calls"]]
        return turn


def _with_json(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
