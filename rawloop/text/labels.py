"""Labels as names or numbers, their class numbers, and F1."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rawloop.data.prepare import as_text
from rawloop.errors import UsageError, suggest


def as_label(value: Any, where: str) -> str:
    """Return a label as text, the same for 1, 1.0 and "1". It is empty if the row has none."""
    text = str(value).lower() if isinstance(value, bool) else as_text(value, "label", where)
    if re.fullmatch(r"-?\d+\.0*", text):
        return text.partition(".")[0]
    if re.fullmatch(r"-?\d*\.\d+", text):
        raise UsageError(f"{where}: the label {text} is a score, not a class. Choose a column of classes.")
    return text.lower() if text.lower() in ("true", "false") else text


def class_number(label: str, names: Sequence[str], where: str) -> int:
    """A label is one of the names or, where those are not themselves numbers, a position among them."""
    if label in names:
        return names.index(label)
    if label.isdecimal() and int(label) < len(names) and not any(name.isdecimal() for name in names):
        return int(label)
    known = ", ".join(names[:20])
    raise UsageError(f"{where}: the label {label!r} is not one of {known}.{suggest(label, names)} See --label_names.")


def choose_names(given: Sequence[str], config: Any, found: Collection[str]) -> list[str]:
    """Return the class names: those given, else the model's own if they cover the data, else the data's, sorted."""
    saved = [str(name) for _, name in sorted((getattr(config, "id2label", None) or {}).items())]
    numbered = [] if any(name.isdecimal() for name in saved) else map(str, range(len(saved)))
    if given:
        names = list(given)
    elif saved and saved[0] != "LABEL_0" and set(found) <= {*saved, *numbered}:
        names = saved
    elif all(re.fullmatch(r"-?\d+", label) for label in found):
        names = sorted(found, key=int)
    else:
        names = sorted(found, key=lambda label: (label != "O", label))  # class 0 is "outside" when tagging
    if len(set(names)) < max(len(names), 2):
        raise UsageError(f"There must be two or more distinct classes, but there are {names}. See --label_names.")
    return names


def check_class_weights(weights: Sequence[float], names: Sequence[str]) -> None:
    if weights and (len(weights) != len(names) or min(weights) <= 0):
        raise UsageError(f"--class_weights needs one positive number for each of {', '.join(names)}, in that order.")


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
