"""Settings in the sections `model`, `datasets` and `run`, which `--options a.b=value` can reach into."""

import dataclasses
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypeVar, cast

import yaml

from rawloop.errors import UsageError
from rawloop.run.datasets import each
from rawloop.run.settings import Entry, fill_settings, read_command_line, read_yaml, yaml_entries
from rawloop.run.spellings import ALIASES
from rawloop.run.yaml_text import TAG, Scalar, parse_yaml, scalar

T = TypeVar("T")


def parse_sections(
    settings_class: type[T], dataset_class: type, model_names: Sequence[str], argv: Sequence[str] | None = None
) -> T:
    """Return the settings of the files, overruled by `--options`, overruled by the other flags.

    `model` and `run` hold ordinary settings, and each entry of `datasets` becomes a `dataset_class`. If `model` has a
    `target`, all its entries that are not in `model_names` go to `own_model`.
    """
    argv, options = _take_options(list(sys.argv[1:] if argv is None else argv))
    configs, flags = read_command_line(settings_class, argv)
    layers: list[list[Entry]] = []
    datasets: dict[str, list[list[Entry]]] = {}
    has_own_model = False
    for root in [*map(read_yaml, configs), _option_tree(options)]:
        model, run, named = (_pop_section(root, name) for name in ("model", "run", "datasets"))
        has_own_model = has_own_model or "target" in model or "_target_" in model
        own = {key: model.pop(key) for key in [*model] if has_own_model and ALIASES.get(key, key) not in model_names}
        settings = [*root.items(), *model.items(), *run.items(), *([("own_model", own)] if own else [])]
        layers.append(yaml_entries(settings))
        has_own_model = has_own_model or any(name == "own_model" and value for name, value, _ in layers[-1])
        for name in [*named]:
            datasets.setdefault(str(name), []).append(yaml_entries(_pop_section(named, name).items()))

    filled: Any = each(lambda parts: fill_settings(dataset_class, _merge_sections(parts), of="dataset"), datasets)
    sources = {name: dataclasses.asdict(one) for name, one in filled.items()}
    return fill_settings(settings_class, [*_merge_sections(layers), [("datasets", sources, "datasets")], flags])


def _merge_sections(layers: list[list[Entry]]) -> list[list[Entry]]:
    """Let a later layer change one argument of the user's class without losing the others."""
    sections: dict[str, dict[str, Any]] = {}
    for entries in layers:
        for index, (name, text, where) in enumerate(entries):
            if isinstance(text, dict):
                sections[name] = sections.get(name, {}) | text
                entries[index] = name, sections[name], where
    return layers


def _take_options(argv: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the other arguments, and the options: `a.b=value ...`, or names and values in turn."""
    options: list[tuple[str, str]] = []
    argv = [part for word in argv for part in (word.split("=", 1) if word.startswith("--options=") else [word])]
    while "--options" in argv:
        start = argv.index("--options")
        words = list(takewhile(lambda word: not word.startswith("--"), argv[start + 1 :]))
        del argv[start : start + 1 + len(words)]
        if words and all("=" in word for word in words):
            options += [(name, value) for name, _, value in (word.partition("=") for word in words)]
        elif words and "=" not in words[0] and len(words) % 2 == 0:
            options += zip(words[::2], words[1::2], strict=True)
        else:
            raise UsageError("--options takes settings such as run.seed=1 datasets.vqa.weight=2.")
    return argv, options


def _option_tree(options: list[tuple[str, str]]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for dotted, text in options:
        section, *names = dotted.split(".")
        if section not in ("model", "datasets", "run") or not names:
            raise UsageError(f"--options: {dotted} must begin with model., datasets. or run.")
        # What lies below a setting is a key of its own section, such as a name pattern, which may hold dots.
        depth = 2 if section == "datasets" else 1
        path = [section, *names[:depth], *([".".join(names[depth:])] if names[depth:] else [])]
        *parents, last = (_as_typed(name) for name in path)
        parent = root
        for name in parents:
            parent[name] = _pop_section(parent, name)
            parent = parent[name]
        parent[last] = _option_value(text)
    return root


def _option_value(text: str) -> Any:
    """A list or a section if it is written as one, and otherwise the very text, whatever YAML would make of it."""
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        node = None
    is_format = isinstance(node, yaml.MappingNode) and ": " not in text
    is_collection = isinstance(node, yaml.CollectionNode) and text[:1] in "[{" and not is_format
    if not text or is_collection or (isinstance(node, yaml.ScalarNode) and node.value == text):
        return parse_yaml(text, "--options")
    return _as_typed(text)


def _as_typed(text: str) -> Scalar:
    return scalar(yaml.ScalarNode(TAG + "str", text), "--options")


def _pop_section(parent: dict[str, Any], name: str) -> dict[str, Any]:
    key = next((key for key in parent if key == name), name)
    if not isinstance(section := parent.pop(name, None), dict | None):
        raise UsageError(f"{cast(Scalar, key).where}: {name} must be a section of `name: value` lines.")
    return section or {}
