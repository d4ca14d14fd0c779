"""Shorten a prompt that is too long, keeping its frame and its question."""

import re
from bisect import bisect_left
from collections.abc import Container, Sequence
from itertools import groupby

from rawloop.data.long_texts import within_reach
from rawloop.text.chat.messages import Extras, Messages, opening
from rawloop.text.chat.template import ChatTemplate

FEWEST_KEPT = 32  # tokens of a message; less would seldom hold its question
GAP, GAP_TOKENS = " ... ", 3


def fit_messages(messages: Messages, extras: Extras, template: ChatTemplate, room: int) -> Messages:
    """Drop the oldest exchanges, and then the middle of the longest messages. What is left may still exceed `room`."""

    def excess(turns: Messages) -> int:
        return len(template.control.tokens(template.render(turns, extras, ask=True))) - room

    frame = messages[: opening(messages)]
    roles = [message["role"] for message in messages]
    starts = [len(frame), *(at for at in range(len(frame) + 1, len(roles)) if roles[at] == "user" != roles[at - 1])]
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: excess(frame + messages[at:]) <= 0)
    messages = fitted = frame + messages[starts[first] :]
    if (over := excess(messages)) <= 0:
        return messages
    ends = [template.control.encode(message["content"])[1] for message in messages]
    sizes, taken, most = [*map(len, ends)], 0, FEWEST_KEPT + 1
    while over > 0 and most > FEWEST_KEPT:
        most = _most_kept(sizes, taken := taken + over + GAP_TOKENS, FEWEST_KEPT)
        fitted = [
            message | {"content": _without_middle(message["content"], its_ends, most)}
            for message, its_ends in zip(messages, ends, strict=True)
        ]
        over = excess(fitted)
    return fitted


def fit_tokens(tokens: list[int], special: Container[int], room: int) -> list[int]:
    """The same for text, which may be formatted beforehand: the longest runs between special tokens lose the middle."""
    if len(tokens) <= room:
        return tokens
    runs = [(is_special, [*run]) for is_special, run in groupby(tokens, special.__contains__)]
    sizes = [len(run) for is_special, run in runs if not is_special]
    most = _most_kept(sizes, len(tokens) - room, FEWEST_KEPT if len(sizes) > 1 else 1)
    kept = (
        run if is_frame or len(run) <= most else run[: most // 2] + run[most // 2 - most :] for is_frame, run in runs
    )
    return [token for run in kept for token in run]


def both_ends(text: str, max_length: int) -> str:
    """Return a text without the middle that is sure to be lost, so that a huge one is never tokenised."""
    (start,), (end,) = (within_reach([text], max_length, side) for side in ("right", "left"))
    return text if len(text) <= len(start) + len(end) else start + GAP + end


def _most_kept(sizes: Sequence[int], excess: int, fewest: int) -> int:
    """Return the largest size, from `fewest` up, such that cutting all to it saves `excess`."""
    limits = range(max(sizes, default=0) + 1)
    return max(bisect_left(limits, True, key=lambda most: sum(max(n - most, 0) for n in sizes) < excess) - 1, fewest)


def _without_middle(text: str, ends: list[int], most: int) -> str:
    if len(ends) <= most + GAP_TOKENS:
        return text
    start, end = text[: ends[most // 2 - 1]], text[ends[most // 2 - most - 1] :]
    # Half a word is dropped too, unless the script has no spaces.
    return re.sub(r"\s+\S{0,20}\Z", "", start) + GAP + re.sub(r"\A\S{0,20}\s+", "", end)
