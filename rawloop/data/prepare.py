"""From a source to rows of text, a held-out split, and rows of tokens. Each stage is cached."""

import inspect
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from rawloop.data.cache import UNUSED, Batch, Columns, Rows, cached_rows, short_hash
from rawloop.data.columns import Column
from rawloop.data.files import MAX_RECORD_CHARS, TOO_LONG, USUAL_SUFFIXES, find_files, read_lines, suffix_of
from rawloop.data.progress import progress
from rawloop.data.records import Record, Source, read_aligned, read_records, source_key
from rawloop.errors import UsageError

T = TypeVar("T")
Convert = Callable[[dict[str, Any], str], Mapping[str, Any] | str]
BATCH_ROWS = 2048
PIECE_CHARS = 2**19  # text that is worked on at once; a tokenizer needs a few hundred bytes for each character
DEFAULT_EVAL_FRACTION, DEFAULT_EVAL_LIMIT = 0.05, 1000
STRUCTURED_SUFFIXES = set(USUAL_SUFFIXES) - {".txt"}
HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def converted_rows(source: Source, columns: Mapping[str, Column], convert: Convert, key: Any) -> Rows:
    """Return the rows that `convert(record, where)` makes. It drops a record by returning the reason instead.

    `key` must hold every setting that `convert` depends on.
    """
    key = [source_key(source), {name: asdict(column) for name, column in columns.items()}, _code_of(convert), key]

    def produce(counts: Counter[str]) -> Iterator[Batch]:
        unused: set[str] = set()
        records = read_records(source, list(columns.values()), unused)
        yield from _convert_all(records, list(columns), convert, source.path, counts)
        counts.update(UNUSED + name for name in sorted(unused))

    return cached_rows(key, produce)


def text_rows(source: Source, columns: Mapping[str, Column]) -> Rows:
    """Return the chosen columns as stripped text. Rows with an empty one are dropped and counted."""
    return converted_rows(source, columns, _all_text, "text")


def aligned_rows(first: Source, second: Source, names: Sequence[str]) -> Rows:
    """As `text_rows`, for two sources that have one text on each line."""
    key = [source_key(first), source_key(second), names]
    return cached_rows(key, partial(_convert_all, read_aligned(first, second), names, _all_text, first.path))


def read_texts(path: str, column: str | None, encoding: str | None) -> list[str]:
    """Return texts as they stand, none dropped: a column of a table or of JSON, or else a file's lines."""
    source = Source(path, encoding=encoding)
    files = [] if source.is_dataset else find_files(path, source.flag)
    if files and column is None and all(suffix_of(file) not in STRUCTURED_SUFFIXES for file in files):
        texts = [line for file in files for line in read_lines(file, encoding)]
    else:
        records = read_records(source, [Column("text_column", column, ("prompt", "text", "source"))])
        texts = [as_text(value, "input", where, strip=False) for where, (value,) in records]
    if not texts:
        raise UsageError(f"--{source.flag}: {path} holds no text.")
    return texts


def drop_rows(rows: Rows, unwanted: np.ndarray, reason: str) -> Rows:
    """Leave out the rows marked in a mask, and count them."""
    if unwanted.all():
        raise UsageError(f"No row is left: all {len(rows):,} were {reason}. See --preview and --max_length.")
    if not unwanted.any():
        return rows
    return replace(rows.select(np.flatnonzero(~unwanted)), counts=rows.counts | {reason: int(unwanted.sum())})


def hold_out(rows: Rows, fraction: float | None) -> tuple[Rows, Rows | None]:
    """Split into training and evaluation rows, both in input order. No seed: all runs on this data share the split."""
    if fraction is None:
        held = min(int(len(rows) * DEFAULT_EVAL_FRACTION), DEFAULT_EVAL_LIMIT)
    else:
        held = max(round(len(rows) * fraction), 1) if fraction else 0
        held = min(held, len(rows) - 1) if fraction < 1 else held  # a tiny file is still trained on
    if held == 0:
        return rows, None
    if held >= len(rows):
        raise UsageError(f"--eval_fraction {fraction} leaves none of the {len(rows)} row(s) to train on.")
    is_held = np.zeros(len(rows), bool)
    is_held[np.random.RandomState(0).permutation(len(rows))[:held]] = True
    # What was dropped before the split is reported once, with the training rows.
    return rows.select(np.flatnonzero(~is_held)), replace(rows.select(np.flatnonzero(is_held)), counts={})


