"""The records of a Parquet file or a hub dataset as they were written, without what Arrow's fixed columns add."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rawloop.errors import UsageError, import_extra


class Struct(dict[str, Any]):
    """An object with only its own keys. Arrow gives it those of all the other rows too, as nulls."""

    def __init__(self, columns: dict[str, Any]) -> None:
        super().__init__((name, value) for name, value in columns.items() if value is not None)
        self.columns = columns  # with the nulls, so that a dotted name finds its column in every row


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    import_extra("datasets", f"Reading {path}")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from arrow_records(file.iter_batches(batch_size=1024))
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}") from None


def arrow_records(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Yield the rows of Arrow tables or batches. Pictures and sounds stay as they are stored, and are not decoded."""
    for batch in batches:
        readers = _readers(batch.schema)
        for record in batch.to_pylist():
            yield _restored(record, readers)


def _readers(fields: Iterable[Any]) -> dict[str, Callable[[Any], Any]]:
    return {field.name: reader for field in fields if (reader := _reader(field.type))}


def _restored(record: dict[str, Any], readers: dict[str, Callable[[Any], Any]]) -> dict[str, Any]:
    return record | {name: read(record[name]) for name, read in readers.items() if record[name] is not None}


def _reader(kind: Any) -> Callable[[Any], Any] | None:
    """Return what restores a value of this type, or None if it is right as it comes, as a list of tokens is."""
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if isinstance(kind, pyarrow.StructType):
        readers = _readers(kind)
        return lambda value: Struct(_restored(value, readers))
    if isinstance(kind, pyarrow.MapType):  # a list of pairs. Arrow adds no keys to it, so its nulls are kept.
        read = _reader(kind.item_type)
        return lambda pairs: {key: read(item) if read and item is not None else item for key, item in pairs}
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type") and (read_item := _reader(kind.value_type)):
        return lambda items: [None if item is None else read_item(item) for item in items]
    return None
