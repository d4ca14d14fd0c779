"""CoNLL columns: one word a line, with its tags after it, and a blank line between sentences."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from rawloop.data.files import head_lines, read_lines, suffix_of
from rawloop.errors import UsageError

SUFFIXES = (".conll", ".conllu", ".iob", ".bio")
ENTITY_TAG = re.compile(r"O|[BIESLUMW]-\S+")


def holds_conll(path: Path, encoding: str | None) -> bool:
    """Such files are often named .txt or .tsv, so there the content decides."""
    if suffix_of(path) in SUFFIXES:
        return True
    rows = [cells for cells in map(_cells, head_lines(path, encoding)) if cells]
    is_tagged = all(len(cells) == len(rows[0]) > 1 and ENTITY_TAG.fullmatch(cells[-1]) for cells in rows)
    return is_tagged and any(cells[-1] != "O" for cells in rows)


def read_conll(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """Yield each sentence as `tokens`, `tags` (the last column, or CoNLL-U's UPOS) and `column_N` for the others."""
    universal = suffix_of(path) == ".conllu"
    sentence: list[list[str]] = []
    width = start = 0
    for number, line in enumerate(chain(read_lines(path, encoding), [""]), 1):
        cells = _cells(line)
        # A line that starts with # may also be the word "#" with its tags.
        is_comment = line.startswith("#") and not sentence and (universal or (line.startswith("# ") and " = " in line))
        if is_comment or (universal and re.match(r"\d+[-.]\d", line)):
            continue
        if cells and cells[0] != "-DOCSTART-":
            width = width or len(cells)
            if not sentence:
                start = number
            if len(cells) != width or width < (4 if universal else 2):
                expected = f"the file has {width}" if len(cells) != width else "a word and its tag are needed"
                raise UsageError(f"{path}, line {number}: {len(cells)} column(s) where {expected}.")
            sentence.append(cells)
        elif sentence:
            names = {1: "tokens", 3: "tags"} if universal else {0: "tokens", width - 1: "tags"}
            columns = enumerate(zip(*sentence, strict=True))
            yield f"{path}, line {start}", {names.get(at, f"column_{at}"): list(column) for at, column in columns}
            sentence = []


def _cells(line: str) -> list[str]:
    """Tabs win over spaces, so that a word may hold a space."""
    delimiter = "\t" if "\t" in line.strip() else " "
    return [cell for piece in line.split(delimiter) if (cell := piece.strip(" \t"))]
