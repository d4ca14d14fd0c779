"""A folder that holds a PEFT adapter, where a model is expected: find its base, and put the two together."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from rawloop.checkpoint.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, OTHER_WEIGHTS, PREFIX, base_difference
from rawloop.checkpoint.config_file import read_json
from rawloop.checkpoint.manifest import read_manifest
from rawloop.errors import UsageError, import_extra
from rawloop.folders import write_atomically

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


def adapter_tensors(folder: Path, file: str = ADAPTER_WEIGHTS) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(folder / file)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot read {folder / file}: {error}.") from None


def load_own_tensors(model: Any, folder: Path) -> set[str]:
    """Copy in the tensors that the adapter holds whole, such as a classifier's head, and return their names."""
    weights, tied = model.state_dict(), getattr(model, "all_tied_weights_keys", {})
    stored = {name.removeprefix(PREFIX): tensor for name, tensor in adapter_tensors(folder).items()}
    fitting = {name for name in stored.keys() & weights.keys() if stored[name].shape == weights[name].shape}
    fitting -= {*tied, *tied.values()}  # only PEFT can set one of a tied pair
    model.load_state_dict({name: stored[name].float() for name in fitting}, strict=False, assign=True)
    return fitting


def attach(model: Any, config: Any, folder: Path) -> Any:
    """Return a `PeftModel` with this config, and with the folder's values wherever the model has not got them yet.

    If rawloop saved the adapter, a model that is not the base that it was trained on is refused.
    """
    peft = import_extra("peft", f"The adapter in {folder}")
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
    stored = {name: tensor for name, tensor in adapter_tensors(folder).items() if name not in own - tied}
    if wrong := [
        name for name in stored if ".lora_" in name and getattr(state.get(name), "shape", 0) != stored[name].shape
    ]:
        raise UsageError(f"The adapter in {folder} does not fit this model: see {wrong[0]}.")
    peft.set_peft_model_state_dict(wrapped, state | stored)
    if (folder / OTHER_WEIGHTS).exists():  # weights of the base that were trained beside the adapter
        others = {name.removeprefix(PREFIX): tensor for name, tensor in adapter_tensors(folder, OTHER_WEIGHTS).items()}
        model.load_state_dict(others, strict=False)
    return wrapped


def stored_config(folder: Path) -> Any:
    config = import_extra("peft", f"The adapter in {folder}").PeftConfig.from_pretrained(str(folder))
    config.inference_mode, config.task_type = False, None  # it may now serve another task
    if config.base_model_name_or_path and (adapter := adapter_at(str(folder))):
        base = os.path.expanduser(base_of(adapter)[0])
        config.base_model_name_or_path = os.path.abspath(base) if os.path.exists(base) else base
    return config


def merge_into(model: Any, folder: Path) -> Any:
    model = attach(model, stored_config(folder), folder).merge_and_unload().requires_grad_(True)
    vars(model).pop("peft_config", None)
    if hasattr(model, "name_or_path"):  # it is no longer its base
        model.name_or_path = model.config.name_or_path = str(folder)
    return model
