"""Labels as names or numbers, their class numbers, and F1."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rawloop.data.columns import loosely
from rawloop.data.prepare import as_text
from rawloop.errors import UsageError, say, suggest

NO_LABEL = ("-1", "n/a", "na", "nan", "null", "?", "-")
MAX_LISTED = 100


def as_label(value: Any, where: str) -> str:
    """Return a label as text, the same for 1, 1.0 and "1". It is empty if the row has none."""
    text = str(value).lower() if isinstance(value, bool) else as_text(value, "label", where)
    if re.fullmatch(r"-?\d+\.0*", text):
        return text.partition(".")[0]
    if re.fullmatch(r"-?\d*\.\d+", text):
        raise UsageError(f"{where}: the label {text} is a score, not a class. Choose a column of classes.")
    return text.lower() if text.lower() in ("true", "false") else text


def class_number(label: str, names: Sequence[str], where: str, *, any_case: bool = False) -> int:
    """A label is one of the names or, where those are not themselves numbers, a position among them."""
    if label in names:
        return names.index(label)
    if any_case and len(alike := [at for at, name in enumerate(names) if name.casefold() == label.casefold()]) == 1:
        return alike[0]
    if label.isdecimal() and int(label) < len(names) and not any(name.isdecimal() for name in names):
        return int(label)
    known = ", ".join(names[:20])
    advice = (
        "If it means that there is no label, see --drop_labels."
        if label.casefold() in NO_LABEL
        else "See --label_names."
    )
    raise UsageError(f"{where}: the label {label!r} is not one of {known}.{suggest(label, names)} {advice}")


def own_names(config: Any) -> list[str]:
    """Return the classes of a model that already has a head, and otherwise none."""
    saved = [str(name) for _, name in sorted((getattr(config, "id2label", None) or {}).items())]
    return saved if saved and saved[0] != "LABEL_0" else []


def choose_names(given: Sequence[str], config: Any, by_dataset: Sequence[set[str]]) -> list[str]:
    """Return the class names: those given, else the model's own if they cover the data, else the data's, sorted."""
    saved, found = own_names(config), set[str]().union(*by_dataset)
    if not (given or saved) and len({all(map(str.isdecimal, labels)) for labels in by_dataset}) > 1:
        say("warning: some datasets' labels are numbers and others' names. --label_names says which number is which.")
    numbered = [] if any(name.isdecimal() for name in saved) else map(str, range(len(saved)))
    if given:
        names = list(given)
    elif saved and {label.casefold() for label in found} <= {*map(str.casefold, saved), *numbered}:
        names = saved
    elif all(re.fullmatch(r"-?\d+", label) for label in found):
        names = sorted(found, key=int)
    else:
        names = sorted(found, key=lambda label: (label != "O", label))  # class 0 is "outside" when tagging
    if len(set(names)) < max(len(names), 2):
        raise UsageError(f"There must be two or more distinct classes, but there are {names}. See --label_names.")
    return names


def report_classes(names: Sequence[str], labels: np.ndarray, *, from_data: bool) -> None:
    """List the classes with their counts, and warn of any that the data may not mean as a class of its own."""
    counts = np.bincount(labels, minlength=len(names))
    more = f", and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    listed = ", ".join(f"{name!r} {count:,}" for name, count in zip(names[:MAX_LISTED], counts, strict=False))
    say(f"classes: {listed}{more}")
    if not from_data:
        return
    if doubtful := [name for name in names if name.casefold() in NO_LABEL]:
        flag = f"--drop_labels={shlex.quote(','.join(doubtful))}"
        say(f"warning: {' or '.join(map(repr, doubtful))} often means no label, but is a class here. {flag} drops it.")
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(loosely(name).strip("_.,;:!'\"") if re.search(r"[^\W\d]", name) else name, []).append(name)
    for twins in [twins for twins in spellings.values() if len(twins) > 1][:MAX_LISTED]:
        say(f"warning: {', '.join(map(repr, twins))} are separate classes, but look like spellings of one.")


def f1_scores(predicted: Iterable[int], gold: Iterable[int]) -> dict[str, float]:
    """Return accuracy, F1 over all classes but 0 together, and the mean F1 of the classes that occur."""
    right: Counter[int] = Counter()
    mentions: Counter[int] = Counter()
    for ours, theirs in zip(predicted, gold, strict=True):
        right[theirs] += ours == theirs
        mentions.update((ours, theirs))
    return {
        "eval_accuracy": 2 * right.total() / mentions.total(),
        "eval_f1": 2 * (right.total() - right[0]) / max(mentions.total() - mentions[0], 1),
        "eval_macro_f1": sum(2 * right[label] / count for label, count in mentions.items()) / len(mentions),
    }
