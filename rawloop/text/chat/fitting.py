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


def prompt_room(max_length: int, rest: int) -> int:
    """Return how many tokens a prompt may keep beside the `rest` of its row.

    The prompt gives way first, down to a quarter of the row. Only then does an ending lose its end.
    """
    return max(max_length - rest, max_length // 4)


def fit_messages(messages: Messages, extras: Extras, template: ChatTemplate, room: int) -> Messages:
    """Drop the oldest exchanges, and then the middle of the longest messages. What is left may still exceed `room`."""

    def excess(turns: Messages) -> int:
        return len(template.control.tokens(template.render(turns, extras, ask=True))) - room

    system = messages[: opening(messages)]
    is_user = [message["role"] == "user" for message in messages]
    exchanges = [at for at in range(len(system) + 1, len(messages)) if is_user[at] and not is_user[at - 1]]
    starts = [len(system), *exchanges]
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: excess(system + messages[at:]) <= 0)
    messages = fitted = system + messages[starts[first] :]
    if (over := excess(messages)) <= 0:
        return messages
    ends = [template.control.encode(message["content"])[1] for message in messages]
    sizes, to_remove, most = [*map(len, ends)], 0, FEWEST_KEPT + 1
    while over > 0 and most > FEWEST_KEPT:
        to_remove += over + GAP_TOKENS
        most = _most_kept(sizes, to_remove, FEWEST_KEPT)
        fitted = [
            message | {"content": _without_middle(message["content"], its_ends, most)}
            for message, its_ends in zip(messages, ends, strict=True)
        ]
        over = excess(fitted)
    return fitted


def fit_tokens(prompt: list[int], room: int, truncate: str, special: Container[int]) -> list[int]:
    """Shorten a plain prompt as `Encoding.truncate` says. With "end" it stays whole, and the row loses its end.

    With "middle", the longest runs between `special` tokens lose theirs, so a prompt that was formatted beforehand
    keeps its frame. It may then still exceed `room`.
    """
    if len(prompt) <= room or truncate == "end":
        return prompt
    if truncate != "middle":
        return prompt[-room:] if truncate == "start" else prompt[:room]
    runs = [(is_special, [*run]) for is_special, run in groupby(prompt, special.__contains__)]
    sizes = [len(run) for is_special, run in runs if not is_special]
    most = _most_kept(sizes, len(prompt) - room, FEWEST_KEPT if len(sizes) > 1 else 1)
    head, tail, kept = most // 2, most - most // 2, []
    for is_special, run in runs:
        kept += run if is_special or len(run) <= most else run[:head] + run[-tail:]
    return kept


def both_ends(text: str, max_length: int) -> str:
    """Return a text without the middle that is sure to be lost, so that a huge one is never tokenised."""
    (start,), (end,) = (within_reach([text], max_length, side) for side in ("right", "left"))
    return text if len(text) <= len(start) + len(end) else start + GAP + end


def _most_kept(sizes: Sequence[int], excess: int, fewest: int) -> int:
    """Return the largest size, from `fewest` up, such that cutting all to it saves `excess`."""

    def saves_too_little(most: int) -> bool:
        return sum(max(size - most, 0) for size in sizes) < excess

    too_large = bisect_left(range(max(sizes, default=0) + 1), True, key=saves_too_little)
    return max(too_large - 1, fewest)


def _without_middle(text: str, ends: list[int], most: int) -> str:
    if len(ends) <= most + GAP_TOKENS:
        return text
    start, end = text[: ends[most // 2 - 1]], text[ends[most // 2 - most - 1] :]
    # Half a word is dropped too, unless the script has no spaces.
    return re.sub(r"\s+\S{0,20}\Z", "", start) + GAP + re.sub(r"\A\S{0,20}\s+", "", end)
