"""What makes a run the same run: its settings, its data and its script's code. They also name its default folder."""

import dataclasses
import glob
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rawloop.checkpoint.folders import find_checkpoint
from rawloop.checkpoint.loading import refuse_changes
from rawloop.checkpoint.manifest import read_manifest
from rawloop.data.cache import short_hash
from rawloop.distributed import on_rank_zero
from rawloop.errors import UsageError, say
from rawloop.run.lock import lock_folder
from rawloop.run.model_identity import CONTENTS, describe_models, refuse_other_model, with_plain_paths
from rawloop.run.released import has_same_files, is_released, newest_saved, released_runs_named_like, run_file_of
from rawloop.run.script import describe_script, is_edited
from rawloop.version import __version__

DATA = ("data_path", "eval_data_path")


def claim_folder(args: Any, script: str, data: Any) -> tuple[Path, dict[str, Any]]:
    """Return the run's folder, locked, and the `settings` to save in its checkpoints. Every rank must call it.

    `args` is any dataclass with an `output_dir` and a `resume_edited`. A folder that holds a run with other settings,
    other `data` or another `script` is refused. `plan_run` does all this too.
    """

    def claim() -> tuple[Path, dict[str, Any]]:
        settings = identify(args, script, data_path=data)
        folder = choose_folder(args, script, settings, take_edited=args.resume_edited)
        lock_folder(folder)
        if checkpoint := find_checkpoint(folder):
            refuse_other_run(checkpoint, args, settings)
            say(f"Resuming from {checkpoint}")
        say(f"train: {summarise_data(data)}")
        return folder, settings

    return on_rank_zero(claim)


def identify(args: Any, script: str, **data: Any) -> dict[str, Any]:
    """Return all that may not change when the run resumes. Data and models go by content, so they may move."""
    fixed = {field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.metadata.get("fixed")}
    contents: dict[str, Any] = {name: _describe_data(rows) for name, rows in data.items()}
    contents |= {CONTENTS: describe_models(args), "script": describe_script(Path(script), vars(args))}
    return with_plain_paths(fixed | _plain_fields(args)) | contents


def choose_folder(args: Any, script: str, settings: dict[str, Any], *, take_edited: bool, batch: int = 0) -> Path:
    """Return `output_dir`; by default, the folder of this very run if it has begun, and otherwise a new one."""
    if args.output_dir:
        return Path(args.output_dir).expanduser()
    # Defaults are left out of the hash, so that a flag added later does not move existing runs. So are the ranks.
    own = _plain_fields(args) | {"script": settings["script"]}
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    chosen = {name: value for name, value in settings.items() if name not in own and value != defaults.get(name)}
    del chosen[CONTENTS]  # a model that has changed under its name must be refused, not quietly begin a new run
    name = re.sub(r"[^\w.-]+", "_", getattr(args, "run_name", None) or "")[:60]
    base = Path("runs") / "-".join(filter(None, [Path(script).stem, name, short_hash([chosen, batch])[:8]]))

    # Runs of edited scripts stand beside it, with a second hash.
    newest = [newest_saved(folder) for folder in base.parent.glob(f"{glob.escape(base.name)}*")]
    if batch and not any(newest):
        newest = [path for path in released_runs_named_like(base, args, batch) if _is_same_data(path, args, settings)]
    saved = sorted(filter(None, newest), key=lambda path: -path.stat().st_mtime)
    alike = [
        path for path in saved if all(_saved_settings(path).get(k, v) == v for k, v in _plain_fields(args).items())
    ]
    same = [path for path in alike if not is_edited(path, settings["script"])]
    if same or (alike and take_edited):
        return (same or alike)[0].parent
    if alike:
        say(
            f"{Path(script).name} or a module of yours has been edited, so this is a new run. To continue the old "
            f"one with the edited code instead, add: --output_dir {shlex.quote(str(alike[0].parent))} --resume_edited"
        )
    is_first = not saved and not _plain_fields(args) and (settings["script"] or {}).get("shipped_as")
    return base if is_first else base.with_name(f"{base.name}-{short_hash(own)[:6]}")


