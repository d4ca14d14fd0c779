"""A folder's manifest: the size and checksum of each file that rawloop wrote there, and so what has changed since.

Checkpoints, exports and cache entries all have one.
"""

import json
import os
import zlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from rawloop.errors import UsageError
from rawloop.folders import flush, write_atomically
from rawloop.version import __version__

FORMAT = 2  # the newest that can be read. A folder is marked 1 unless it holds an adapter or a file in parts.
MANIFEST, CARD = "rawloop.json", "README.md"


def seal(folder: Path, record: dict[str, Any], measured: Mapping[str, dict[str, int]] = {}) -> None:
    """Write a finished folder's manifest, with `record` in it, and flush it all. `measured` files are not read."""
    files = {name: measured.get(name) or measure(folder / name) for name in file_names(folder)}
    layout = 2 if any(name.endswith(("adapter_config.json", ".index.json")) for name in files) else 1
    manifest = json.loads(json.dumps({"format": layout, "version": __version__, "step": 0, **record, "files": files}))
    (folder / MANIFEST).write_text(json.dumps(manifest | {"crc32": _own_checksum(manifest)}), encoding="utf-8")
    for path in [*folder.rglob("*"), folder]:
        flush(path)


def rewrite(folder: Path, name: str, text: str) -> None:
    """Replace a text file of a sealed folder, and its entry in the manifest."""
    manifest = read_manifest(folder) or {}
    write_atomically(folder / name, text)
    manifest["files"][name] = measure(folder / name)
    sealed = (folder / MANIFEST).stat()
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"crc32": _own_checksum(manifest)}))
    os.utime(folder / MANIFEST, ns=(sealed.st_atime_ns, sealed.st_mtime_ns))  # `changes` goes by that time


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return what rawloop recorded about a folder that it wrote, or None if that record is missing or damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_newer = manifest["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    if is_newer:
        raise UsageError(
            f"{folder / MANIFEST} has format {manifest['format']}; this rawloop reads up to {FORMAT}. Upgrade it. "
            "If no newer rawloop wrote that file, it is damaged: move its folder away."
        )
    # Only 0.1 wrote no checksum, and it wrote no version either. Testing for both keys catches damage to one of them.
    if {"version", "crc32"} & manifest.keys() and manifest.pop("crc32", None) != _own_checksum(manifest):
        return None
    files = manifest.get("files")
    is_sound = (
        type(manifest.get("step")) is int
        and isinstance(manifest.get("score"), int | float | None)
        and isinstance(manifest.get("settings"), dict | None)
        and isinstance(files, dict)
        and all(isinstance(entry, dict) and entry.keys() == {"bytes", "crc32"} for entry in files.values())
    )
    return manifest if is_sound else None


def changes(folder: Path, *, read_all: bool = True) -> dict[str, str]:
    """Return, by name, what is wrong with each file that is no longer as it was written.

    Without `read_all`, only the files that were written to after the manifest are read.
    """
    manifest = read_manifest(folder)
    if manifest is None:
        return {MANIFEST: "is missing or unreadable"}
    found, sealed_at = {}, (folder / MANIFEST).stat().st_mtime_ns
    for name, recorded in manifest["files"].items():
        try:
            status = (folder / name).stat()
            if status.st_size != recorded["bytes"]:
                found[name] = f"has {status.st_size} bytes instead of {recorded['bytes']}"
            elif (read_all or status.st_mtime_ns >= sealed_at) and _remeasure(folder / name, stamp(status)) != recorded:
                found[name] = "fails its checksum"
        except (OSError, ValueError) as error:
            found[name] = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
    return found


def damage(folder: Path, *, read_all: bool = True) -> str | None:
    """Return what is wrong with a folder, or None if it is whole.

    Where there is no training state, as in an export, a readable file of settings that has changed is the user's edit.
    So is whatever became of the model card.
    """
    found = {name: fault for name, fault in changes(folder, read_all=read_all).items() if name != CARD}
    may_be_edited = MANIFEST not in found and not (folder / "state.json").exists() and any(folder.glob("*config.json"))
    faults = (f"{name} {fault}" for name, fault in found.items() if not (may_be_edited and _is_readable(folder / name)))
    return next(faults, None)


def is_untouched(folder: Path, *, read_all: bool = True) -> bool:
    """Whether the folder holds just what rawloop wrote. Nothing else is ever deleted."""
    if folder.is_symlink() or changes(folder, read_all=read_all):
        return False
    return set(file_names(folder)) <= {MANIFEST, *(read_manifest(folder) or {})["files"]}


def holds_weights(name: str) -> bool:
    """Whether a checkpoint's file has weights in it, and not the state of training."""
    return ".safetensors" in name and not name.startswith(("state.", "state-"))


def file_names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def measure(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": file.tell(), "crc32": checksum}


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """Return numbers that change whenever a file is written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=256)
def _remeasure(path: Path, version: tuple[int, ...]) -> dict[str, int]:
    """Cached, because a recipe finds its checkpoint before building the model and again when loading it."""
    return measure(path)


def _own_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def _is_readable(path: Path) -> bool:
    if path.suffix not in (".json", ".jinja", ".txt"):
        return False
    try:
        text = path.read_text(encoding="utf-8")
        return bool(json.loads(text) if path.suffix == ".json" else text)
    except (OSError, ValueError, RecursionError):
        return False
