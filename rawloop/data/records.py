"""Any supported source as a stream of `(where it stands, the chosen values)`."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from rawloop.data.arrow import Struct, arrow_records, parquet_records
from rawloop.data.cache import remembered
from rawloop.data.columns import Column
from rawloop.data.conll import holds_conll, read_conll
from rawloop.data.files import DATA_SUFFIXES, find_files, read_lines, suffix_of
from rawloop.data.json_files import holds_json, read_json
from rawloop.data.progress import progress
from rawloop.data.tables import MAX_NAMED_UNUSED, first_row, read_table
from rawloop.data.tmx import read_tmx
from rawloop.errors import UsageError, import_extra

Record = tuple[str, list[Any]]
Keys = tuple[Any, ...]  # those that lead to a field
MAX_LIST_POSITION = 4  # a dotted name reaches this far into a list: answers.0.text


@dataclass(frozen=True)
class Source:
    """A file, folder, glob or hub dataset, with the flag that named it and how to read it."""

    path: str
    flag: str = "data_path"
    encoding: str | None = None
    header: bool | None = None
    dataset_config: str | None = None
    split: str | None = None
    revision: str | None = None
    records: Sequence[Any] | None = None  # rows in memory, such as an embedded sample, read instead of `path`
    tagged: bool = False  # whether a file may hold CoNLL columns, which could also pass for a table

    @property
    def is_dataset(self) -> bool:
        """Whether the `datasets` package reads it: a hub name, or a local dataset folder given a config or split."""
        path = Path(self.path).expanduser()
        if self.records is not None:
            return False
        if path.exists():
            return path.is_dir() and (self.dataset_config is not None or self.split is not None)
        # A mistyped path must not become a request to the hub.
        hub_name = re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", self.path, re.ASCII)
        in_local_folder = "/" in self.path and path.parent.is_dir()
        return bool(hub_name) and suffix_of(path) not in DATA_SUFFIXES and not in_local_folder


def content_digest(source: Source) -> str:
    """Return a hash that changes when the source's content does."""
    if source.records is not None:
        return hashlib.sha256(json.dumps([*source.records], default=_as_plain).encode()).hexdigest()
    if source.is_dataset:
        return _load_dataset(source)._fingerprint
    files = find_files(source.path, source.flag)
    # A link may give the same bytes another suffix, and so another reader.
    return remembered(files, f"hash of {[*map(suffix_of, files)]}", lambda: _hash_of(files, source))


def _hash_of(files: Sequence[Path], source: Source) -> str:
    def blocks() -> Iterator[bytes]:
        for path in files:
            try:
                digest.update(f"{suffix_of(path)} {path.stat().st_size}".encode())
                with path.open("rb") as file:
                    while block := file.read(2**20):
                        yield block
            except OSError as error:
                raise UsageError(f"--{source.flag}: cannot read {path}: {error.strerror}.") from None

    digest = hashlib.sha256()
    for block in progress(blocks(), "hashing", unit="MiB"):
        digest.update(block)
    return digest.hexdigest()


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)  # a long array's repr omits its middle


def source_key(source: Source) -> list[Any]:
    return [content_digest(source), source.encoding, source.header, source.dataset_config, source.split, source.tagged]


def source_names(source: Source) -> list[str]:
    """Return the source's file names. A cache entry that stores each row's file and line needs them in its key."""
    is_files = source.records is None and not source.is_dataset
    return [*map(str, find_files(source.path, source.flag))] if is_files else [source.path]


def read_records(source: Source, columns: Sequence[Column], unused: set[str] | None = None) -> Iterator[Record]:
    """Yield the chosen columns of every record. A table's cells stay text; other formats keep their types.

    The name of every other field that holds a value is added to `unused`.
    """
    unused = set() if unused is None else unused
    for origin, values in source_parts(source):
        if values is not None:
            yield from _pick_fields(values, columns, origin, unused)
            continue
        required = [column for column in columns if not column.optional]
        header = first_row(origin, source.encoding, required) if len(required) < len(columns) else []
        present = [c for c in columns if not c.optional or c.find(header, str(origin)) is not None]
        for line, cells in read_table(origin, present, source.encoding, source.header, unused):
            if len(present) < len(columns):
                found = dict(zip(present, cells, strict=True))
                yield f"{origin}, line {line}", [found.get(column) for column in columns]
            else:
                yield f"{origin}, line {line}", cells


def class_names(source: Source, column: Column) -> list[str] | None:
    """Return the names that a hub dataset, or a Parquet file written from one, gives to a column's class numbers."""
    if source.is_dataset:
        features = _load_dataset(source).features
    elif source.records is None and suffix_of(path := find_files(source.path, source.flag)[0]) == ".parquet":
        datasets = import_extra("datasets", f"Reading {path}")
        import pyarrow.parquet

        features = datasets.Features.from_arrow_schema(pyarrow.parquet.read_schema(path))
    else:
        return None
    found = column.find(list(features), source.path) if column.number is None else None
    feature = None if found is None else list(features.values())[found]
    return getattr(getattr(feature, "feature", feature), "names", None)


def is_filled(value: Any) -> bool:
    return value is not None and (not isinstance(value, str | list | dict) or len(value) > 0)


