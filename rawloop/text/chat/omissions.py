"""What a chat template leaves out of a conversation. Reasoning is counted; what the model must read is refused."""

import json
import re
from typing import Any

from rawloop.errors import UsageError
from rawloop.text.chat.messages import PICTURE, USUAL_ROLES, Extras, Messages
from rawloop.text.chat.template import ChatTemplate

OWN_KEYS = ("role", "content", "tool_calls", "reasoning_content", "weight", "images", "tool_call_id")
PROBE = "Zqprobe"
ADVICE = "Give another template with --chat_template"


def unknown_in(messages: Messages, template: ChatTemplate) -> set[str]:
    unknown = {key for turn in messages if turn["role"] != "tool" for key in turn} - {*OWN_KEYS}
    roles = {turn["role"] for turn in messages} - {*USUAL_ROLES}
    notes = {f"with the unknown role {role!r}, which is read but not trained" for role in roles}
    return notes | {f"with the unused message field {key!r}" for key in unknown if key not in template.source}


def check_calls(messages: Messages, template: ChatTemplate) -> None:
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls and not template.writes_calls:
        raise _no_calls(calls[0]["function"]["name"])


def check_extras(context: str, extras: Extras, template: ChatTemplate) -> None:
    for name, value in extras.items():
        if name == "tools":
            if not all(_shows(context, tool.get("function", {}).get("name", "")) for tool in value or ()):
                raise UsageError(f"The chat template leaves out a row's tools. {ADVICE}, or remove that field.")
        elif value and not re.search(rf"\b{re.escape(name)}\b", template.source):
            raise UsageError(
                f"The chat template does not read {name}, which a row or its chat_template_kwargs sets. {ADVICE}, "
                "or remove that field."
            )


def lost_from_context(messages: Messages, first: int, context: str, extras: Extras, template: ChatTemplate) -> set[str]:
    """Check the messages from `first` on against their rendering, and name what is missing."""
    lost = set()
    for at, message in enumerate(messages[first:], first):
        role, content = message["role"], message["content"]
        if _shows(context, content.rpartition("</think>")[2] if role == "assistant" else content):
            continue
        # Templates may shorten an exchange that is over, and they may reword a turn.
        is_over = role in ("assistant", "tool") and any(turn["role"] == "user" for turn in messages[at:])
        probed = [*messages[:at], message | {"content": PROBE}, *messages[at + 1 :]]
        if role == "assistant" or is_over:
            lost.add(f"whose {role} turn the chat template leaves out")
        elif PROBE not in template.render(probed, extras, ask=True):
            raise UsageError(f"The chat template leaves out the {role} turn that starts {content[:60]!r}. {ADVICE}.")
    return lost


def lost_from_reply(reply: dict[str, Any], text: str, start: int) -> set[str]:
    """Name what is missing from the rendering of a reply, which is `text` from `start` on."""
    for call in reply.get("tool_calls", ()):
        # Some templates write the tool's name before the point where the generation prompt ends.
        if not _shows(text[max(start - 100, 0) :], call["function"]["name"]):
            raise _no_calls(call["function"]["name"])
    inline, _, answer = reply["content"].rpartition("</think>")
    lost, written = set(), text[start:]
    if not (_shows(written, reply.get("reasoning_content", "")) and _shows(written, inline.replace("<think>", ""))):
        lost.add("reasoning")
    if not _shows(written, answer):
        lost.add("text beside a tool call" if "tool_calls" in reply else "reply")
    return {f"whose {what} the chat template leaves out" for what in lost}


def _no_calls(name: str) -> UsageError:
    return UsageError(
        f"The chat template has no way to write tool calls, so the call of {name} would be lost. Give a template "
        "with tools, by --chat_template."
    )


def _shows(text: str, content: str) -> bool:
    """Templates trim, indent and quote, so only the content's first line is sought."""
    line = content.strip().partition("\n")[0].partition(PICTURE)[0].strip()[:200]
    return line in text or any(json.dumps(line, ensure_ascii=escaped)[1:-1] in text for escaped in (False, True))
