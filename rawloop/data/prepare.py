"""From a source to rows of text, a held-out split, and rows of tokens. Each stage is cached."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from tqdm import tqdm

from rawloop.data.cache import Columns, Rows, cached_rows, short_hash
from rawloop.data.columns import Column
from rawloop.data.records import Record, Source, content_digest, read_aligned, read_records
from rawloop.errors import UsageError

BATCH_ROWS = 2048
DEFAULT_EVAL_FRACTION, DEFAULT_EVAL_LIMIT = 0.05, 1000
HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def text_rows(source: Source, columns: Mapping[str, Column]) -> Rows:
    """Return the chosen columns as stripped text. Rows with an empty one are dropped and counted."""
    key = [_source_key(source), {name: asdict(column) for name, column in columns.items()}]
    return cached_rows(key, partial(_texts, read_records(source, list(columns.values())), list(columns), source.path))


def aligned_rows(first: Source, second: Source, names: Sequence[str]) -> Rows:
    """As `text_rows`, for two sources that have one text on each line."""
    key = [_source_key(first), _source_key(second), names]
    return cached_rows(key, partial(_texts, read_aligned(first, second), names, first.path))


def literal_rows(records: Sequence[Sequence[str]], names: Sequence[str]) -> Rows:
    """As `text_rows`, for records that are already in memory."""
    numbered = ((f"record {number}", list(record)) for number, record in enumerate(records, 1))
    return cached_rows([records, names], partial(_texts, numbered, names, "the sample"))


def hold_out(rows: Rows, fraction: float | None) -> tuple[Rows, Rows | None]:
    """Split into training and evaluation rows, both in input order. No seed: all runs on this data share the split."""
    if fraction is None:
        held = min(int(len(rows) * DEFAULT_EVAL_FRACTION), DEFAULT_EVAL_LIMIT)
    else:
        held = max(round(len(rows) * fraction), 1) if fraction else 0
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
    return rows.take(np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int))


def token_rows(texts: Rows, encode: Callable[..., Columns], tokenizer: Any, **options: Any) -> Rows:
    """Return `texts` with the columns of `encode(batch, counts, tokenizer, **options)` added, row for row.

    `encode` adds what it cuts to `counts`. Its source and its output on a sample are part of the cache key, so an
    edited recipe gets fresh tokens.
    """
    sample = encode(spread(texts, 64), Counter(), tokenizer, **options)
    try:
        code = inspect.getsource(encode)
    except (OSError, TypeError):
        code = ""
    key = [texts.digest, _tokenizer_key(tokenizer), options, code, dict(sample)]

    def produce(counts: Counter[str]) -> Iterator[Columns]:
        with _progress("tokenising", total=len(texts)) as bar:
            for start in range(0, len(texts), BATCH_ROWS):
                rows = range(start, min(start + BATCH_ROWS, len(texts)))
                yield encode(texts.take(rows), counts, tokenizer, **options)
                bar.update(len(rows))

    tokens = cached_rows(key, produce)
    if any(len(column) != len(texts) for column in tokens.columns.values()):
        raise UsageError("The function that encodes rows must return one entry for each row that it is given.")
    digest = short_hash([texts.digest, tokens.digest])
    return Rows(texts.columns | tokens.columns, digest, texts.counts | tokens.counts)


def _source_key(source: Source) -> list[Any]:
    return [content_digest(source), source.encoding, source.header, source.dataset_config, source.split]


def _tokenizer_key(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return short_hash([type(tokenizer).__name__, tokenizer.get_vocab()])
    backend.no_truncation()  # left over from the last call, and set again by the next
    return short_hash(backend.to_str())


def _progress(description: str, total: int | None = None) -> tqdm:
    return tqdm(desc=description, total=total, unit=" rows", unit_scale=True, delay=1, leave=False, disable=None)


def _texts(records: Iterable[Record], names: Sequence[str], origin: str, counts: Counter[str]) -> Iterator[Columns]:
    kept = 0
    records = iter(records)
    with _progress("reading") as bar:
        while batch := list(islice(records, BATCH_ROWS)):
            rows = [[_as_text(*item, where) for item in zip(values, names, strict=True)] for where, values in batch]
            rows = [row for row in rows if all(row)]
            kept += len(rows)
            counts["dropped for an empty text"] += len(batch) - len(rows)
            yield {name: [row[index] for row in rows] for index, name in enumerate(names)}
            bar.update(len(batch))
    if not kept:
        raise UsageError(f"{origin} has no row with text for {' and '.join(names)}: it is empty, or only a header.")


def _as_text(value: Any, name: str, where: str) -> str:
    if isinstance(value, str):
        if HALF_A_CHARACTER.search(value):
            raise UsageError(f"{where}: the {name} holds half of a Unicode surrogate pair.")
        return value.strip()
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise UsageError(f"{where}: the {name} should be text, but is {str(value)[:60]}.")
