"""The model that training began from, and where the trained one fits into it.

A class may read only part of its base: the language model of one that also sees pictures, or all but a draft head.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import WeightConverter, rename_source_key

from rawloop.checkpoint.adapters import has_adapter
from rawloop.checkpoint.config_file import files_of, quietly, read_json
from rawloop.checkpoint.tensorfile import Growth, computed_later, exists, grown, read_shapes, read_tensor
from rawloop.checkpoint.weights import WEIGHTS, class_of, weights_to_store
from rawloop.distributed import rank_and_world
from rawloop.errors import UsageError, say
from rawloop.export.base_files import download_files, wanted_files
from rawloop.export.stored_names import as_stored
from rawloop.models.adapter_folders import adapter_at, base_of, without_language_model
from rawloop.models.fingerprint import describe_model
from rawloop.models.named_models import CONTENTS, starting_flag
from rawloop.models.resizing import vocabulary_of


@dataclass
class Base:
    name: str | None
    revision: str | None = None  # only a model of the hub has one
    folder: Path | None = None  # only while it holds what training began from
    files: list[Path] = field(default_factory=list)  # those to copy
    whole: Any = None  # its config, if only its language model was loaded
    places: dict[str, str] = field(default_factory=dict)  # where that model's modules lie in it
    unread: dict[str, Tensor] | None = None  # the tensors that were never loaded; None if they cannot be kept
    prefixes: tuple[str, str] = ("", "")  # what a tensor's name loses and gains in its files

    def spelt(self, name: str) -> str:
        return self.prefixes[1] + name.removeprefix(self.prefixes[0])


def find_base(model: Any, settings: Mapping[str, Any]) -> Base:
    """Return the whole model that `model` began from. No fault of that one may keep the trained one from its export."""
    flag = starting_flag(settings)
    named = settings.get(flag, getattr(getattr(model, "config", None), "_name_or_path", None))
    if not named:
        return Base(None)
    base, recorded = Base(named), settings.get(CONTENTS, {}).get(flag, {})
    try:
        name, commit = base_of(adapter) if (adapter := adapter_at(named)) else (named, recorded.get("commit"))
        base = Base(name, commit or describe_model(name, weights=False).get("commit"))
        if isinstance(model, transformers.PreTrainedModel):
            folder = files_of(name, base.revision)
            if not folder or (recorded and describe_model(named, commit) != recorded):
                raise UsageError("it has changed or gone since the run began")
            _look_into(folder, base, model)
    except Exception as error:  # each family checks its config in its own way
        say(f"warning: the export lacks whatever was not loaded from {base.name}, such as a picture tower: {error}.")
    return base


def _look_into(folder: Path, base: Base, model: Any) -> None:
    if base.revision:
        download_files(str(base.name), base.revision, folder)
    fields, family = read_json(folder / "config.json"), model.config.model_type
    is_part = model.can_generate() and family == (fields.get("text_config") or {}).get("model_type")
    has_same_head = is_part or class_of(model).__name__ in (fields.get("architectures") or ())
    base.folder, base.files = folder, wanted_files(folder, embeds=has_same_head or model.base_model is model)
    if is_part:
        whole = _on_meta(getattr(transformers, fields["architectures"][0]), folder)
        places = {without_language_model(f"{name}."): name for name, _ in whole.named_modules()}
        base.whole, base.places = whole.config, {name: places[f"{name}."] for name, _ in model.named_children()}
    is_plain = exists(folder / WEIGHTS) and not (
        fields.get("quantization_config") or fields.get("transformers_weights")
    )
    was_loaded = getattr(model, "_weight_conversions", None) is not None
    if has_same_head and is_plain and was_loaded:
        _find_unread(folder, base, model)
    elif is_part:
        raise UsageError("the model did not come from unquantised safetensors files")


def _find_unread(folder: Path, base: Base, model: Any) -> None:
    """The class is built as the base describes it, so a layer that the run removed does not count as unread."""
    shapes, blank, prefix = read_shapes(folder / WEIGHTS), _on_meta(class_of(model), folder), model.base_model_prefix
    blank._weight_conversions = changes = model._weight_conversions
    names, own = as_stored(blank, weights_to_store(blank)), blank.state_dict()
    spellings = [Base(None, prefixes=pair) for pair in (("", ""), ("", f"{prefix}."), (f"{prefix}.", ""))]
    best = max(spellings, key=lambda spelling: len(shapes.keys() & map(spelling.spelt, names)))
    if base.whole and (absent := {*map(best.spelt, names)} - shapes.keys()):
        raise UsageError(f"its files have no {min(absent)}")
    converters = [change for change in changes if isinstance(change, WeightConverter)]
    renamings = [change for change in changes if change not in converters]
    sizes, unread = (vocabulary_of(blank.config), vocabulary_of(model.config)), {}
    growth = sizes if sizes[1] > sizes[0] else None
    # A loader may take the type of a file's first tensor for all, so none may be narrower than the trained ones.
    narrowest = torch.float32 if has_adapter(model) else model.dtype
    for name in sorted(shapes):
        if name not in own and rename_source_key(name, renamings, converters, prefix, own)[0] not in own:
            dtype = read_tensor(folder / WEIGHTS, name, copy=False).dtype
            dtype = torch.promote_types(dtype, narrowest) if dtype.is_floating_point else dtype
            unread[name] = computed_later(grown(shapes[name], growth), dtype, partial(_read, folder, name, growth))
    base.unread, base.prefixes = unread, best.prefixes


def _on_meta(kind: Any, folder: Path) -> Any:
    with quietly(), torch.device("meta"):
        return kind(kind.config_class.from_pretrained(folder))


def _read(folder: Path, name: str, growth: Growth) -> Tensor:
    """A draft head's own embeddings get rows of zeros for added tokens. Only rank 0 writes, and has this folder."""
    return torch.empty(0) if rank_and_world()[0] else read_tensor(folder / WEIGHTS, name, copy=False, growth=growth)
