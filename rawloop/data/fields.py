"""Which fields a source's records have, found by reading all of them once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from rawloop.data.cache import cached_value
from rawloop.data.columns import Column, loosely
from rawloop.data.progress import progress
from rawloop.data.records import Source, field_paths, is_filled, source_key, source_parts
from rawloop.data.tables import first_row
from rawloop.errors import UsageError

MAX_FIELDS = 1000  # records that use their content as keys must not fill memory


@dataclass(frozen=True)
class Fields:
    """The sets hold names as `loosely` spells them. A table's header counts as one record with every field filled."""

    names: list[str]
    anywhere: set[str]
    everywhere: set[str]
    filled: set[str]  # not empty in some record
    lists: set[str]  # a list in some record
    chats: set[str]  # a message, or a list of them, in some record

    def name_of(self, column: Column, where: str) -> str:
        """Return the name of the field that a column means, as `loosely` spells it; empty if there is none."""
        at = column.find(self.names, where)
        return "" if at is None else loosely(self.names[at])


def fields_of(source: Source, columns: Sequence[Column] = ()) -> Fields:
    """A table's header is the row that names these `columns`, if there is one."""
    key = ["fields", source_key(source), [*map(asdict, columns)]]
    found = cached_value(key, lambda: _scan(source, columns))
    return Fields(found["anywhere"], **{kind: set(map(loosely, names)) for kind, names in found.items()})


def _records(source: Source, columns: Sequence[Column]) -> Iterator[tuple[str, Any]]:
    for origin, values in source_parts(source):
        if values is None:
            yield str(origin), dict.fromkeys(first_row(origin, source.encoding, columns), "?")
        elif first := next(values, None):
            yield from chain([first], values)
        else:
            raise UsageError(f"{origin} is empty.")


def _scan(source: Source, columns: Sequence[Column]) -> dict[str, list[str]]:
    shapes: dict[tuple[object, ...], list[str]] = {}
    seen: Counter[tuple[object, ...]] = Counter()
    filled: set[str] = set()
    lists: set[str] = set()
    chats: set[str] = set()
    for where, record in progress(_records(source, columns), "finding the fields"):
        shape = tuple(record) if isinstance(record, dict) else (type(record),)
        if shape not in shapes:
            if len(shapes) >= MAX_FIELDS:
                continue
            shapes[shape] = [".".join(map(str, keys)) for keys in field_paths(record, where)]
        seen[shape] += 1
        for name, value in record.items() if isinstance(record, dict) else ():
            if name not in filled and is_filled(value):
                filled.add(name)
            if isinstance(value, list):
                lists.add(name)
                value = value[0] if value else None
            if isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys()):
                chats.add(name)
    records = Counter[str]()
    for shape, names in shapes.items():
        records.update(dict.fromkeys(names, seen[shape]))
    found = {"everywhere": {name for name, count in records.items() if count == seen.total()}}
    found |= {"anywhere": set(records), "filled": filled, "lists": lists, "chats": chats}
    return {kind: [name for name in records if name in names] for kind, names in found.items()}
