"""The model that training began from, and where the trained one fits into it.

A class may read only part of its base: the language model of one that also sees pictures, or all but a draft head.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from rawloop.checkpoint.config_file import files_of, quietly, read_json
from rawloop.checkpoint.tensorfile import computed_later, exists, grown, read_shapes, read_tensor
from rawloop.checkpoint.weights import WEIGHTS, class_of, weights_to_store
from rawloop.errors import UsageError, is_rank_zero, say
from rawloop.export.base_files import download_files
from rawloop.export.stored_names import stored_names
from rawloop.models.adapter_folders import adapter_at, base_of, without_language_model
from rawloop.models.fingerprint import describe_model
from rawloop.models.named_models import CONTENTS, starting_flag
from rawloop.models.resizing import vocabulary_of


@dataclass(frozen=True)
class Base:
    """A base has a `revision` only on the hub, and a `folder` only while that holds what training began from."""

    name: str | None = None
    revision: str | None = None
    folder: Path | None = None
    is_same_task: bool = False  # false for a model with a new head, or without the base's
    config: Any = None  # of a larger base, whose language model was trained
    places: dict[str, str] = field(default_factory=dict)  # where that model's modules lie in it
    unread: dict[str, Tensor] | None = None  # meta tensors for all that was not loaded; None if they cannot be kept
    prefixes: tuple[str, str] = ("", "")  # what the trained tensors' names lose and gain in the base's files


def find_base(model: Any, settings: Mapping[str, Any]) -> Base:
    """Return the whole model that `model` began from. No fault of that one may keep the trained one from its export."""
    flag = starting_flag(settings)
    named = settings.get(flag, getattr(getattr(model, "config", None), "_name_or_path", None))
    recorded, base = settings.get(CONTENTS, {}).get(flag, {}), Base(named or None)
    if not named:
        return base
    try:
        name, commit = base_of(adapter) if (adapter := adapter_at(named)) else (named, recorded.get("commit"))
        commit = None if Path(name).expanduser().exists() else commit or describe_model(name).get("commit")
        base = Base(name, commit)
        if isinstance(model, transformers.PreTrainedModel):
            folder = files_of(name, commit)
            if not folder or (recorded and describe_model(named, commit) != recorded):
                raise UsageError("it has changed or gone since the run began")
            if commit:
                download_files(name, commit, folder)
            base = _fit(model, replace(base, folder=folder))
            if base.is_same_task:
                base = _with_unread(model, base, folder)
    except Exception as error:  # each family checks its config in its own way
        say(
            f"warning: the export lacks any tensor of {base.name} that was not loaded, such as a picture tower: {error}"
        )
    return base


def _fit(model: Any, base: Any) -> Base:
    fields = read_json(base.folder / "config.json")
    is_part = model.config.model_type == (fields.get("text_config") or {}).get("model_type") != fields["model_type"]
    if not (is_part and model.can_generate()):
        return replace(base, is_same_task=class_of(model).__name__ in (fields.get("architectures") or ()))
    whole = _on_meta(getattr(transformers, fields["architectures"][0]), base.folder)
    places = {without_language_model(f"{name}."): name for name, _ in whole.named_modules()}
    places = {name: places[f"{name}."] for name, _ in model.named_children()}
    return replace(base, is_same_task=True, config=whole.config, places=places)


def _with_unread(model: Any, base: Base, folder: Path) -> Base:
    """The class is built as the base describes it, so a layer that the run removed does not count as unread."""
    fields = read_json(folder / "config.json")
    if not exists(folder / WEIGHTS) or fields.get("quantization_config") or fields.get("transformers_weights"):
        if base.places:
            raise UsageError("its weights are quantised, or are not in model.safetensors")
        return base
    shapes, blank = read_shapes(folder / WEIGHTS), _on_meta(class_of(model), folder)
    blank._weight_conversions = getattr(model, "_weight_conversions", None)
    needed, prefix = stored_names(blank, weights_to_store(blank)), f"{model.base_model_prefix}."
    for prefixes in (("", ""), ("", prefix), (prefix, "")):  # `from_pretrained` takes all three
        if all(respelt(name, prefixes) in shapes for name in needed):
            read = {respelt(name, prefixes) for name in stored_names(blank, blank.state_dict())}
            growth = vocabulary_of(blank.config), vocabulary_of(model.config)
            unread = {name: _to_read(folder / WEIGHTS, name, growth) for name in sorted(shapes.keys() - read)}
            return replace(base, unread=unread, prefixes=prefixes)
    raise UsageError(f"its files do not name the tensors as {class_of(model).__name__} saves them")


def _on_meta(kind: Any, folder: Path) -> Any:
    with quietly(), torch.device("meta"):
        return kind(kind.config_class.from_pretrained(folder))


def _to_read(path: Path, name: str, growth: tuple[int, int]) -> Tensor:
    """A draft head with its own embeddings gets rows of zeros for added tokens."""
    stored = read_tensor(path, name, copy=False)
    return computed_later(grown(stored.shape, growth), stored.dtype, partial(_read, path, name, growth))


def _read(path: Path, name: str, growth: tuple[int, int]) -> Tensor:
    """Only rank 0 writes an export, and other nodes may keep the base elsewhere."""
    return read_tensor(path, name, copy=False, growth=growth) if is_rank_zero() else torch.empty(0)


def respelt(name: str, prefixes: tuple[str, str]) -> str:
    return prefixes[1] + name.removeprefix(prefixes[0])
