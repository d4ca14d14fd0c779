"""What makes a run the same run: its settings, its data and its script's code. They also name its default folder."""

import dataclasses
import glob
import json
import re
import shlex
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rawloop.checkpoint.loading import refuse_changes
from rawloop.checkpoint.run_folder import find_checkpoint
from rawloop.data.cache import short_hash
from rawloop.data.mixing import MixedRows
from rawloop.distributed import on_rank_zero
from rawloop.errors import UsageError, say
from rawloop.export.privacy import unhashed
from rawloop.models.named_models import CONTENTS, describe_models, refuse_other_model, with_plain_paths
from rawloop.run.flags import RunFlags
from rawloop.run.lock import lock_folder
from rawloop.run.released import names_the_same_data, newest_saved, run_file_in, settings_in, version_of
from rawloop.run.script import describe_script, is_edited
from rawloop.run.settings import Settings, values_of
from rawloop.version import __version__

DATA = ("data_path", "eval_data_path")
FIRST_READING = "first_reading"  # a setting: the rows that a run began with, if they are read differently since


def claim_folder(args: Settings, script: str, data: Any) -> tuple[Path, dict[str, Any]]:
    """Return the run's folder, locked, and the `settings` to save in its checkpoints. Every rank must call it.

    `args` is any dataclass with an `output_dir` and a `resume_edited`. A folder that holds a run with other settings,
    other `data` or another `script` is refused. `plan_run` does all this too.
    """

    def claim() -> tuple[Path, dict[str, Any]]:
        settings = identify(args, script, data_path=data)
        folder = choose_folder(args, script, settings, take_edited=values_of(args)["resume_edited"])
        lock_folder(folder)
        if checkpoint := find_checkpoint(folder):
            settings = continue_run(checkpoint, args, settings)
            say(f"Resuming from {checkpoint}")
        say(f"train: {summarise_data(data)}")
        return folder, settings

    return on_rank_zero(claim)


def identify(args: Settings, script: str, **data: Any) -> dict[str, Any]:
    """Return all that may not change when the run resumes. Data and models go by content, so they may move."""
    contents: dict[str, Any] = {name: _describe_data(rows) for name, rows in data.items()}
    values = values_of(args)
    contents |= {CONTENTS: describe_models(values), "script": describe_script(Path(script), values)}
    return with_plain_paths(_fixed_flags(args) | _plain_fields(args)) | contents


def choose_folder(args: Settings, script: str, settings: dict[str, Any], *, take_edited: bool, batch: int = 0) -> Path:
    """Return `output_dir`; by default, the folder of this very run if it has begun, and otherwise a new one."""
    values = values_of(args)
    if values["output_dir"]:
        return Path(values["output_dir"]).expanduser()
    own = _plain_fields(args) | {"script": settings["script"]}
    name = re.sub(r"[^\w.-]+", "_", values.get("run_name") or "")[:60]
    start = "-".join(filter(None, [Path(script).stem, name]))
    base = Path("runs") / f"{start}-{_name_hash(args, {key: settings[key] for key in DATA if key in settings}, batch)}"

    # Runs of edited scripts stand beside it, with a second hash.
    newest = [newest_saved(folder) for folder in base.parent.glob(f"{glob.escape(base.name)}*")]
    if not any(newest):  # a run whose rows were read differently when it began has another name
        others = _begun_alike(re.escape(start), args, batch)
        newest = [path for path in others if _may_have_these_rows(path, args, settings)]
    saved = sorted(filter(None, newest), key=lambda path: -path.stat().st_mtime)
    alike = [path for path in saved if _agrees(path, _plain_fields(args))]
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