def spread(rows: Rows, count: int) -> dict[str, list[Any]]:
    """Return at most `count` rows, evenly spaced, because corpora are often sorted."""
    return rows.take(spread_numbers(rows, count))


def spread_numbers(rows: Rows, count: int) -> np.ndarray:
    return np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)


def token_rows(texts: Rows, encode: Callable[..., Columns], tokenizer: Any, **options: Any) -> Rows:
    """Return `texts` with the columns of `encode(batch, counts, tokenizer, **options)` added, row for row.

    `encode` adds what it cuts to `counts`. Its source and its output on a sample are part of the cache key, so an
    edited recipe gets fresh tokens.
    """
    sizes = np.sum([column.lengths() for column in texts.columns.values()], axis=0)
    chosen = spread_numbers(texts, 64)
    chosen = chosen[np.cumsum(sizes[chosen]) <= PIECE_CHARS]
    sample = encode(texts.take(chosen), Counter(), tokenizer, **options) if len(chosen) else {}
    key = [texts.digest, tokenizer_key(tokenizer), options, _code_of(encode), dict(sample)]

    def produce(counts: Counter[str]) -> Iterator[Batch]:
        numbers = progress(range(len(texts)), "tokenising", total=len(texts))
        for first in numbers:
            rows = chain([first], islice(numbers, BATCH_ROWS - 1))
            yield (encode(texts.take(some), counts, tokenizer, **options) for some in in_pieces(rows, sizes.item))

    tokens = cached_rows(key, produce)
    if any(len(column) != len(texts) for column in tokens.columns.values()):
        raise UsageError("The function that encodes rows must return one entry for each row that it is given.")
    digest = short_hash([texts.digest, tokens.digest])
    return Rows(texts.columns | tokens.columns, digest, texts.counts | tokens.counts)


def _code_of(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def tokenizer_key(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return short_hash([type(tokenizer).__name__, tokenizer.get_vocab()])
    backend.no_truncation()  # left over from the last call, and set again by the next
    return short_hash(backend.to_str())


def in_pieces(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield the items in lists of about `PIECE_CHARS`, so that long rows take no more memory than short ones."""
    piece, size = [], 0
    for item in items:
        piece.append(item)
        if (size := size + size_of(item)) >= PIECE_CHARS:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def _convert_all(
    records: Iterable[Record], names: Sequence[str], convert: Convert, origin: str, counts: Counter[str]
) -> Iterator[Batch]:
    kept = 0

    def converted(batch: Iterable[Record]) -> Iterator[Mapping[str, Any]]:
        nonlocal kept
        for where, values in batch:
            if isinstance(result := convert(dict(zip(names, values, strict=True)), where), str):
                counts[result] += 1
            else:
                kept += 1
                yield result

    def size_of(row: Mapping[str, Any]) -> int:
        return sum([len(value) for value in row.values() if isinstance(value, str | list)])

    records = progress(records, "reading")
    for first in records:
        pieces = in_pieces(converted(chain([first], islice(records, BATCH_ROWS - 1))), size_of)
        yield ({name: [row[name] for row in rows] for name in rows[0]} for rows in pieces)
    if not kept:
        reason = ", ".join(f"{count:,} {what}" for what, count in counts.items()) or "it has only a header"
        raise UsageError(f"{origin} has no usable row: {reason}.")


def _all_text(record: dict[str, Any], where: str) -> dict[str, str] | str:
    texts = {name: as_text(value, name, where) for name, value in record.items()}
    return texts if all(texts.values()) else "dropped for an empty text"


def as_text(value: Any, name: str, where: str, *, strip: bool = True) -> str:
    """Return a field as text: a number as it prints, a null as nothing. Anything else is an error."""
    if isinstance(value, str):
        if len(value) > MAX_RECORD_CHARS:
            raise UsageError(f"{where}: the {name} is {TOO_LONG}")
        if HALF_A_CHARACTER.search(value):
            raise UsageError(f"{where}: the {name} holds half of a Unicode surrogate pair.")
        return value.strip() if strip else value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise UsageError(f"{where}: the {name} should be text, but is {str(value)[:60]}.")


def as_number(value: Any, name: str, where: str) -> float:
    """Return a field as a finite number. A table's cell holds it as text."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise UsageError(f"{where}: the {name} should be a number, but is {str(value)[:60]!r}.")


def as_list(value: Any, name: str, where: str) -> list[Any]:
    """Return a field as a list. A table's cell must hold it as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.strip() or "[]")
    if not isinstance(value, list | None):
        raise UsageError(f"{where}: the {name} should be a JSON list, but is {str(value)[:60]}.")
    return value or []
