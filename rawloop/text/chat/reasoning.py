"""Tell a reply's reasoning from what it says after that, in the tags of any chat template."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rawloop.errors import UsageError
from rawloop.text.chat.template import ASK, REPLY, ChatTemplate, shared_text

Tags = Sequence[tuple[str, str]]  # the texts that open and close a thought
# A model may write these although its template never does. They also serve where the template is not known.
USUAL_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),  # before a call
)
THOUGHT = "Zqthought"


class ReplyText(str):
    """A reply as the model wrote it. It also records what it `says`, which only its prompt and template can tell."""

    says: str


def read_reply(text: str, prompt: str, tags: Tags) -> ReplyText:
    """Return the reply to a prompt, which may end by opening a thought."""
    opened = re.search(rf"({'|'.join(re.escape(opening) for opening, _ in tags)})(thought)?\s*\Z", prompt[-200:])
    reply = ReplyText(text)
    reply.says = _after_thoughts(opened[0] + text if opened else text, tags)
    return reply


def without_reasoning(reply: str) -> str:
    """Return what follows a reply's last thought. That is nothing if the reply ends inside one."""
    return reply.says if isinstance(reply, ReplyText) else _after_thoughts(reply, USUAL_TAGS)


def _after_thoughts(text: str, tags: Tags) -> str:
    for _, closing in tags:
        text = text.rpartition(closing)[2]
    return "" if any(opening in text for opening, _ in tags) else text


def tags_of(tokenizer: Any) -> Tags:
    """Return the usual tags, and those of the tokenizer's chat template."""
    return _tags(tokenizer, str(tokenizer.chat_template)) if tokenizer.chat_template else USUAL_TAGS


@lru_cache(maxsize=4)
def _tags(tokenizer: Any, source: str) -> Tags:
    # Some templates only open a thought, or only cut one out of a past reply, so no rendering shows both tags.
    names = re.findall(r"</?([\w:]*(?:think|thought|reason)\w*)>", source)
    named = [(f"<{name}>", f"</{name}>") for name in names]
    return [*dict.fromkeys([*USUAL_TAGS, *named, *_written_tags(ChatTemplate(tokenizer))])]


@lru_cache(maxsize=4)
def writes_thoughts(template: ChatTemplate) -> bool:
    """Whether the template takes a reply's reasoning apart from its content."""
    return "reasoning_content" in template.source or bool(_written_tags(template))


def _written_tags(template: ChatTemplate) -> Tags:
    """Return what the template writes around a made-up thought, if it writes one."""
    with suppress(UsageError):
        thinking = {"enable_thinking": True}
        text = template.render([ASK, REPLY | {"reasoning_content": THOUGHT}], thinking)
        if found := re.match(rf"(.*){THOUGHT}\s*(\S.*?)\s*{REPLY['content']}", text, re.DOTALL):
            before, closing = found[1].rstrip(), found[2]
            # The opening is all that follows the generation prompt, or else the tag that ends that prompt.
            start = len(shared_text(before, template.render([ASK], thinking, ask=True)))
            opening = before[start:].strip() or before[max(map(before.rfind, "<[\n◁")) :].strip()
            return [(opening, closing)]
    return []
