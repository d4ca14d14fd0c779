"""Fill a dataclass from its defaults, then a YAML file, then flags, converting by declared type."""

import dataclasses
import math
import sys
import textwrap
import types
import typing
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, TypeVar

from rawloop.checkpoint.run_folder import RUN_FILE
from rawloop.data.files import read_text
from rawloop.errors import UsageError, say, suggest
from rawloop.run.flag_groups import in_groups
from rawloop.run.spellings import ALIASES, SWITCHES, outdated_by, respelt
from rawloop.run.yaml_text import Scalar, as_arguments, as_entries, parse_yaml

T = TypeVar("T")
Raw = str | list[str] | dict[str, Any] | None
Entry = tuple[str, Raw, str]  # a name as written, its text, and where it stands

# A wheel has the recipes inside the package, and a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
RECIPES = (_PACKAGE if (_PACKAGE / "recipes" / "configs").is_dir() else _PACKAGE.parent) / "recipes"
CONFIG_FLAGS = ("config", "config_path", "cfg_path")
SWITCH_OR_AUTO = bool | Literal["auto"]
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
RUN_FILE_KEYS = {"stop_after_step", "ddp_timeout", "resume_from_checkpoint", "seed"}  # nobody writes all these by hand


class Settings(Protocol):
    """An instance of any dataclass. After parsing it is plain data, which the library only reads."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


def values_of(settings: Settings) -> dict[str, Any]:
    """Return every setting by its name. Unlike `dataclasses.asdict`, it copies nothing."""
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}


def flag(
    default: Any,
    help: str,
    *,
    fixed: bool = False,
    low: float | None = None,
    high: float | None = None,
    commas: bool = True,
) -> Any:
    """Declare a setting. A `fixed` one may not change when a run resumes; `low` and `high` are inclusive bounds.

    A list may be written with `commas` unless its items are free text.
    """
    metadata = {"help": help, "fixed": fixed, "low": low, "high": high, "commas": commas}
    return dataclasses.field(default=default, metadata=metadata)


def presets() -> dict[str, Path]:
    """Return the YAML presets that come with rawloop, by name."""
    return {path.stem: path for path in sorted(RECIPES.glob("configs/*.yaml"))}


def parse_settings(settings_class: type[T], argv: Sequence[str] | None = None) -> T:
    """Return the settings that the command line asks for; with `--help`, list them and exit."""
    configs, flags = read_command_line(settings_class, argv)
    return fill_settings(settings_class, [*(yaml_entries(read_yaml(config).items()) for config in configs), flags])


def read_command_line(settings_class: type, argv: Sequence[str] | None) -> tuple[list[str], list[Entry]]:
    """Return the files that it names, and its other flags."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if "--help" in argv or "-h" in argv:
        say(_help(settings_class))
        raise SystemExit(0)
    return files_and_flags(argv, typing.get_type_hints(settings_class))


def fill_settings(settings_class: type[T], layers: list[list[Entry]], *, of: str = "recipe") -> T:
    """Return the defaults, overruled by each layer in turn. An error says what they are the settings `of`."""
    kinds = typing.get_type_hints(settings_class)
    idle = getattr(settings_class, "WITHOUT_EFFECT", ())
    if ignored := [name for entries in layers for name, _, _ in entries if name in idle]:
        say(f"warning: these settings are known but have no effect here: {', '.join(ignored)}")
    values: dict[str, Any] = {}
    given: set[str] = set()
    for entries in layers:
        layer = _convert_layer([entry for entry in entries if entry[0] not in idle], settings_class, kinds, of)
        outdated = outdated_by(layer, values)
        values = {name: value for name, value in values.items() if name not in outdated} | layer
        given = (given - layer.keys()) | _asked_for(layer, entries, settings_class)
    if "tag" not in kinds and (tag := values.pop("tag", None)):
        values["run_name"] = "-".join(filter(None, [values.get("run_name"), tag]))
    settings = settings_class(**values)
    if hasattr(settings, "refuse_given"):
        settings.refuse_given(given & values.keys())
    return settings