def continue_run(saved: Path, args: Settings, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with which the checkpoint or the model in `saved` goes on. Another run's is refused."""
    take_edited = values_of(args)["resume_edited"]
    before = unhashed(_saved_settings(saved), settings)
    version = version_of(saved)
    reread = [name for name in DATA if version != __version__ and before.get(name) != settings.get(name)]
    models = sorted(before.get(CONTENTS, {}).keys() & settings[CONTENTS].keys())
    for flag in models:
        refuse_other_model(saved, flag, before[CONTENTS][flag], settings[CONTENTS][flag])
    compared = {"script", CONTENTS, *reread, *models}  # each has a check of its own here
    if "model_name_or_path" in models:
        compared.add("revision")
    # A run that has no record of a setting had its default, unless an edit that is asked for brings the setting in.
    implied = {field.name: field.default for field in dataclasses.fields(args) if field.name not in DATA}
    implied |= _plain_fields(args) if take_edited else {}
    refuse_changes(saved, _comparable(implied) | before, {k: v for k, v in settings.items() if k not in compared})
    if reread and not take_edited:
        raise UsageError(
            f"{saved} was trained on other rows:\n"
            f"  {reread[0]}: was {before.get(reread[0])!r}, now {settings[reread[0]]!r}\n"
            f"Unless the data has changed, this rawloop reads some rows differently than {version} did: see --preview "
            "and the changelog. Add --resume_edited to continue that run with the new reading, or use another "
            "--output_dir for a new run."
        )
    if reread:
        say(f"This rawloop reads some of the rows differently than {version} did. Going on with the new reading.")
    if not is_edited(saved, settings["script"]):
        if version != __version__:
            unknown = "" if before.get("script") else " It has no record of its script, so an edit would go unnoticed."
            say(f"{saved} was saved by rawloop {version}, and this is {__version__}.{unknown}")
    elif take_edited:
        say(f"The script has been edited since {saved} was saved. Going on with the edited one, as asked.")
    else:
        raise UsageError(
            f"The script, or a module of yours that it imports, has been edited since {saved} was saved. Add "
            "--resume_edited to continue that run with the edited code, or use another --output_dir for a new run."
        )
    first = _first_reading(saved)  # by this, the run is found again
    return settings if first == _reading_in(settings) else settings | {FIRST_READING: first}


def has_other_rows(saved: Path, settings: Mapping[str, Any]) -> bool:
    before = _saved_settings(saved)
    return any(before.get(name) != settings.get(name) for name in DATA)


def asked_batch(args: RunFlags) -> int:
    return args.global_batch_size or args.per_device_train_batch_size * args.gradient_accumulation_steps


def continued_run(args: RunFlags) -> Path | None:
    """Return a checkpoint of the run that this command goes on with, if that began with another reading of its rows."""
    if args.output_dir:
        found = [*filter(None, [newest_saved(Path(args.output_dir).expanduser())])]
    else:
        found = [path for path in _begun_alike(".*", args, asked_batch(args)) if names_the_same_data(path, args)]
        found = [path for path in found if run_file_in(path.parent).get("run_name") == args.run_name]
    is_asked = args.resume_edited or not args.do_train
    for path in found:
        if FIRST_READING in settings_in(path) or (is_asked and version_of(path) != __version__):
            return path
    return None


def summarise_data(rows: Any) -> str:
    if hasattr(rows, "summary"):
        return rows.summary()
    return f"{len(rows):,} rows" + ("" if _digest(rows) else "; on resuming, only their number can be compared")


def _describe_data(rows: Any) -> str | None:
    if rows is None:
        return None
    digest = _digest(rows)
    shares = f" ({rows.shares()})" if isinstance(rows, MixedRows) else ""
    return f"{len(rows)} rows{shares}" + (f", whose text and tokens hash to {digest[:12]}" if digest else "")


def _digest(rows: Any) -> str | None:
    """A dataset that loads its items on demand is not read here: that may take hours, and may draw random numbers."""
    if hasattr(rows, "digest"):
        return rows.digest
    if isinstance(rows, list | tuple | np.ndarray | Tensor):
        return short_hash([short_hash(_comparable(row, by_content=True)) for row in rows])
    return None


def _comparable(value: Any, *, by_content: bool = False) -> Any:
    """Return the value as JSON data that is the same in every process; `by_content`, with what its objects hold."""

    def plain(item: Any) -> Any:
        if isinstance(item, set | frozenset):
            return sorted(item, key=str)
        if isinstance(item, Mapping):
            return dict(item)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.asdict(item)
        if by_content and hasattr(item, "tobytes") and not isinstance(item, np.ndarray | np.generic):  # a picture
            return zlib.crc32(item.tobytes())
        if by_content and type(item).__repr__ is object.__repr__ and hasattr(item, "__dict__"):
            return vars(item)
        return item.tolist() if isinstance(item, Tensor | np.ndarray | np.generic) else str(item)

    return json.loads(re.sub(r" at 0x[0-9a-fA-F]+>", ">", json.dumps(value, default=plain)))


def _fixed_flags(args: Settings) -> dict[str, Any]:
    values = values_of(args)
    return {field.name: values[field.name] for field in dataclasses.fields(args) if field.metadata.get("fixed")}


def _plain_fields(args: Settings) -> dict[str, Any]:
    """Return the fields declared without `flag`. One that only gives a flag a new default follows that flag."""
    declared: dict[str, bool] = {}
    for kind in reversed(type(args).__mro__):
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            declared[field.name] = field.metadata.get("fixed", declared.get(field.name, True))
    plain = [field.name for field in dataclasses.fields(args) if "fixed" not in field.metadata]
    where = ("output_dir", "resume_edited", *DATA)
    values = values_of(args)
    return {name: _comparable(values[name]) for name in plain if declared[name] and name not in where}


def _saved_settings(saved: Path) -> dict[str, Any]:
    if "script" not in (settings := settings_in(saved)):  # then its plain fields are not there either
        settings = _comparable(run_file_in(saved.parent)) | settings
    return with_plain_paths(settings)


def _agrees(saved: Path, settings: Mapping[str, Any]) -> bool:
    """Whether the stored run has these values, as far as it has these settings."""
    before = unhashed(_saved_settings(saved), settings)
    return all(before.get(name, value) == value for name, value in settings.items())


def _name_hash(args: Settings, reading: Mapping[str, Any], batch: int) -> str:
    """Return the hash in a default folder's name. It leaves out the number of ranks, which may change.

    It leaves out defaults, so that a flag added later does not move existing runs. It also leaves out a model's
    content: one that has changed under its name must be refused, and not quietly begin a new run.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    chosen = with_plain_paths(_fixed_flags(args)) | dict(reading)
    return short_hash([{name: value for name, value in chosen.items() if value != defaults.get(name)}, batch])[:8]


def _first_reading(saved: Path) -> dict[str, Any]:
    """Return the settings about its rows that a run's default folder was named for."""
    settings = settings_in(saved)
    return settings.get(FIRST_READING) or _reading_in(settings)


def _reading_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings.get(name) or None for name in (*DATA, "apply_chat_template")}  # 0.2 named folders for it


def _begun_alike(start: str, args: Settings, batch: int) -> Iterator[Path]:
    """Yield the newest checkpoint of each run whose folder these flags would name, given its first rows.

    `start` is a pattern for what precedes the hashes in that name.
    """
    for folder in sorted(Path("runs").glob("*")):
        with suppress(UsageError):  # another run's damage is not this run's concern
            named = re.fullmatch(start + r"-([0-9a-f]{8})(-[0-9a-f]{6})?", folder.name)
            if named and (saved := newest_saved(folder)) and named[1] == _name_hash(args, _first_reading(saved), batch):
                yield saved


def _may_have_these_rows(saved: Path, args: Settings, settings: Mapping[str, Any]) -> bool:
    if not has_other_rows(saved, settings):
        return True
    if version_of(saved) == __version__:
        return False
    if run_file_in(saved.parent):
        return names_the_same_data(saved, args)
    # With no record of its files, all that is known is how many rows they had.
    then, now = (str(one.get("data_path")).partition(",")[0] for one in (_saved_settings(saved), settings))
    return then == now
