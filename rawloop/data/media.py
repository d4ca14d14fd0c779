"""Rows that point to images or videos: every file is opened once before training, and bad ones are named."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rawloop.data.cache import Columns, Ragged, Rows, cached_rows, short_hash
from rawloop.data.files import find_files
from rawloop.data.prepare import drop_rows
from rawloop.data.records import Source
from rawloop.errors import UsageError, say

MAX_NAMED = 20


def media_folder(source: Source, given: str | None) -> Path:
    """Return the folder from which a source's relative paths start."""
    if given is None:
        return Path() if source.is_dataset else find_files(source.path, source.flag)[0].parent
    if not Path(given).expanduser().is_dir():
        raise UsageError(f"No such folder of images or videos: {given}")
    return Path(given).expanduser()


def file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:24]


def checked_rows(
    table: Rows, files: Sequence[Sequence[Path]], produce: Callable[[Counter[str]], Iterable[Columns]], key: Any
) -> Rows:
    """Return `table` with the columns of `produce` and `file` (each row's paths, one a line), less the faulty rows.

    `produce` gives each row a `fault` (how to count it; empty if there is none), a `detail` that names the file, and a
    `hash` of its files. It runs again only when the table, the `key`, or a file's size or time has changed.
    """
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
