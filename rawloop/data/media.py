"""Rows that point to images or videos: every file is opened once before training, and bad ones are named."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rawloop.batches import prefetch
from rawloop.data.cache import Columns, Ragged, Rows, cached_rows, short_hash
from rawloop.data.files import find_files
from rawloop.data.prepare import drop_rows
from rawloop.data.progress import progress
from rawloop.data.records import Source
from rawloop.errors import UsageError, say

Inspect = Callable[[int, Counter[str]], dict[str, Any]]  # given a row's number, and the counts to add to
MAX_NAMED = 20


def media_folder(source: Source, given: str | None) -> Path:
    """Return the folder from which a source's relative paths start."""
    if given is None:
        return Path() if source.is_dataset else find_files(source.path, source.flag)[0].parent
    if not Path(given).expanduser().is_dir():
        raise UsageError(f"No such folder of images or videos: {given}")
    return Path(given).expanduser()


def _file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:24]


def checked_rows(table: Rows, files: Sequence[Sequence[Path]], inspect: Inspect, key: Any, *, workers: int = 0) -> Rows:
    """Return `table` with the columns of `inspect`, `file` (a row's paths, one a line) and their `hash`.

    `inspect` drops a row by adding a `fault`, which says how to count it, and perhaps a `detail` that names the file.
    It runs again, in `workers` threads, only when the table, the `key`, or a file's size or time has changed.
    """

    def check(counts: Counter[str], row: int) -> Columns:
        columns = {"fault": "", "detail": ""} | inspect(row, counts)
        columns["hash"] = "" if columns["fault"] else "".join(map(_file_hash, files[row]))
        return {name: [value] for name, value in columns.items()}

    def produce(counts: Counter[str]) -> Iterator[Columns]:
        return progress(prefetch(partial(check, counts), range(len(table)), workers), "checking", total=len(table))

    stamps = hashlib.sha256()
    for path in (path for paths in files for path in paths):
        stamps.update(json.dumps([os.path.abspath(path), _stamp(path)]).encode())
    found = cached_rows([table.digest, stamps.hexdigest(), key], produce)
    details = list(dict.fromkeys(filter(None, found["detail"])))
    named = [f"  {detail}" for detail in details[:MAX_NAMED]]
    if len(details) > MAX_NAMED:
        named.append(f"  and {len(details) - MAX_NAMED:,} more")
    faults = np.array(list(found["fault"]), object)
    if (faults != "").all():
        counted = ", ".join(f"{count:,} {fault}" for fault, count in Counter(faults).items())
        raise UsageError("\n".join([f"No row is left: {counted}.", *named]))
    if named:
        say("\n".join(["Left out:", *named]))

    # Paths and messages stay out of the digest, so that the files may move. So do texts, which the tokens cover.
    digest = hashlib.sha256(table.digest.encode())
    for name in sorted(found.columns.keys() - {"detail", "texts"}):
        digest.update(found[name].values.data)
    encoded = ["\n".join(map(str, paths)).encode() for paths in files]
    paths = Ragged(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)]))
    columns = table.columns | found.columns | {"file": paths}
    rows = replace(table, columns=columns, digest=short_hash(digest.hexdigest()), counts=table.counts | found.counts)
    for fault in sorted(set(faults) - {""}):
        rows = drop_rows(rows, np.array([text == fault for text in rows["fault"]]), fault)
    return rows


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        return (status := path.stat()).st_size, status.st_mtime_ns
    except (OSError, ValueError):
        return None
