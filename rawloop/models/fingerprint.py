"""Tell which model a name stands for: a hub model by its commit, and a folder by its weights and configs."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rawloop.checkpoint.config_file import CONFIGS, files_of, read_json
from rawloop.checkpoint.manifest import MANIFEST, holds_weights, measure, read_manifest
from rawloop.checkpoint.tensorfile import has_own_header
from rawloop.data.cache import remembered
from rawloop.errors import UsageError, say
from rawloop.models.adapter_folders import adapter_at, base_of

WEIGHTS = ("*.safetensors", "*pytorch_model*.bin")


def describe_model(name: str, revision: str | None = None, *, weights: bool = True) -> dict[str, str]:
    """Return a hub model's `commit`, or each file's checksum. A file is read only the first time that it is met."""
    path = Path(name).expanduser()
    if not path.exists():  # loading the model's config has just brought the hub's cache up to date
        return {"commit": cached.name} if (cached := files_of(name, revision)) else {}
    # A diffusers pipeline has a folder for each part. Other folders below a model are not the model.
    parts: list[Path] = []
    with suppress(OSError, ValueError, TypeError):
        parts = [path / part for part in read_json(path / "model_index.json")]
    patterns = (*CONFIGS, *(WEIGHTS if weights else ()))
    files = {file for folder in (path, *parts) for pattern in patterns for file in folder.glob(pattern)}
    files = {path} if path.is_file() else {file for file in files if not file.match("state*.safetensors")}
    described = {os.path.relpath(file, path): _checksum(file) for file in sorted(files)}
    if adapter := adapter_at(name):
        base = describe_model(*base_of(adapter)) if adapter.get("base_model_name_or_path") else {}
        described |= {f"its base model's {part}": content for part, content in base.items()}
    return described


def refuse_damaged(folder: Path) -> None:
    """Refuse weights that rawloop wrote and that have changed since. Those that another tool saved over them pass."""
    for name, recorded in (read_manifest(folder) or {"files": {}})["files"].items():
        is_weights = holds_weights(name) and (folder / name).is_file()
        if is_weights and _checksum(folder / name) != _as_text(recorded):
            if has_own_header(folder / name):
                raise UsageError(
                    f"{folder / name} is damaged: it is not as rawloop wrote it. Run the training command again to "
                    f"rebuild it. If you changed it on purpose, delete {folder / MANIFEST}."
                )
            say(f"warning: {folder / name} is not as rawloop wrote it: other weights have been saved over it.")


def _checksum(file: Path) -> str:
    try:
        return remembered([file], "checksum", lambda: _as_text(measure(file)))
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None


def _as_text(measured: Mapping[str, int]) -> str:
    return f"{measured['bytes']} bytes, CRC-32 {measured['crc32']}"