def source_parts(source: Source) -> Iterator[tuple[Path, Iterator[tuple[str, Any]] | None]]:
    """Yield each file with its structured records, or with None if it is a table."""
    if source.records is not None or source.is_dataset:
        records: Iterable[Any] = source.records or ()
        if source.is_dataset:  # few rows at once, as they may hold pictures
            records = arrow_records(_load_dataset(source).with_format("arrow").iter(64))
        yield Path(source.path), _numbered(source.path, records)
        return
    if any(option is not None for option in (source.dataset_config, source.split, source.revision)):
        raise UsageError(f"--{source.flag}: {source.path} is a plain file, with no dataset config, split or revision.")
    for path in find_files(source.path, source.flag):
        if suffix_of(path) == ".parquet":
            yield path, _numbered(path, parquet_records(path))
        elif suffix_of(path) == ".tmx":
            yield path, read_tmx(path)
        elif holds_json(path, source.encoding):
            yield path, read_json(path, source.encoding)
        elif source.tagged and holds_conll(path, source.encoding):
            yield path, read_conll(path, source.encoding)
        else:
            yield path, None


def read_aligned(first: Source, second: Source) -> Iterator[Record]:
    """Yield line N of one source with line N of the other. Blank lines count, except at the very end."""
    firsts, seconds = find_files(first.path, first.flag), find_files(second.path, second.flag)
    if len(firsts) != len(seconds):
        raise UsageError(f"--{first.flag} names {len(firsts)} file(s) and --{second.flag} names {len(seconds)}.")
    for left, right in zip(firsts, seconds, strict=True):
        lengths = [0, 0]
        uneven = False
        for number, pair in enumerate(zip_longest(*(read_lines(path, first.encoding) for path in (left, right))), 1):
            lengths = [length if line is None else number for length, line in zip(lengths, pair, strict=True)]
            if None not in pair:
                yield f"{left}, line {number}", list(pair)
            elif (pair[0] or pair[1] or "").strip():
                uneven = True
        if 0 in lengths:
            raise UsageError(f"{right if lengths[0] else left} is empty.")
        if uneven:
            raise UsageError(f"{left} has {lengths[0]:,} lines but {right} has {lengths[1]:,}; they must be aligned.")


def _numbered(origin: Path | str, values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{origin}, record {number}", value) for number, value in enumerate(values, 1))


def field_paths(record: Any, where: str) -> list[Keys]:
    """Return the keys that lead to each field. Column numbers count the plain values, so those come first."""
    if not isinstance(record, dict | list):
        raise UsageError(f"{where}: expected an object with fields, but found {str(record)[:40]!r}.")

    def walk(value: Any, keys: Keys, in_list: bool) -> Iterator[tuple[bool, Keys]]:
        for key, item in _columns(value).items() if isinstance(value, dict) else enumerate(value):
            yield in_list or isinstance(item, dict), (*keys, key)
            if isinstance(item, dict):
                yield from walk(item, (*keys, key), in_list)
            elif isinstance(item, list):
                yield from walk(item[:MAX_LIST_POSITION], (*keys, key), True)

    return [keys for _, keys in sorted(walk(record, (), False), key=lambda found: found[0])]


def _columns(value: Any) -> Any:
    return value.columns if isinstance(value, Struct) else value


def _pick_fields(
    values: Iterable[tuple[str, Any]], columns: Sequence[Column], origin: Path | str, unused: set[str]
) -> Iterator[Record]:
    """The first record settles which field each required column is. An optional one is sought in every record."""
    required: dict[Column, Keys] | None = None
    by_shape: dict[Any, list[Keys]] = {}
    for where, record in values:
        shape = tuple(record) if isinstance(record, dict) else type(record)
        if shape not in by_shape:
            paths = field_paths(record, where)
            names = [".".join(map(str, keys)) for keys in paths]
            plain_list = isinstance(record, list) and len(record) == sum(not column.optional for column in columns)
            found = {column: column.find(names, where) for column in columns}
            if required is None:
                needed = [column for column in columns if not column.optional]
                found |= {c: at for at, c in enumerate(needed) if plain_list and c.given is None}
                if lacking := [column for column in needed if found[column] is None]:
                    raise lacking[0].missing(names, where)
                required = {column: paths[found[column] or 0] for column in needed}
            if len(by_shape) > MAX_NAMED_UNUSED:
                by_shape.clear()
            present = {column: paths[at] for column, at in found.items() if at is not None}
            by_shape[shape] = [required.get(column) or present.get(column, ()) for column in columns]
        chosen = by_shape[shape]
        if len(unused) < MAX_NAMED_UNUSED:
            unused.update(islice(_other_fields(record, chosen), MAX_NAMED_UNUSED))
        yield where, [_follow(record, keys, where) if keys else None for keys in chosen]
    if required is None:
        raise UsageError(f"{origin} is empty.")


def _other_fields(value: Any, chosen: list[Keys], above: Keys = ()) -> Iterator[str]:
    """Yield the dotted name of each field that holds a value and was not chosen."""
    if not isinstance(value, dict | list):
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if (keys := (*above, key)) in chosen or not is_filled(item):
            continue
        if any(path[: len(keys)] == keys for path in chosen):
            yield from _other_fields(item, chosen, keys)
        else:
            yield ".".join(map(str, keys))


def _follow(record: Any, keys: Keys, where: str) -> Any:
    for key in keys:
        if record is None:
            return None
        if not isinstance(record, list if isinstance(key, int) else dict):
            break
        try:
            record = _columns(record)[key]
        except LookupError:
            break
    else:
        return record
    raise UsageError(f"{where}: no field {'.'.join(map(str, keys))!r}, which the first record has.")


def _load_dataset(source: Source) -> Any:
    datasets = import_extra("datasets", f"--{source.flag}: there is no file {source.path}. Reading it as a hub dataset")
    datasets.disable_progress_bars()
    try:
        path = str(Path(source.path).expanduser())
        return datasets.load_dataset(
            path, source.dataset_config, split=source.split or "train", revision=source.revision
        )
    except Exception as error:  # the package raises a dozen kinds, all about the name, config, split or network
        raise UsageError(f"--{source.flag}: {source.path} is neither a file nor a loadable dataset: {error}") from None
