"""A folder that holds a PEFT adapter, where a model is expected: find its base, and put the two together."""

import copy
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from rawloop.checkpoint.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    OTHER_WEIGHTS,
    PREFIX,
    base_difference,
    rename_targets,
)
from rawloop.checkpoint.config_file import read_json
from rawloop.checkpoint.manifest import read_manifest
from rawloop.errors import UsageError, import_extra
from rawloop.folders import write_atomically
from rawloop.models.merging import merged_weights

BASE = "base_model_name_or_path"
BASE_PLACES = ".base_places"  # in a run's folder: where the base lies that adapter/ names by a relative path


def adapter_at(name: str | None) -> dict[str, Any] | None:
    """Return the adapter's config, with its `folder`, if `name` is a folder with an adapter and no whole model."""
    folder = Path(name or "").expanduser()
    if not name or not (folder / ADAPTER_CONFIG).is_file() or (folder / "config.json").exists():
        return None
    try:
        return {**json.loads((folder / ADAPTER_CONFIG).read_bytes()), "folder": folder}
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {folder / ADAPTER_CONFIG}: {error}.") from None


def base_of(adapter: dict[str, Any]) -> tuple[str, str | None]:
    """Return the name and the revision of the model that the adapter was trained on."""
    name = adapter.get(BASE)
    with suppress(OSError, ValueError, LookupError, TypeError):  # an adapter that is on its own has only the name
        place = read_json(adapter["folder"].resolve().with_name(BASE_PLACES))[str(name)]
        name = place if os.path.exists(place) else name
    if not isinstance(name, str) or adapter_at(name):
        raise UsageError(f"{adapter['folder'] / ADAPTER_CONFIG}: base_model_name_or_path must name a whole model.")
    return name, adapter.get("revision")


def note_base(run_folder: Path, name: str, place: str) -> None:
    """Let the run's adapter find the base of this name from any working directory."""
    write_atomically(run_folder / BASE_PLACES, json.dumps({name: place}))


def without_language_model(name: str) -> str:
    """Return what a module or a tensor of a model that also sees pictures is called in its language model alone."""
    return name.replace("language_model.", "", 1)


def _naming(model: Any) -> Callable[[str], str]:
    """An adapter that was saved for a whole model also fits its language model."""
    return str if any("language_model." in name for name in model.state_dict()) else without_language_model


def _tensors(path: Path, rename: Callable[[str], str]) -> dict[str, Any]:
    try:
        return {rename(name): tensor for name, tensor in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None


def load_own_tensors(model: Any, folder: Path) -> set[str]:
    """Copy in the tensors that the adapter holds whole, such as a classifier's head, and return their names."""
    weights, tied = model.state_dict(), getattr(model, "all_tied_weights_keys", {})
    stored = _tensors(folder / ADAPTER_WEIGHTS, _naming(model))
    stored = {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}
    fitting = {name for name in stored.keys() & weights.keys() if stored[name].shape == weights[name].shape}
    fitting -= {*tied, *tied.values()}  # only PEFT can set one of a tied pair
    model.load_state_dict({name: stored[name].float() for name in fitting}, strict=False, assign=True)
    return fitting


def attach(model: Any, config: Any, folder: Path) -> Any:
    """Return a `PeftModel` with this config, and with the folder's values wherever the model has not got them yet.

    If rawloop saved the adapter, a model that is not the base that it was trained on is refused.
    """
    peft = import_extra("peft", f"The adapter in {folder}")
    rename_targets(config, rename := _naming(model))
    own = {PREFIX + name for name in model.state_dict()}
    tied = {PREFIX + name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair}
    base, config.base_model_name_or_path = config.base_model_name_or_path, None
    wrapped = peft.get_peft_model(model, config, revision=config.revision)
    config.base_model_name_or_path = base  # PEFT puts the model's name there, and a diffusers model has none
    if changed := base_difference((read_manifest(folder) or {}).get("base") or {}, model):
        raise UsageError(
            f"{folder} holds an adapter for another base model than {base} is now: {changed} differs. Put that model "
            f"back, or name its new place as base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    state = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    stored = _tensors(folder / ADAPTER_WEIGHTS, rename)
    stored = {name: tensor for name, tensor in stored.items() if name not in own - tied}
    if wrong := [
        name for name in stored if ".lora_" in name and getattr(state.get(name), "shape", 0) != stored[name].shape
    ]:
        raise UsageError(f"The adapter in {folder} does not fit this model: see {wrong[0]}.")
    peft.set_peft_model_state_dict(wrapped, state | stored)
    if (folder / OTHER_WEIGHTS).exists():  # weights of the base that were trained beside the adapter
        others = _tensors(folder / OTHER_WEIGHTS, rename)
        model.load_state_dict({name.removeprefix(PREFIX): tensor for name, tensor in others.items()}, strict=False)
    return wrapped


def stored_config(folder: Path) -> Any:
    config = import_extra("peft", f"The adapter in {folder}").PeftConfig.from_pretrained(str(folder))
    config.inference_mode, config.task_type, config.auto_mapping = False, None, None  # it may now serve another task
    if config.base_model_name_or_path and (adapter := adapter_at(str(folder))):
        base = os.path.expanduser(base_of(adapter)[0])
        config.base_model_name_or_path = os.path.abspath(base) if os.path.exists(base) else base
    return config


def merge_into(model: Any, folder: Path) -> Any:
    wrapped = attach(model, stored_config(folder), folder)
    if "tie_word_embeddings" in merged_weights(model)[1]:  # PEFT would merge the head's adapter into the embeddings too
        head = getattr(head := model.get_output_embeddings(), "base_layer", head)
        head.weight, model.all_tied_weights_keys = copy.deepcopy(head.weight), {}
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model = wrapped.merge_and_unload().requires_grad_(True)
    vars(model).pop("peft_config", None)
    if hasattr(model, "name_or_path"):  # it is no longer its base
        model.name_or_path = model.config.name_or_path = str(folder)
    return model
