"""What a stored run says about itself, whichever release of rawloop saved it."""

import dataclasses
from pathlib import Path
from typing import Any

import yaml

from rawloop.checkpoint.manifest import read_manifest
from rawloop.checkpoint.run_folder import ADAPTER, EXPORT, RUN_FILE, list_checkpoints
from rawloop.checkpoint.saving import as_json
from rawloop.errors import UsageError
from rawloop.run.settings import Settings

# Suffixes of the flags that choose a run's rows but are not among its fixed settings.
DATA_FLAGS = ("data_path", "_column", "_split", "_dataset", "datasets", "dataset_config_name", "chat_template")


def newest_saved(folder: Path) -> Path | None:
    return next(filter(read_manifest, [*list_checkpoints(folder).values(), folder / EXPORT, folder / ADAPTER]), None)


def version_of(saved: Path) -> str:
    return (read_manifest(saved) or {}).get("version", "0.1.0")


def settings_in(saved: Path) -> dict[str, Any]:
    return (read_manifest(saved) or {}).get("settings") or {}


def run_file_in(folder: Path) -> dict[str, Any]:
    path = folder / RUN_FILE
    try:
        return dict(yaml.safe_load(path.read_bytes())) if path.is_file() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        raise UsageError(f"{path} is damaged. Mend it, or delete it: the run writes it again.") from None


def names_the_same_data(saved: Path, args: Settings) -> bool:
    """Whether the run was given the same files and columns, by a recipe that has the same flags for them."""
    now = as_json(dataclasses.asdict(args))
    before = {name: value for name, value in run_file_in(saved.parent).items() if name.endswith(DATA_FLAGS)}
    return bool(before) and all(name in now and _plain(now[name]) == _plain(value) for name, value in before.items())


def _plain(value: Any) -> Any:
    return Path(value) if value and isinstance(value, str) else value or None
