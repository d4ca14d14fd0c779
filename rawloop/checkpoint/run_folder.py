"""A run's folder on disk: what belongs to it, publishing whole, finding checkpoints, and rotation. No collectives."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from rawloop.checkpoint.manifest import MANIFEST, changes, damage, holds_weights, is_untouched, read_manifest, seal
from rawloop.errors import UsageError, say
from rawloop.folders import flush

LOCK, MARK, RUN_FILE, RESULTS, EXPORT, ADAPTER = ".lock", ".rawloop", "run.yaml", "results.json", "model", "adapter"
OUTPUTS = (RUN_FILE, RESULTS, EXPORT, ADAPTER, "metrics.jsonl", "predictions.jsonl", "samples.jsonl")
MARK_TEXT = "This folder holds a rawloop run.\n"
LEFTOVER = re.compile(rf"\.(checkpoint-[0-9]+|{EXPORT}|{ADAPTER})\.rawloop-(partial|old)")


def is_run_folder(folder: Path) -> bool:
    """Whether the folder's content proves that a run wrote its outputs. A file's name alone proves nothing."""

    def head(name: str) -> bytes:
        with suppress(OSError), (folder / name).open("rb") as file:
            return file.read(2**20)
        return b""

    if head(MARK) == MARK_TEXT.encode() or any(
        map(read_manifest, [folder / EXPORT, *list_checkpoints(folder).values()])
    ):
        return True
    # 0.1 left no mark. Before its first checkpoint there was only its lock, and the settings that it resolved.
    return (
        (folder / LOCK).exists() and b"\nstop_after_step: " in head(RUN_FILE) and b"\nddp_timeout: " in head(RUN_FILE)
    )


def is_run_output(file: Path) -> bool:
    is_saved = re.fullmatch(rf"checkpoint-[0-9]+|{EXPORT}|{ADAPTER}", file.parent.name) and read_manifest(file.parent)
    return bool(is_saved) or (file.name in OUTPUTS and is_run_folder(file.parent))


def begin_staging(folder: Path, token: str) -> Path:
    """Return an empty hidden folder to fill for `folder`. Other nodes can tell by the file `token` that they see it."""
    staging = folder.with_name(f".{folder.name}.rawloop-partial")
    with saving(folder, staging):
        for leftover in folder.parent.glob(".*"):
            if LEFTOVER.fullmatch(leftover.name):
                shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir(parents=True)
        (staging / token).touch()
    return staging


@contextmanager
def saving(folder: Path, staging: Path) -> Iterator[None]:
    """If anything inside fails, remove the hidden folder and name the cause."""
    try:
        yield
    except Exception as error:
        shutil.rmtree(staging, ignore_errors=True)
        # Tokenizers are written by Rust, whose I/O errors arrive as plain exceptions.
        if not isinstance(error, OSError | UsageError) and "os error" not in str(error):
            raise
        reason = str(getattr(error, "strerror", None) or error).removesuffix(".")
        raise UsageError(f"Could not save {folder}: {reason}. Earlier checkpoints are untouched.") from None


def publish(staging: Path, folder: Path, manifest: dict[str, Any], measured: dict[str, dict[str, int]]) -> None:
    """Give the hidden folder its manifest, flush it, and only then rename it to `folder`."""
    seal(staging, manifest, measured)
    replaced = _move_away(folder) if os.path.lexists(folder) else None
    staging.rename(folder)
    flush(folder.parent)
    if replaced:
        shutil.rmtree(replaced)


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


def ranked_checkpoints(output_dir: Path, step: int) -> list[Path]:
    """Return the checkpoints up to `step` that have a score, whole or not: the best first, then the earliest."""
    scored = [
        (-score, saved_at, folder)
        for saved_at, folder in list_checkpoints(output_dir).items()
        if saved_at <= step and (score := (read_manifest(folder) or {}).get("score")) is not None
    ]
    return [folder for _, _, folder in sorted(scored)]


def best_checkpoint(output_dir: Path, step: int) -> Path | None:
    """Return the best checkpoint up to `step` whose weights are whole, and name each one that had to be passed over."""
    ranked = ranked_checkpoints(output_dir, step)
    unranked = [folder for folder in list_checkpoints(output_dir).values() if ranked and not read_manifest(folder)]
    for folder in [*unranked, *ranked]:
        faults = {name: fault for name, fault in changes(folder).items() if holds_weights(name) or name == MANIFEST}
        if not faults:
            return folder
        name, fault = faults.popitem()
        say(f"warning: {folder / name} {fault}. That checkpoint may have been the best, but it cannot be exported.")
    return None


def rotate(output_dir: Path, step: int, keep: int) -> None:
    """Keep the newest `keep` whole checkpoints up to `step`, and the best; delete the other older ones."""
    older = [folder for saved_at, folder in list_checkpoints(output_dir).items() if saved_at <= step]
    whole = [folder for folder in older if damage(folder, read_all=False) is None]
    best = next((folder for folder in ranked_checkpoints(output_dir, step) if folder in whole), None)
    for folder in whole[keep:]:
        if folder != best and is_untouched(folder, read_all=False):
            # Renamed first, so that a kill cannot leave half a checkpoint under its old name.
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.rawloop-old")))


def _move_away(folder: Path) -> Path | None:
    """Free a name. Return the folder's hidden name if it may be deleted; anything else is set aside."""
    if is_untouched(folder):
        return folder.rename(folder.with_name(f".{folder.name}.rawloop-old"))
    names = (folder.with_name(f"set-aside-{number}-{folder.name}") for number in count(1))
    aside = folder.rename(next(name for name in names if not os.path.lexists(name)))
    say(f"{folder} held files that were added, edited or damaged; it is now {aside}")
    return None
