"""Recognise a run that rawloop 0.1 began. Some rows are now read differently, so their hash cannot identify it."""

import dataclasses
import glob
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rawloop.checkpoint.folders import ADAPTER, EXPORT, RUN_FILE, list_checkpoints
from rawloop.checkpoint.manifest import MANIFEST, read_manifest
from rawloop.distributed import rank_and_world
from rawloop.errors import UsageError
from rawloop.run.flags import ModelFlags, PrecisionFlags, RunFlags
from rawloop.run.model_identity import with_plain_paths

BEGUN_BY = "begun_by"  # a setting that such a run carries on into its later checkpoints
NOT_ABOUT_DATA = {field.name for kind in (RunFlags, ModelFlags, PrecisionFlags) for field in dataclasses.fields(kind)}
NOT_ABOUT_DATA |= {"dataloader_num_workers", "preview", "num_samples", "max_new_tokens", "sample_prompts", "num_beams"}
NOT_ABOUT_DATA -= {"model_name_or_path", "revision"}  # they name the tokenizer


def newest_saved(folder: Path) -> Path | None:
    return next(filter(read_manifest, [*list_checkpoints(folder).values(), folder / EXPORT, folder / ADAPTER]), None)


def is_released(saved: Path) -> bool:
    """Whether 0.1 itself saved this checkpoint or model."""
    return "version" not in (read_manifest(saved) or {"version": None})


def run_file_of(saved: Path) -> dict[str, Any]:
    path = saved.with_name(RUN_FILE)
    try:
        return dict(yaml.safe_load(path.read_bytes())) if path.is_file() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        raise UsageError(f"{path} is damaged. Mend it, or delete it: the run writes it again.") from None


def released_runs(args: Any) -> Iterator[Path]:
    """Yield the newest checkpoint of each run that 0.1 began with these settings, in `output_dir` or under runs/."""
    fixed = [field.name for field in dataclasses.fields(args) if field.metadata.get("fixed")]
    now = _as_json(args)
    for folder in [Path(args.output_dir).expanduser()] if args.output_dir else sorted(Path("runs").glob("*")):
        with suppress(UsageError):  # another run's damage is not this run's concern
            saved = newest_saved(folder)
            settings = with_plain_paths((read_manifest(saved) or {}).get("settings") or {} if saved else {})
            if saved and settings and (is_released(saved) or BEGUN_BY in settings):
                is_alike = all(settings.get(name, now[name]) == now[name] for name in fixed)
                if is_alike and (args.output_dir or _names_the_same_data(saved, args)):
                    yield saved


def released_runs_named_like(folder: Path, args: Any, batch: int) -> Iterator[Path]:
    """0.1 ended a default folder's name with a hash of the rows as it read them, so that part cannot be compared."""
    batches = batch, 0 if args.global_batch_size else batch * rank_and_world()[1]
    for saved in released_runs(args):
        settings = (read_manifest(saved) or {})["settings"]
        if saved.parent.name[:-8] == folder.name[:-8] and settings.get("global_batch_size") in batches:
            yield saved


def has_same_files(saved: Path, args: Any) -> bool:
    """Whether the run was given the same data flags, and no file that they name has been written since it saved."""
    saved_at = (saved / MANIFEST).stat().st_mtime
    named = _paths_in({name: value for name, value in _as_json(args).items() if name not in NOT_ABOUT_DATA})
    return _names_the_same_data(saved, args) and all(path.stat().st_mtime <= saved_at for path in named)


def _names_the_same_data(saved: Path, args: Any) -> bool:
    before, now = with_plain_paths(run_file_of(saved)), _as_json(args)
    return bool(before) and all(now.get(name) == value for name, value in before.items() if name not in NOT_ABOUT_DATA)


def _as_json(args: Any) -> dict[str, Any]:
    return with_plain_paths(json.loads(json.dumps(dataclasses.asdict(args), default=str)))


def _paths_in(settings: dict[str, Any]) -> Iterator[Path]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _paths_in(value)
        elif isinstance(value, str) and value and name.endswith(("_path", "chat_template")):
            path = Path(value).expanduser()
            found = path.iterdir() if path.is_dir() else [path, *map(Path, glob.glob(str(path), recursive=True))]
            yield from filter(Path.is_file, found)
