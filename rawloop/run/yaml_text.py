"""YAML with every name and value kept as it was typed, because YAML itself reads `no` as false and `010` as 8."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from rawloop.errors import UsageError

TAG = "tag:yaml.org,2002:"


class Scalar(str):
    """A name or a value as it was typed."""

    node: yaml.ScalarNode
    where: str  # the file and line, or the flag


def scalar(node: yaml.ScalarNode, where: str) -> Scalar:
    text = Scalar(node.value)
    text.node, text.where = node, where
    return text


def parse_yaml(text: str, origin: str, *, is_file: bool = False) -> Any:
    """Return dicts, lists, `Scalar`s and None. A name that a section has twice is an error, at any depth."""

    def place(mark: yaml.Mark | None) -> str:
        return f"{origin}, line {mark.line + 1}" if is_file and mark else origin

    def value_of(node: yaml.Node | None) -> Any:
        if node is None or node.tag == TAG + "null":
            return None
        if isinstance(node, yaml.ScalarNode):
            return scalar(node, place(node.start_mark))
        return [*map(value_of, node.value)] if isinstance(node, yaml.SequenceNode) else section_of(node)

    def section_of(node: yaml.Node) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, item in node.value:
            where, value = place(key.start_mark), value_of(item)
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{where}: expected `name: value`.")
            if key.tag == TAG + "merge":
                for section in value if isinstance(value, list) else [value]:
                    if not isinstance(section, dict):
                        raise UsageError(f"{where}: << takes a section, or a list of them.")
                    inherited = section | inherited
            elif key.value in own:
                raise UsageError(f"{where}: {key.value} is set twice.")
            else:
                own[scalar(key, where)] = value
        return inherited | own

    try:
        return value_of(yaml.compose(text, yaml.SafeLoader))
    except RecursionError:
        raise UsageError(f"{origin}: not valid YAML (nested too deeply).") from None
    except yaml.YAMLError as error:
        where, problem = place(getattr(error, "problem_mark", None)), getattr(error, "problem", error)
        raise UsageError(f"{where}: not valid YAML ({problem}).") from None


def as_arguments(value: Any) -> Any:
    """Return plain data for the user's own code. That declares no types, so each value is what it looks like."""
    if isinstance(value, Mapping):
        # A name that is a whole number stays one, as in `{0: negative}`. Any other is text.
        names = (typed if type(typed := _without_loss(key)) is int else str(key) for key in value)
        return dict(zip(names, map(as_arguments, value.values()), strict=True))
    if isinstance(value, list):
        return [*map(as_arguments, value)]
    return _by_its_looks(value) if isinstance(value, Scalar) else value


def as_entries(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Return plain data for sections of rawloop's own settings, in which each value still shows how it was typed."""
    return {
        str(name): {str(key): _without_loss(entry[key]) for key in entry} if isinstance(entry, Mapping) else None
        for name, entry in sections.items()
    }


def _by_its_looks(text: Scalar) -> Any:
    kind = text.node.tag.removeprefix(TAG)
    if kind == "str" and not text.node.style and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", text):
        return float(text)
    if kind in ("timestamp", "value", "merge") or (kind in ("int", "float") and ":" in text):  # YAML's 1:30 is 90
        return str(text)
    try:
        if kind == "int" and re.fullmatch(r"[-+]?[\d_]+", text):
            return int(text.replace("_", ""))
        return yaml.constructor.SafeConstructor().construct_object(text.node, deep=True)
    except (yaml.YAMLError, ValueError, LookupError):
        raise UsageError(f"{text.where}: {text} is not a plain value. Put it in quotes.") from None


def _without_loss(value: Any) -> Any:
    """A number or a boolean stays text unless it would be written again just as it was typed."""
    if isinstance(value, list):
        return [*map(_without_loss, value)]
    if not isinstance(value, Scalar):
        return as_arguments(value)
    typed = _by_its_looks(value)
    return typed if isinstance(typed, int | float) and json.dumps(typed) == value else str(value)
