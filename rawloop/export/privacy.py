"""Keep the paths of this machine, and the text of a run's settings, out of the folders that people upload."""

import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from rawloop.checkpoint.adapters import ADAPTER_CONFIG
from rawloop.checkpoint.config_file import read_json, write_json
from rawloop.checkpoint.manifest import read_manifest
from rawloop.checkpoint.saving import as_json
from rawloop.data.cache import cache_dir, short_hash
from rawloop.export.card import CHOICES
from rawloop.models.adapter_folders import BASE, adapter_at, note_base
from rawloop.models.named_models import CONTENTS, MODEL_FLAGS, starting_flag

# These describe the data, the models and the script by their content.
DESCRIPTIONS = ("data_path", "eval_data_path", "first_reading", CONTENTS, "script")


def hashed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with a hash in place of each free text, which is enough to tell the same run again."""

    def may_stay(name: str, value: Any) -> bool:
        if name in MODEL_FLAGS and isinstance(value, str):  # DPO finds its reference by this name
            return not _is_a_sample(value)
        return not value or isinstance(value, int | float) or name in DESCRIPTIONS or value in CHOICES.get(name, ())

    return {name: value if may_stay(name, value) else _hashed(value) for name, value in as_json(settings).items()}


def unhashed(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return an export's settings, with the value from `settings` wherever the export has the hash of that."""
    same = {name: value for name, value in as_json(settings).items() if saved.get(name) == _hashed(value)}
    return {**saved, **same}


def _hashed(value: Any) -> str:
    return f"a value that hashes to {short_hash(value)}"


def _is_a_sample(name: str) -> bool:
    """A recipe that is given no model may name one that it generated."""
    return Path(name).is_relative_to(cache_dir())


def drop_local_paths(folder: Path) -> None:
    """Remove from the configs where their files once lay. transformers notes that, and never needs it again."""

    def without_paths(fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: without_paths(value) for name, value in fields.items() if not _is_local_path(name, value)}

    for path in folder.glob("*config.json"):
        if path.name != ADAPTER_CONFIG and (fields := without_paths(read_json(path))) != read_json(path):
            write_json(path, fields)


def _is_local_path(name: str, value: Any) -> bool:
    names_a_place = name.endswith(("_path", "_file", "_dir")) and isinstance(value, str)
    return names_a_place and bool(PureWindowsPath(value).root)  # it takes both kinds of slash


def name_base_as_typed(folder: Path, settings: Mapping[str, Any]) -> None:
    """Give an adapter's local base the name that the user typed. Its full path goes into the run's folder."""
    config = read_json(folder / ADAPTER_CONFIG)
    if not os.path.isabs(place := config.get(BASE) or "") or not (typed := settings.get(starting_flag(settings))):
        return
    name = _typed_name(Path(place), typed)
    write_json(folder / ADAPTER_CONFIG, config | {BASE: name})
    if name != place:
        note_base(folder.parent, name, place)


def _typed_name(place: Path, typed: str) -> str:
    names = [typed]
    if adapter := adapter_at(typed):  # it went on training, so its base was typed for an earlier run
        if not os.path.isabs(adapter[BASE]):
            return adapter[BASE]
        earlier = (read_manifest(adapter["folder"]) or {}).get("settings") or {}
        names.append(earlier.get(starting_flag(earlier)) or typed)
    for name in [*names, "."]:
        start = Path(os.path.abspath(os.path.expanduser(name)))
        if place.is_relative_to(start) and start != start.parent and not _is_a_sample(str(place)):
            return str(Path(name) / place.relative_to(start))
    return place.name
