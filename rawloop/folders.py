"""Checkpoint folders on disk: publishing one whole, telling whole from damaged, and rotation. No collectives here."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from rawloop.errors import UsageError, say
from rawloop.version import __version__

FORMAT = 1
MANIFEST = "rawloop.json"


def publish(folder: Path, write: Callable[[Path], None], manifest: dict[str, Any]) -> None:
    """Let `write` fill a hidden folder, flush it, and only then rename it to `folder`."""
    staging = folder.with_name(f".{folder.name}.rawloop-partial")
    try:
        for leftover in folder.parent.glob(".*.rawloop-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir(parents=True)
        write(staging)
        files = {name: _measure(staging / name) for name in _file_names(staging)}
        record = {"format": FORMAT, "version": __version__, **manifest, "files": files}
        (staging / MANIFEST).write_text(json.dumps(record), encoding="utf-8")
        for path in [*staging.rglob("*"), staging]:
            _flush(path)
        replaced = _move_away(folder) if os.path.lexists(folder) else None
        staging.rename(folder)
        _flush(folder.parent)
    except Exception as error:
        shutil.rmtree(staging, ignore_errors=True)
        # Tokenizers are written by Rust, whose I/O errors arrive as plain exceptions.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Could not save {folder}: {reason}. Earlier checkpoints are untouched.") from None
    if replaced:
        shutil.rmtree(replaced)


def write_atomically(path: Path, text: str) -> None:
    """Replace a text file, so that a kill leaves either the old one or the new one."""
    staging = path.with_name(f".{path.name}.partial")
    try:
        staging.write_text(text, encoding="utf-8")
        _flush(staging)
        staging.replace(path)
    except OSError as error:
        raise UsageError(f"Could not write {path}: {error.strerror}.") from None


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return what rawloop recorded about a folder that it wrote, or None if there is no readable record."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        newer = manifest["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if newer:
        raise UsageError(f"{folder} has format {manifest['format']}; this rawloop reads up to {FORMAT}. Upgrade it.")
    return manifest if {"step", "files"} <= manifest.keys() else None


def damage(folder: Path, *, read_all: bool = True) -> str | None:
    """Return what is wrong with a checkpoint, or None if it is whole. Without `read_all`, checksums are skipped."""
    manifest = read_manifest(folder)
    if manifest is None:
        return f"{MANIFEST} is missing or unreadable"
    for name, recorded in manifest["files"].items():
        path = folder / name
        if not path.is_file():
            return f"{name} is missing"
        if path.stat().st_size != recorded["bytes"]:
            return f"{name} has {path.stat().st_size} bytes instead of {recorded['bytes']}"
        if read_all and _measure(path) != recorded:
            return f"{name} fails its checksum"
    return None


def list_checkpoints(output_dir: Path) -> dict[int, Path]:
    """Return the `checkpoint-<step>` folders by step, newest first, whole or not."""
    found = {
        int(match[1]): path
        for path in output_dir.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name)) and path.is_dir()
    }
    return dict(sorted(found.items(), reverse=True))


def find_checkpoint(path: Path) -> Path | None:
    """Return `path` if it is a checkpoint, else the newest whole one in it, else None if it holds none at all."""
    candidates = list(list_checkpoints(path).values())
    # A path that names one checkpoint must load or fail; only a run's folder may be empty.
    if (path / MANIFEST).exists() or re.fullmatch(r"checkpoint-[0-9]+", path.name) or path.is_file():
        candidates = [path]
    faults: list[str] = []
    for folder in candidates:
        fault = damage(folder)
        if fault is None:
            if faults:
                say(f"Falling back to {folder}, because " + "; ".join(faults))
            return folder
        faults.append(f"{folder} is not a whole rawloop checkpoint ({fault})")
    if faults:
        raise UsageError("Cannot resume: " + "; ".join(faults) + ".")
    return None


def best_checkpoint(output_dir: Path, step: int) -> Path | None:
    """Return the checkpoint with the highest score up to `step`; of equals, the earliest."""
    scored = []
    for saved_at, folder in list_checkpoints(output_dir).items():
        score = (read_manifest(folder) or {}).get("score")
        if saved_at <= step and score is not None and damage(folder, read_all=False) is None:
            scored.append((score, -saved_at, folder))
    return max(scored)[2] if scored else None


def rotate(output_dir: Path, step: int, keep: int) -> None:
    """Keep the newest `keep` whole checkpoints up to `step`, and the best; delete the other older ones."""
    older = [folder for saved_at, folder in list_checkpoints(output_dir).items() if saved_at <= step]
    kept = [folder for folder in older if damage(folder, read_all=False) is None][:keep]
    best = best_checkpoint(output_dir, step)
    for folder in older:
        if folder not in kept and folder != best and _is_all_ours(folder):
            # Renamed first, so that a kill cannot leave half a checkpoint under its old name.
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.rawloop-old")))


def _is_all_ours(folder: Path) -> bool:
    manifest = read_manifest(folder)
    ours = {MANIFEST, *manifest["files"]} if manifest else set()
    return bool(ours) and not folder.is_symlink() and set(_file_names(folder)) <= ours


def _move_away(folder: Path) -> Path | None:
    """Free a name. Return the folder's hidden name if it may be deleted; anything of the user's is set aside."""
    if _is_all_ours(folder):
        return folder.rename(folder.with_name(f".{folder.name}.rawloop-old"))
    names = (folder.with_name(f"set-aside-{number}-{folder.name}") for number in count(1))
    aside = folder.rename(next(name for name in names if not os.path.lexists(name)))
    say(f"{folder} held files that rawloop has no record of; they are now in {aside}")
    return None


def _file_names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _measure(path: Path) -> dict[str, int]:
    status = path.stat()
    return {"bytes": status.st_size, "crc32": _checksum(path, status.st_ino, status.st_ctime_ns)}


@lru_cache(maxsize=32)
def _checksum(path: Path, *version: int) -> int:
    """Cached, because a recipe finds its checkpoint before building the model and again when loading it."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