def _asked_for(layer: dict[str, Any], entries: list[Entry], settings_class: type) -> set[str]:
    """Return the settings that the user chose in this layer.

    A run's own run.yaml lists every setting, so it chooses none. An edited copy chooses those that are not defaults.
    """
    if not layer.keys() >= RUN_FILE_KEYS:
        return set(layer)
    _, _, where = entries[0]
    is_copy = Path(where.rpartition(", line ")[0]).name != RUN_FILE
    return {name for name in layer if is_copy and layer[name] != getattr(settings_class, name, None)}


def files_and_flags(argv: list[str], kinds: dict[str, Any]) -> tuple[list[str], list[Entry]]:
    """Take all words from `argv`, and return the files that they name and the other flags."""
    entries: list[Entry] = []
    while argv:
        word = argv.pop(0)
        if not word.startswith("--"):
            if argv or not word.lower().endswith((".yaml", ".yml")):
                raise UsageError(f"Unexpected argument {word!r}. Settings are written --name value; see --help.")
            word = f"--config={word}"
        written, equals, text = word[2:].partition("=")
        name = written.replace("-", "_")
        field = name if name in kinds else ALIASES.get(name, name)
        kind = bool if name in SWITCHES and name != field else _without_none(kinds.get(field, str))
        texts = [text] if equals else []
        while argv and not argv[0].startswith("--") and (not texts or typing.get_origin(kind) is tuple):
            if (kind is bool or texts) and argv[0].lower().endswith((".yaml", ".yml")):
                break
            texts.append(argv.pop(0))
        if not texts and kind is not bool and (name in CONFIG_FLAGS or field in kinds):
            raise UsageError(f"--{written} needs a value.")
        texts = texts or ["true"]  # a switch needs no value
        entries.append((name, texts if len(texts) > 1 else texts[0], f"--{written}"))
    configs = [str(text) for name, text, _ in entries if name in CONFIG_FLAGS]
    return configs, [entry for entry in entries if entry[0] not in CONFIG_FLAGS]


def read_yaml(config: str) -> dict[str, Any]:
    """Return the settings of a file or a preset, not yet converted."""
    path = Path(config).expanduser()
    if not path.is_file():
        if config not in presets():
            raise UsageError(f"--config: no file or preset named {config}.{suggest(path.stem, presets())}")
        path = presets()[config]
    root = parse_yaml(read_text(path, limit=2**20), str(path), is_file=True)
    if root is None:
        raise UsageError(f"{path} holds no settings.")
    if not isinstance(root, dict):
        raise UsageError(f"{path}: expected lines of the form `name: value`, with a space after the colon.")
    return root


def yaml_entries(settings: Iterable[tuple[str, Any]]) -> list[Entry]:
    """Return names and values as one layer, in which no setting may stand twice under any spelling."""
    entries: dict[str, Entry] = {}
    for key, value in settings:
        place = f"{key.where}: " if isinstance(key, Scalar) else ""
        if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
            raise UsageError(f"{place}{key} takes plain values. Quote text that holds `: `.")
        name = key.strip().lower().replace("-", "_").replace(" ", "_")
        if name in entries:
            raise UsageError(f"{place}{name} is set twice.")
        entries[name] = (name, value, f"{place}{key}")
    return list(entries.values())


def _section(text: Raw, kind: Any, where: str) -> dict[str, Any]:
    """A `dict[str, dict]` names sections of rawloop's own settings. Any other holds arguments for the user's code."""
    section = parse_yaml(text, where) if isinstance(text, str) else text
    if not isinstance(section, dict):
        raise UsageError(f"{where} must be a section of plain values, such as {{target: my_data.Rows, size: 10}}.")
    return as_entries(section) if typing.get_origin(typing.get_args(kind)[1]) is dict else as_arguments(section)


