"""Rows in memory-mapped files, built once and shared by all ranks and runs."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from rawloop.checkpoint.manifest import MANIFEST, changes, read_manifest, seal, stamp
from rawloop.data.mapped import mapped_array
from rawloop.errors import UsageError, say

Columns = Mapping[str, Sequence[Any]]  # each entry is a text, a number or a list of numbers
Batch = Columns | Iterator[Columns]  # a large batch may come in pieces, which leaves the digest as it is
VERSION = 7  # raise it when a reader changes what it yields
SETTLED_SECONDS = 2  # the coarsest step of a file's time, within which a second write would not show
PARTS = ("values", "offsets")
UNUSED = "unused field "  # the start of the counts that name a field which nothing reads
BRANCHES = "branches"
WHERE = "file and line"  # this column is left out of the digest, because data may move
# Most data needs none of these. While one is empty it is left out of the digest, so such data keeps its identity.
SPARSE = (BRANCHES, "unscored", "rendered_ids", "rendered_parts")


@dataclass(frozen=True)
class Ragged:
    """One column: texts or arrays of numbers, stored end to end."""

    values: np.ndarray
    offsets: np.ndarray
    picked: np.ndarray | None = None  # the numbers of the rows that `select` kept; None for all

    def __len__(self) -> int:
        return len(self.offsets) - 1 if self.picked is None else len(self.picked)

    def __getitem__(self, row: int) -> Any:
        row = range(len(self))[row] if self.picked is None else self.picked[row]
        item = self.values[self.offsets[row] : self.offsets[row + 1]]
        return item.tobytes().decode() if item.dtype == np.uint8 else item

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def scalars(self) -> np.ndarray:
        """Return a column that has one number in each row as a plain array."""
        return self.values if self.picked is None else self.values[self.picked]

    def lengths(self) -> np.ndarray:
        lengths = np.diff(self.offsets).astype(np.int32)
        return lengths if self.picked is None else lengths[self.picked]

    def select(self, rows: np.ndarray) -> "Ragged":
        return replace(self, picked=rows if self.picked is None else self.picked[rows])


@dataclass(frozen=True)
class Rows:
    """Columns of equal length, a hash of their content, and counts of what was dropped or cut on the way."""

    columns: dict[str, Ragged]
    digest: str
    counts: dict[str, int]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, name: str) -> Ragged:
        return self.columns[name]

    def summary(self) -> str:
        counted = {what: count for what, count in self.counts.items() if count}
        unused = [repr(what.removeprefix(UNUSED)) for what in counted if what.startswith(UNUSED)]
        notes = "".join(f", {count:,} {what}" for what, count in counted.items() if not what.startswith(UNUSED))
        return f"{len(self):,} rows{notes}" + (f" (fields not used: {', '.join(unused)})" if unused else "")

    def take(self, rows: Iterable[int]) -> dict[str, list[Any]]:
        rows = list(rows)
        return {name: [column[row] for row in rows] for name, column in self.columns.items()}

    def select(self, rows: np.ndarray) -> "Rows":
        columns = {name: column.select(rows) for name, column in self.columns.items()}
        return Rows(columns, short_hash([self.digest, hashlib.sha256(rows.data).hexdigest()]), self.counts)


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rawloop"
    return Path(os.environ.get("RAWLOOP_CACHE") or default).expanduser()


def cached_rows(key: Any, produce: Callable[[Counter[str]], Iterable[Batch]]) -> Rows:
    """Return the rows stored under `key`; if there are none, store the batches that `produce` yields first."""
    return _open(built_once(short_hash([VERSION, key]), lambda folder: _build(folder, produce)))


def cached_value(key: Any, compute: Callable[[], Any]) -> Any:
    """As `cached_rows`, for one value that JSON can hold."""
    return json.loads(cached_rows(["value", key], lambda counts: [{"value": [json.dumps(compute())]}])["value"][0])


def remembered(files: Sequence[Path], question: str, answer: Callable[[], str]) -> str:
    """Return `answer()`, which is asked again only once one of the files has been written to or replaced."""
    statuses = [file.stat() for file in files]
    if any(abs(time.time() - status.st_ctime) < SETTLED_SECONDS for status in statuses):
        return answer()
    return cached_value([question, [*map(os.path.realpath, files)], [*map(stamp, statuses)]], answer)


def built_once(name: str, write: Callable[[Path], dict[str, Any] | None]) -> Path:
    """Return the cache's folder of this name. Unless it passes its checksums, `write` fills it first.

    What `write` returns goes into the manifest. Whoever comes first builds and the others wait on a file lock, so no
    collective can time out on a large corpus.
    """
    folder = cache_dir() / name
    if not _faults(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if faults := _faults(folder):
                if (folder / MANIFEST).exists():
                    say(f"{folder / min(faults)} in the data cache is damaged, so it is built again.")
                _fill(folder, write)
    except OSError as error:
        advice = "Set RAWLOOP_CACHE to a writable folder with enough room."
        raise UsageError(f"Cannot use the data cache in {folder.parent}: {error.strerror}. {advice}") from None
    return folder


def _faults(folder: Path) -> dict[str, str]:
    try:
        return changes(folder)
    except (UsageError, OSError) as error:  # whatever is wrong with an entry, it can be made again
        return {MANIFEST: str(error)}


def _fill(folder: Path, write: Callable[[Path], dict[str, Any] | None]) -> None:
    """The manifest is written last, so a folder left by a kill is never taken for a whole one."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        seal(folder, write(folder) or {})
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _build(folder: Path, produce: Callable[[Counter[str]], Iterable[Batch]]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    digest = hashlib.sha256()
    dtypes: dict[str, str] = {}
    files: dict[str, tuple[IO[bytes], IO[bytes]]] = {}  # each column's values and offsets

    def append(name: str, items: Sequence[Any]) -> None:
        values, lengths = _flatten(name, items)
        if name not in files:
            first, second = (stack.enter_context((folder / f"{name}.{part}").open("w+b")) for part in PARTS)
            files[name], dtypes[name] = (first, second), values.dtype.name
            second.write(bytes(8))
        value_file, offset_file = files[name]
        if values.dtype != dtypes[name]:
            wide = _common_type(name, values.dtype, np.dtype(dtypes[name]))
            if wide != dtypes[name]:
                _widen(value_file, dtypes[name], wide)
            values, dtypes[name] = values.astype(wide), wide.name
        offset_file.write((value_file.tell() // values.itemsize + np.cumsum(lengths)).data)
        value_file.write(values.data)

    with ExitStack() as stack:
        for batch in produce(counts):
            starts = {name: (values.tell(), offsets.tell()) for name, (values, offsets) in files.items()}
            for piece in [batch] if isinstance(batch, Mapping) else batch:
                for name, items in piece.items():
                    if items:
                        append(name, items)
            for name, pair in files.items():
                batch_starts = starts.get(name, (0, 8))
                if name != WHERE and (name not in SPARSE or pair[0].tell() > batch_starts[0]):
                    for file, start in zip(pair, batch_starts, strict=True):
                        file.seek(start)
                        while block := file.read(2**20):
                            digest.update(block)
    return {"dtypes": dtypes, "counts": counts, "digest": digest.hexdigest()[:24]}


def _flatten(name: str, items: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's values end to end, in a type that keeps each of them, and the length of each row."""
    if isinstance(items[0], str):
        items = [item.encode() for item in items]
        return np.frombuffer(b"".join(items), np.uint8), np.fromiter(map(len, items), np.int64)
    items = [item if hasattr(item, "__len__") else [item] for item in items]
    values = np.array([*chain.from_iterable(items)] or np.zeros(0, np.int32))
    if values.dtype.kind not in "biuf" or values.ndim != 1:
        raise UsageError(f"The column {name!r} must hold texts, numbers or lists of numbers.")
    narrow = values.dtype.kind != "f" and values.min(initial=0) >= -(2**31) and values.max(initial=0) < 2**31
    dtype = np.int32 if narrow else np.int64 if values.dtype.kind == "i" else np.float64
    return values.astype(dtype), np.fromiter(map(len, items), np.int64)


def _common_type(name: str, first: np.dtype, second: np.dtype) -> np.dtype:
    if np.uint8 in (first, second):
        raise UsageError(f"The column {name!r} holds both texts and numbers.")
    return np.promote_types(first, second)


def _widen(file: IO[bytes], narrow: str, wide: np.dtype) -> None:
    """A column that began with small whole numbers has met another kind, so what was written is converted."""
    file.seek(0)
    values = np.frombuffer(file.read(), narrow).astype(wide)
    file.seek(0)
    file.write(values.data)


def _open(folder: Path) -> Rows:
    index = read_manifest(folder) or {}
    columns = {
        name: Ragged(mapped_array(folder / f"{name}.values", dtype), mapped_array(folder / f"{name}.offsets", "int64"))
        for name, dtype in index["dtypes"].items()
    }
    return Rows(columns, index["digest"], index["counts"])
