"""Character spans in the forms that data sets use, and the span F1 of SemEval-2021 task 5."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rawloop.errors import UsageError

Range = tuple[int, int]  # the end is not included
SCORED_RANGE = re.compile(r"\(\s*(\d+)\s*,\s*(\d+)\s*\)['\"]?\s*:\s*([-+.\deE]+)")
FORMS = "offsets [3, 4, 5], ranges [[3, 6]], or scored ranges [[3, 6, 0.9]] or {(3, 6): 0.9}"


def parse_spans(value: Any, length: int, threshold: float, where: str) -> list[Range]:
    """Return the marked ranges of a text of `length` characters, merged and in order."""
    try:
        ranges = [(start, end) for start, end, score in map(_scored, _as_list(value)) if score >= threshold]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UsageError(f"{where}: cannot read the spans {str(value)[:60]!r}. Expected {FORMS}.") from None
    for start, end in ranges:
        if not 0 <= start <= end <= length:
            raise UsageError(f"{where}: the span {start}-{end} does not lie within the text's {length} characters.")
    return merge(ranges)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = json.dumps(value)
    if isinstance(value, str):  # a printed Python list or dict, which is matched and never evaluated
        if value.lstrip().startswith("{"):
            if SCORED_RANGE.sub("", value).strip("{}, \n'\""):
                raise ValueError(value)
            return [[int(start), int(end), float(score)] for start, end, score in SCORED_RANGE.findall(value)]
        value = json.loads(value.translate(str.maketrans("()'", '[]"')).strip() or "[]")
    if not isinstance(value, list | None):
        raise TypeError(value)
    return value or []


def _scored(item: Any) -> tuple[int, int, float]:
    if isinstance(item, dict):
        item = [item["start"], item["end"], item.get("score", 1.0)]
    elif isinstance(item, int):  # one character's offset
        item = [item, item + 1]
    start, end, score = [*item, 1.0] if len(item) == 2 else item
    if int(start) != start or int(end) != end:
        raise ValueError(item)
    return int(start), int(end), float(score)


def merge(ranges: Iterable[Range], text: str | None = None) -> list[Range]:
    """Join ranges that touch; given the text, also those with only white space between them."""
    merged: list[Range] = []
    for start, end in sorted(ranges):
        if merged and (start <= merged[-1][1] or (text is not None and text[merged[-1][1] : start].isspace())):
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def span_f1(predicted: Sequence[Range], gold: Sequence[Range]) -> float:
    """F1 between two sets of character offsets. It is 1 if both are empty."""
    ours, theirs = ({at for start, end in ranges for at in range(start, end)} for ranges in (predicted, gold))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours or theirs else 1.0
