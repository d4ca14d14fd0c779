"""Call the user's reward function on sampled replies, and sum up what it gave."""

import json
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from rawloop.data.cache import WHERE, Rows
from rawloop.distributed import gather_in_order
from rawloop.errors import UsageError
from rawloop.text.answers import read_answer, right_answer

FIGURES = ("reward", "length", "cut")
NO_GRADIENT = (  # why a run of GRPO may learn nothing, for `Log`
    "In every group all replies got the same reward, so none was better than another. Read samples.jsonl: the reward "
    "may not find the answer, --max_new_tokens may cut it off, or the task may be too hard or too easy for this model."
)
Reward = Callable[[str, dict[str, Any]], Any]


class RewardError(UsageError):
    """The reward function failed. The message names the row and the reply, and has the function's own traceback."""


def fields(data: Rows, row: int) -> dict[str, Any]:
    """Return a row as it stands in the file."""
    return json.loads(data["fields"][row])


def try_reward(reward: Reward, *splits: Rows | None) -> None:
    """Call the reward once, so that a mistake shows before the model loads.

    If it turns out to ask for the row's `right_answer`, every row must have one.
    """
    present, before = [rows for rows in splits if rows], read_answer.cache_info()
    _reward_of("", reward, present[0], 0)
    if read_answer.cache_info() != before:
        for rows in present:
            for row in range(len(rows)):
                _reward_of("", lambda _, fields: bool(right_answer(fields)), rows, row)


def scored(
    replies: list[list[int]], reward: Reward, data: Rows, row: int, tokenizer: Any, stops: Any
) -> list[dict[str, Any]]:
    """Return each reply to a row's prompt with its text, its `reward`, its `length` and whether it was `cut` short."""
    prompt = tokenizer.decode(data["input_ids"][row].tolist())
    group: list[dict[str, Any]] = []
    for tokens in replies:
        is_cut = tokens[-1] not in (stops or ())
        text = tokenizer.decode(tokens[: len(tokens) - 1 + is_cut])  # tags such as <think> may be special tokens
        figures = {"reward": _reward_of(text, reward, data, row), "length": len(tokens), "cut": is_cut}
        group.append({"prompt": prompt, "text": text, **figures, "tokens": tokens})
    return group


def scored_groups(
    drawn: Mapping[int, list[list[int]]], reward: Reward, data: Rows, rows: Sequence[int], tokenizer: Any, stops: Any
) -> list[list[dict[str, Any]]]:
    """Return a `scored` group for each of `rows`, or raise any rank's `RewardError`. Every rank must call it.

    `drawn` has the replies that this rank sampled, by their place in `rows`.
    """
    groups: dict[int, Any] = {}
    for place, replies in drawn.items():
        try:
            groups[place] = scored(replies, reward, data, rows[place], tokenizer, stops)
        except RewardError as error:
            groups[place] = error
            break
    gathered = gather_in_order(groups)
    if errors := [group for group in gathered if isinstance(group, RewardError)]:
        raise errors[0]
    return gathered


def _reward_of(reply: str, reward: Reward, data: Rows, row: int) -> float:
    try:
        value = reward(reply, fields(data, row))
    except UsageError as error:
        raise RewardError(f"{data[WHERE][row]}: {error}") from None
    except (Exception, SystemExit) as error:  # code in a reply may call exit()
        own_frames = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        fault = f"failed on the reply {reply[:400]!r}.\n{''.join(own_frames).rstrip()}"
        raise RewardError(f"{data[WHERE][row]}: the reward function {fault}") from None
    value = (
        value.item() if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1 else value
    )
    if not isinstance(value, Real) or not math.isfinite(value):
        fault = f"must be a finite number, but is {value!r} for the reply {reply[:80]!r}."
        raise RewardError(f"{data[WHERE][row]}: the reward {fault}")
    return float(value)


def totals(groups: list[list[dict[str, Any]]]) -> dict[str, Any]:
    """Return, for `Log.add`, the sums over these groups' replies."""
    replies = [reply for group in groups for reply in group]
    return {"targets": len(replies), "rows": len(groups)} | {name: sum(r[name] for r in replies) for name in FIGURES}


def shown(replies: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return scored replies in the form that the log and the predictions take."""
    return [{name: value for name, value in reply.items() if name != "tokens"} for reply in replies]


def score(replies: list[dict[str, Any]]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and predictions, given one scored reply for each evaluation row."""
    return {f"eval_{name}": sum(reply[name] for reply in replies) / len(replies) for name in FIGURES}, shown(replies)
