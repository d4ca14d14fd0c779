"""The fields that held-out rows have in their files. Training rows go without, as that would copy the whole corpus."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rawloop.data.cache import WHERE, Rows, cached_rows
from rawloop.data.columns import Column
from rawloop.data.mixing import sources_of
from rawloop.data.records import Source, source_key, source_parts
from rawloop.data.tables import first_row, has_header, read_table
from rawloop.errors import UsageError, say
from rawloop.run.datasets import Dataset


def with_fields(valid: Rows, datasets: Mapping[str, Dataset]) -> Rows:
    """Return the evaluation rows with the column `fields`, in JSON. A block of running text has no fields."""
    parts: list[tuple[Any, list[str]]] = []
    for name, rows in sources_of(valid).items():
        trained_on, evaluated_on = datasets[name].sources
        parts.append((evaluated_on or trained_on, [*rows[WHERE]] if WHERE in rows.columns else [""] * len(rows)))
    key = ["fields of rows", [(source_key(source), places) for source, places in parts]]
    found = cached_rows(key, lambda counts: ({"fields": _fields_at(*part)} for part in parts))
    return replace(valid, columns=valid.columns | found.columns)


def _fields_at(source: Source, places: list[str]) -> list[str]:
    found = dict.fromkeys(places, "{}")
    try:
        for where, record in _whole_records(source) if any(places) else ():
            if where in found:
                found[where] = json.dumps(record, default=str)
    except UsageError as error:  # in a column that is not trained on, so it must not stop the run
        say(f"warning: logged samples have no fields from this row on: {error}")
    return [found[place] for place in places]


def _whole_records(source: Source) -> Iterator[tuple[str, Any]]:
    for path, records in source_parts(source):
        if records is not None:
            yield from records
            continue
        names = first_row(path, source.encoding)
        numbers = [*map(str, range(len(names)))]
        is_named = has_header(path, source.encoding) if source.header is None else source.header
        for line, cells in read_table(path, [Column("", number) for number in numbers], source.encoding, False, set()):
            yield f"{path}, line {line}", dict(zip(names if is_named else numbers, cells, strict=True))
