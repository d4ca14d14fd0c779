"""Call the user's reward function on sampled replies, and sum up what it gave."""

import json
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from rawloop.data.cache import Rows
from rawloop.errors import UsageError

FIGURES = ("reward", "length", "cut")


def fields(data: Rows, row: int) -> dict[str, Any]:
    """Return a row as it stands in the file."""
    return json.loads(data["fields"][row])


def scored(
    replies: list[list[int]],
    reward: Callable[[str, dict[str, Any]], float],
    data: Rows,
    row: int,
    tokenizer: Any,
    stops: Any,
) -> list[dict[str, Any]]:
    """Return each reply to a row's prompt with its text, its `reward`, its `length` and whether it was `cut` short."""
    prompt = tokenizer.decode(data["input_ids"][row].tolist())
    group: list[dict[str, Any]] = []
    for tokens in replies:
        is_cut = tokens[-1] not in (stops or ())
        text = tokenizer.decode(tokens[: len(tokens) - 1 + is_cut], skip_special_tokens=True)
        if not isinstance(value := reward(text, fields(data, row)), Real | np.bool_) or not math.isfinite(value):
            raise UsageError(f"The reward must be a finite number, but is {value!r} for the reply {text[:80]!r}.")
        figures = {"reward": float(value), "length": len(tokens), "cut": is_cut}
        group.append({"prompt": prompt, "text": text, **figures, "tokens": tokens})
    return group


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