def refuse_other_run(saved: Path, args: Any, settings: Mapping[str, Any]) -> None:
    """Raise an error unless these settings and this script continue the checkpoint or the model in `saved`."""
    before = _saved_settings(saved)
    reread = [name for name in DATA if is_released(saved) and before.get(name) != settings.get(name)]
    models = sorted(before.get(CONTENTS, {}).keys() & settings[CONTENTS].keys())
    for flag in models:
        refuse_other_model(saved, flag, before[CONTENTS][flag], settings[CONTENTS][flag])
    compared = ("script", CONTENTS, *reread, *models, *(["revision"] if "model_name_or_path" in models else []))
    # A run that has no record of a setting had its default, unless an edit that is asked for brings the setting in.
    implied = {field.name: field.default for field in dataclasses.fields(args) if field.name not in DATA}
    implied |= _plain_fields(args) if args.resume_edited else {}
    refuse_changes(saved, _comparable(implied) | before, {k: v for k, v in settings.items() if k not in compared})
    if reread and not (args.resume_edited or has_same_files(saved, args)):
        raise UsageError(
            f"{saved} was trained on other data:\n"
            f"  {reread[0]}: was {before.get(reread[0])!r}, now {settings[reread[0]]!r}\n"
            "If the files have only been moved or copied, the cause is that this rawloop reads some rows differently "
            "than 0.1 did. Then add --resume_edited to continue. Otherwise use another --output_dir."
        )
    if reread:
        say("This rawloop reads some of the rows differently than 0.1 did. The run goes on with the new reading.")
    version = (read_manifest(saved) or {}).get("version", "0.1.0")
    if not is_edited(saved, settings["script"]):
        if version != __version__:
            unknown = "" if before.get("script") else " It has no record of its script, so an edit would go unnoticed."
            say(f"{saved} was saved by rawloop {version}, and this is {__version__}.{unknown}")
    elif args.resume_edited:
        say(f"The script has been edited since {saved} was saved. Going on with the edited one, as asked.")
    else:
        raise UsageError(
            f"The script, or a module of yours that it imports, has been edited since {saved} was saved. Add "
            "--resume_edited to continue that run with the edited code, or use another --output_dir for a new run."
        )


def summarise_data(rows: Any) -> str:
    if hasattr(rows, "summary"):
        return rows.summary()
    return f"{len(rows):,} rows" + ("" if _digest(rows) else "; on resuming, only their number can be compared")


def _describe_data(rows: Any) -> str | None:
    if rows is None:
        return None
    digest = _digest(rows)
    return f"{len(rows)} rows" + (f", whose text and tokens hash to {digest[:12]}" if digest else "")


def _digest(rows: Any) -> str | None:
    """A dataset that loads its items on demand is not read here: that may take hours, and may draw random numbers."""
    if hasattr(rows, "digest"):
        return rows.digest
    if isinstance(rows, list | tuple | np.ndarray | Tensor):
        return short_hash([short_hash(_comparable(row)) for row in rows])
    return None


def _comparable(value: Any) -> Any:
    """Return the value as JSON data that is the same in every process."""

    def plain(item: Any) -> Any:
        if isinstance(item, set | frozenset):
            return sorted(item, key=str)
        if isinstance(item, Mapping):
            return dict(item)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.asdict(item)
        return item.tolist() if isinstance(item, Tensor | np.ndarray | np.generic) else str(item)

    return json.loads(re.sub(r" at 0x[0-9a-fA-F]+>", ">", json.dumps(value, default=plain)))


def _plain_fields(args: Any) -> dict[str, Any]:
    """Return the fields declared without `flag`. One that only gives a flag a new default follows that flag."""
    declared: dict[str, bool] = {}
    for kind in reversed(type(args).__mro__):
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            declared[field.name] = field.metadata.get("fixed", declared.get(field.name, True))
    plain = [field.name for field in dataclasses.fields(args) if "fixed" not in field.metadata]
    where = ("output_dir", "resume_edited", *DATA)
    return {name: _comparable(getattr(args, name)) for name in plain if declared[name] and name not in where}


def _saved_settings(saved: Path) -> dict[str, Any]:
    settings = (read_manifest(saved) or {}).get("settings") or {}
    if is_released(saved):  # 0.1 kept plain fields there
        settings = _comparable(run_file_of(saved)) | settings
    return with_plain_paths(settings)


def _is_same_data(saved: Path, args: Any, settings: Mapping[str, Any]) -> bool:
    before = _saved_settings(saved)
    return all(before.get(name) == settings.get(name) for name in DATA) or (
        is_released(saved) and has_same_files(saved, args)
    )
