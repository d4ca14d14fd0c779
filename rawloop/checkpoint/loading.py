"""Restore a model, its optimizer and any other state of a loop, on any number of ranks."""

import json
import os
from collections.abc import Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from rawloop.checkpoint import adapters
from rawloop.checkpoint.manifest import read_manifest
from rawloop.checkpoint.optimizer_state import Optimizers, load_optimizer, match_optimizer, optimizers_by_key
from rawloop.checkpoint.run_folder import find_checkpoint
from rawloop.checkpoint.saving import STATE_TENSORS, STATE_TREE, as_json, modules_by_file
from rawloop.checkpoint.state import restore, snapshot
from rawloop.checkpoint.tensorfile import Growth, exists, from_json, grown, read_shapes, read_tensor, to_json
from rawloop.checkpoint.weights import WEIGHTS, class_of, named_weights, unwrap, weights_file
from rawloop.checkpoint.writer import wait_for_save
from rawloop.distributed import on_rank_zero, rank_and_world, shard_like
from rawloop.errors import UsageError


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    beside: Mapping[str, nn.Module] | None = None,
    state: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> int:
    """Restore in place and return the step saved, or 0 if there is no checkpoint yet. Every rank must call it.

    `path` is one checkpoint, or a folder of them, whose newest whole one is used. A checkpoint that does not fit the
    model, the optimizer or `settings` is refused before anything changes. A number cannot change in place, so it is
    replaced in the `state` dict: read it from there.
    """
    wait_for_save()
    folder = on_rank_zero(partial(find_checkpoint, Path(path)))
    if folder is None:
        return 0
    return read_folder(folder, model, optimizer, beside=beside, state=state, settings=settings)


def read_folder(
    folder: Path,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    beside: Mapping[str, nn.Module] | None = None,
    state: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> int:
    """As `load_checkpoint`, from exactly `folder`. The caller has checked that the files it needs are whole."""
    manifest = read_manifest(folder)
    if manifest is None:
        raise UsageError(f"Rank {rank_and_world()[0]} cannot read {folder}. All nodes must share that storage.")
    if settings is not None:
        refuse_changes(folder, manifest.get("settings") or {}, settings)

    modules, model = modules_by_file(model, beside), unwrap(model)
    files = {name: named_weights(module) for name, module in modules.items()}
    if adapters.ADAPTER_WEIGHTS in manifest["files"]:
        if not adapters.has_adapter(model):
            raise UsageError(f"{folder} holds an adapter, but this model has none. Add LoRA as when it was saved.")
        if changed := on_rank_zero(lambda: adapters.base_difference(manifest.get("base") or {}, model)):
            raise UsageError(f"{folder} holds an adapter for another base model: {changed} differs.")
        del files[weights_file(model)]
        files |= adapters.adapter_files(model, manifest.get("places", {}))
    has_tree = (optimizer or state) and STATE_TREE in manifest["files"]
    tree = json.loads((folder / STATE_TREE).read_text(encoding="utf-8")) if has_tree else {}
    absent = [name for name in files if not exists(folder / name)]
    absent += [name for name in state or {} if name not in tree.get("state", {})]
    optimizers = optimizers_by_key(optimizer)
    absent += [key for key in optimizers if key not in tree]
    if absent:
        raise UsageError(f"{folder} was saved without {' and '.join(absent)}, so it cannot be resumed exactly.")

    growth = None if "version" in manifest else _vocabulary_growth(folder, model)
    converted = _load_converted(folder, model, files.pop(WEIGHTS)) if manifest.get("converted") else {}
    weights = {folder / name: _match_weights(folder / name, tensors, growth) for name, tensors in files.items()}
    for key, one in optimizers.items():
        match_optimizer(folder, tree[key], modules, one)
    for key, one in optimizers.items():
        load_optimizer(partial(read_tensor, folder / STATE_TENSORS, growth=growth), tree[key], modules, one)
        if "version" not in manifest:  # 0.1 did not note the rates that groups were given, and treated them as equal
            for group in one.param_groups:
                group["given_lr"] = float(one.defaults.get("lr", 0))
    with torch.no_grad():
        for file, tensors in weights.items():
            for name, tensor in tensors.items():
                tensor.copy_(read_tensor(file, name, like=tensor, copy=False, growth=growth))
        for tensor, value in converted.items():
            tensor.copy_(shard_like(value, tensor))
    if state:
        _load_state(folder / STATE_TENSORS, tree["state"], state)
    return manifest["step"]


def read_state(folder: Path, name: str) -> Any:
    """Return one item of a checkpoint's `state` without restoring anything, or None if it has none of that name."""
    saved = json.loads((folder / STATE_TREE).read_text(encoding="utf-8")).get("state", {})
    return from_json(saved.get(name), partial(read_tensor, folder / STATE_TENSORS))


def _vocabulary_growth(folder: Path, model: Any) -> Growth:
    """0.1 did not grow the embeddings for added tokens. What it saved is read with zeros in their rows."""
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return None
    saved = model.config.from_pretrained(folder)
    before, now = (getattr(config.get_text_config(), "vocab_size", 0) for config in (saved, model.config))
    return (before, now) if now > before else None


def _load_converted(folder: Path, model: Any, weights: dict[str, Tensor]) -> dict[Tensor, Tensor]:
    """Return the value for each of the model's tensors from an export under other names, which only its class reads."""
    stored = class_of(model).from_pretrained(folder).state_dict()
    if wrong := [name for name, tensor in weights.items() if name not in stored or stored[name].shape != tensor.shape]:
        raise UsageError(f"{folder} does not fit this model: it lacks {wrong[0]}, or has it in another shape.")
    return {tensor: stored[name] for name, tensor in weights.items()}


def _load_state(file: Path, saved: dict[str, Any], state: Mapping[str, Any]) -> None:
    # Tensors that are sharded now, such as an average of sharded weights, must be read as shards.
    present: dict[str, Tensor] = {}
    for name, item in state.items():
        to_json(snapshot(item), name, present)
    for name, item in state.items():
        restored = restore(item, from_json(saved[name], lambda key: read_tensor(file, key, like=present.get(key))))
        if restored is not item:
            cast(MutableMapping[str, Any], state)[name] = restored


def refuse_changes(folder: Path, saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Raise an error that names each setting whose value is not the saved one. One that was not saved was None."""
    changes = [
        f"  {name}: was {repr(saved[name]) if name in saved else 'not set'}, now {value!r}"
        for name, value in as_json(settings).items()
        if saved.get(name) != value
    ]
    if changes:
        advice = "Change them back to continue that run, or use another output_dir for a new one."
        raise UsageError("\n".join([f"{folder} was trained with other settings:", *changes, advice]))


def _match_weights(file: Path, weights: dict[str, Tensor], growth: Growth) -> dict[str, Tensor]:
    """Return each of the model's tensors once, under a name that the checkpoint has."""
    shapes = {name: grown(shape, growth) for name, shape in read_shapes(file).items()}
    stored_as = {id(tensor): name for name, tensor in weights.items() if name in shapes}
    faults = [f"{name} is not in the model" for name in shapes if name not in weights]
    for name, tensor in weights.items():
        if id(tensor) not in stored_as:
            faults.append(f"{name} is not in the checkpoint")
        elif name in shapes and shapes[name] != tuple(tensor.shape):
            faults.append(f"{name} was {shapes[name]} and is now {tuple(tensor.shape)}")
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise UsageError(f"{file} does not fit this model: {'; '.join(faults[:5])}{more}.")
    return {name: weights[name] for name in stored_as.values()}
