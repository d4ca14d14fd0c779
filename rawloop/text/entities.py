"""The entities in a sentence's tags, in any of the usual schemes, and the F1 over them."""

import re
from collections.abc import Iterable, Sequence

ENTITY_TAG = re.compile(r"([BIESLUMW])[-_](.+)", re.IGNORECASE)
# BILOU has Last and Unit, BMES has Middle, and BMEWO has Whole.
AS_IOBES = {"L": "E", "U": "S", "M": "I", "W": "S"}


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return the type, first word and last word of each entity, by the rules of CoNLL's scorer and of seqeval."""
    found, start, before, kind_before = set(), 0, "O", ""
    for at, tag in enumerate([*tags, "O"]):
        mark, kind = _mark_and_kind(tag)
        goes_on = before in "BI" and mark in "IE" and kind == kind_before
        if before != "O" and not goes_on:
            found.add((kind_before, start, at - 1))
        start, before, kind_before = start if goes_on else at, mark, kind
    return found


def _mark_and_kind(tag: str) -> tuple[str, str]:
    """A tag with no mark is a type by itself. Taken for `O`, it would be left out of the score."""
    if parts := ENTITY_TAG.fullmatch(tag):
        mark = parts[1].upper()
        return AS_IOBES.get(mark, mark), parts[2]
    return ("O", "") if tag in ("O", "o", "0") else ("I", tag)


def entity_f1(predicted: Iterable[Sequence[str]], gold: Iterable[Sequence[str]]) -> float:
    """Return F1 over all the rows' entities. One is right only if its type and both its ends are."""
    pairs = [(entities(ours), entities(theirs)) for ours, theirs in zip(predicted, gold, strict=True)]
    return 2 * sum(len(ours & theirs) for ours, theirs in pairs) / max(sum(len(a) + len(b) for a, b in pairs), 1)
