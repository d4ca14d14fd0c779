"""Settings in the sections `model`, `datasets` and `run`, which `--options a.b=value` can reach into."""

import dataclasses
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypeVar

import yaml

from rawloop.errors import UsageError
from rawloop.run.mixing import dataset_settings, naming
from rawloop.run.settings import YAML_NULL, Entry, fill_settings, read_command_line, read_yaml, yaml_entries
from rawloop.run.spellings import ALIASES

T = TypeVar("T")
MAPPING, TEXT = "tag:yaml.org,2002:map", "tag:yaml.org,2002:str"


def parse_sections(
    settings_class: type[T], dataset_class: type, model_names: Sequence[str], argv: Sequence[str] | None = None
) -> T:
    """Return the settings of the files, overruled by `--options`, overruled by the other flags.

    `model` and `run` hold ordinary settings, and each entry of `datasets` becomes a `dataset_class`. If `model` has a
    `target`, all its entries that are not in `model_names` go to `own_model`.
    """
    argv, options = _take_options(list(sys.argv[1:] if argv is None else argv))
    configs, flags = read_command_line(settings_class, argv)
    trees = [*map(read_yaml, configs), (_option_tree(options), "--options")]
    layers: list[list[Entry]] = []
    datasets: dict[str, list[list[Entry]]] = {}
    own_model: dict[str, Any] = {}
    for root, origin in trees:
        model, run, named = (_pop_section(root, name, origin) for name in ("model", "run", "datasets"))
        if own_model or {"target", "_target_"} & {key.value for key, _ in model.value}:
            own = [pair for pair in model.value if ALIASES.get(pair[0].value, pair[0].value) not in model_names]
            model.value = [pair for pair in model.value if pair not in own]
            root.value.append((yaml.ScalarNode(TEXT, "own_model"), yaml.MappingNode(MAPPING, own)))
        layers.append([entry for node in (root, model, run) for entry in yaml_entries(node, origin)])
        own_model = next(
            (text for name, text, _ in layers[-1] if name == "own_model" and isinstance(text, dict)), own_model
        )
        for name in [key.value for key, _ in named.value]:
            datasets.setdefault(name, []).append(yaml_entries(_pop_section(named, name, origin), origin))

    sources = {name: dataclasses.asdict(_dataset(dataset_class, name, parts)) for name, parts in datasets.items()}
    return fill_settings(settings_class, [*_merge_sections(layers), [("datasets", sources, "datasets")], flags])


def _dataset(dataset_class: type, name: str, layers: list[list[Entry]]) -> Any:
    with naming(name):
        return dataset_settings(dataset_class, _merge_sections(layers))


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


def _option_tree(options: list[tuple[str, str]]) -> yaml.MappingNode:
    root = yaml.MappingNode(MAPPING, [])
    for dotted, text in options:
        section, *names = dotted.split(".")
        if section not in ("model", "datasets", "run") or not names:
            raise UsageError(f"--options: {dotted} must begin with model., datasets. or run.")
        # What lies below a setting is a key of its own section, such as a name pattern, which may hold dots.
        depth = 2 if section == "datasets" else 1
        *parents, last = [section, *names[:depth], *([".".join(names[depth:])] if names[depth:] else [])]
        node = root
        for name in parents:
            child = _pop_section(node, name, "--options")
            node.value.append((yaml.ScalarNode(TEXT, name), child))
            node = child
        node.value = [pair for pair in node.value if pair[0].value != last]
        node.value.append((yaml.ScalarNode(TEXT, last), _option_value(text)))
    return root


def _option_value(text: str) -> yaml.Node:
    """A list or a section if it is written as one, and otherwise the very text, whatever YAML would make of it."""
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        node = None
    is_format = isinstance(node, yaml.MappingNode) and ": " not in text
    if isinstance(node, yaml.CollectionNode) and text[:1] in "[{" and not is_format:
        return node
    if not text:
        return yaml.ScalarNode(YAML_NULL, "")
    return yaml.ScalarNode(node.tag if isinstance(node, yaml.ScalarNode) and node.value == text else TEXT, text)


def _pop_section(parent: yaml.MappingNode, name: str, origin: str) -> yaml.MappingNode:
    found = [node for key, node in parent.value if key.value == name]
    parent.value = [pair for pair in parent.value if pair[0].value != name]
    if len(found) > 1:
        raise UsageError(f"{origin}: {name} is set twice.")
    if not found or found[0].tag == YAML_NULL:
        return yaml.MappingNode(MAPPING, [])
    if not isinstance(found[0], yaml.MappingNode):
        raise UsageError(f"{origin}: {name} must be a section of `name: value` lines.")
    return yaml.MappingNode(MAPPING, list(found[0].value))