def _convert_layer(entries: list[Entry], settings_class: Any, kinds: dict[str, Any], of: str) -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(settings_class)}
    layer: dict[str, Any] = {}
    spelt: dict[str, tuple[str, str]] = {}
    for written, text, where in entries:
        name, text = respelt(written, text, fields, partial(_convert, text, where=where))
        if name not in fields:
            hint = suggest(written, fields, "--" if where.startswith("--") and ": " not in where else "")
            hint = hint or (" See --help." if of == "recipe" else f" It takes {', '.join(fields)}.")
            raise UsageError(f"{where} is not a setting of this {of}.{hint}")
        alias = None if written == name else written
        if alias == "local_rank" or (text is None and name in getattr(settings_class, "DEFAULT_IF_EMPTY", ())):
            continue
        if alias == "tag":
            layer["tag"] = _convert(text, str | None, where)
            continue
        if alias in SWITCHES and text != alias:  # switched off, it gives way to any other choice
            layer.setdefault(name, text)
            continue
        if isinstance(text, str) and not fields[name].metadata.get("commas", True):
            text = [text]
        value = _convert(text, kinds[name], where)
        low, high = fields[name].metadata.get("low"), fields[name].metadata.get("high")
        if value is not None and ((low is not None and value < low) or (high is not None and value > high)):
            allowed = f"at least {low}" if high is None else f"between {low} and {high}"
            raise UsageError(f"{where} must be {allowed}, but is {text}.")
        if name in spelt and spelt[name][0] != written and layer[name] != value:
            raise UsageError(f"{spelt[name][1]} and {where} both set {name}, to different values.")
        layer[name], spelt[name] = value, (written, where)
    return layer


def _without_none(kind: Any) -> Any:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return next(option for option in typing.get_args(kind) if option is not type(None))
    return kind


def _convert(text: Any, declared: Any, where: str) -> Any:
    kind = _without_none(declared)
    if not isinstance(text, str | list | dict | None):  # an entry of `datasets` holds plain data, not text
        text = str(text).lower() if isinstance(text, bool) else str(text)
    if typing.get_origin(kind) is dict and text not in (None, "none"):
        return _section(text, kind, where)
    if isinstance(text, dict):
        raise UsageError(f"{where} takes a plain value, not a section. Quote text that holds `: ` or starts with {{.")
    if typing.get_origin(kind) is tuple:
        if text in (None, "", "none"):
            return ()
        items = text if isinstance(text, list) else str(text).split(",")
        return tuple(_convert(item, typing.get_args(kind)[0], where) for item in items)
    is_none = text is None or (kind is not str and str(text).lower() in ("none", "null"))
    if is_none and type(None) in typing.get_args(declared):
        return None
    if not isinstance(text, str):
        raise UsageError(f"{where} needs one value.")
    if kind in (str, Path):
        return kind(text)
    word = text.strip().lower()
    if typing.get_origin(kind) is Literal:
        choices = typing.get_args(kind)
        word = "no" if word == "false" else word  # what YAML writers make of `no`
        for choice in choices:
            if str(choice).lower() == word:
                return choice
        raise UsageError(f"{where} is {text!r}; choose from {_describe(kind)}.{suggest(word, map(str, choices))}")
    if declared == SWITCH_OR_AUTO and word == "auto":
        return word
    if kind is bool and word in BOOLEANS:
        return BOOLEANS[word]
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    if kind is float and math.isfinite(number):
        return number
    if kind is int and number.is_integer():
        return int(word) if word.isdecimal() else int(number)
    raise UsageError(f"{where} must be {_describe(declared)}, but is {text!r}.")


def _describe(declared: Any) -> str:
    kind = _without_none(declared)
    if declared == SWITCH_OR_AUTO:
        return "auto, true or false"
    if typing.get_origin(kind) is Literal:
        return ", ".join(map(str, typing.get_args(kind)))
    if typing.get_origin(kind) is tuple:
        return f"any of: {_describe(typing.get_args(kind)[0])}"
    return {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, "text")


def _help(settings_class: Any) -> str:
    kinds, entries = typing.get_type_hints(settings_class), {"config": "  --config  (a YAML file, or a preset's name)"}
    for field in dataclasses.fields(settings_class):
        if field.metadata.get("help") == "":  # accepted only to be refused with a reason
            continue
        shown = str(field.default).lower() if isinstance(field.default, bool) else field.default
        default = "" if shown in (None, "", ()) else f"; default {shown}"
        lines = textwrap.wrap(field.metadata.get("help", ""), 110, initial_indent=" " * 6, subsequent_indent=" " * 6)
        entries[field.name] = "\n".join([f"  --{field.name}  ({_describe(kinds[field.name])}{default})", *lines])
    return "\n\n".join([(sys.modules[settings_class.__module__].__doc__ or "").strip(), *in_groups(entries)]).strip()
