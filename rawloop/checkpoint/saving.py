"""Save a model, its optimizer and any other state of a loop, from any number of ranks."""

import json
import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rawloop.checkpoint import adapters
from rawloop.checkpoint.optimizer_state import Optimizers, optimizer_to_json, optimizers_by_key
from rawloop.checkpoint.run_folder import rotate
from rawloop.checkpoint.state import snapshot
from rawloop.checkpoint.tensorfile import to_json
from rawloop.checkpoint.weights import named_weights, unwrap, weights_file, weights_to_store, write_config
from rawloop.checkpoint.writer import SPLITTABLE, STATE_TENSORS, write_files
from rawloop.errors import UsageError

STATE_TREE = "state.json"
RESERVED = (*SPLITTABLE, adapters.ADAPTER_WEIGHTS, adapters.OTHER_WEIGHTS)


def save_checkpoint(
    output_dir: str | os.PathLike[str],
    step: int,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    beside: Mapping[str, nn.Module] | None = None,
    state: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    settings: Mapping[str, Any] | None = None,
    keep: int | None = None,
    score: float | None = None,
    background: bool = False,
) -> Path:
    """Write `output_dir/checkpoint-<step>`, whole or not at all, and return its path. Every rank must call it.

    `optimizer` may be a list of several. `beside` names modules trained with the model, such as an extra head; each
    gets its own `<name>.safetensors`. `state` names other things to restore: anything with a `state_dict`, tensors,
    numbers, a `torch.Generator`, and dicts and lists of those. Rank 0's copy is the one saved. `settings` is JSON data
    for `load_checkpoint` to compare. With `keep`, older checkpoints are deleted afterwards, except the one with the
    highest `score`. Of a PEFT model, only the adapter and whatever else is trained are saved.

    With `background`, it returns once the tensors are copied to host memory, and the folder appears later. The next
    save or load waits for it, and raises any error. After the last save, call `wait_for_save`.
    """
    if not isinstance(step, int) or step < 0 or (keep is not None and keep < 1):
        raise UsageError(f"step must be a whole number and keep at least 1 or None, but got {step!r} and {keep!r}.")
    folder, modules, model = Path(output_dir) / f"checkpoint-{step}", modules_by_file(model, beside), unwrap(model)
    score = None if score is None or math.isnan(score) else float(score)
    manifest: dict[str, Any] = {"step": step, "score": score, "settings": as_json(settings)}
    files = {name: weights_to_store(module) for name, module in modules.items()}
    if adapters.has_adapter(model):
        del files[weights_file(model)]
        files = adapters.adapter_files(model) | files
        manifest["base"] = adapters.base_sample(model)

    tensors: dict[str, Tensor] = {}
    tree: dict[str, Any] = {}
    if state:
        tree["state"] = {name: to_json(snapshot(item), name, tensors) for name, item in state.items()}
    for key, one in optimizers_by_key(optimizer).items():
        tree[key] = optimizer_to_json(modules, one, tensors)
    if tree:
        files[STATE_TENSORS] = tensors

    def write_small_files(staging: Path) -> None:
        if tree:
            (staging / STATE_TREE).write_text(json.dumps(tree), encoding="utf-8")
        (adapters.write_adapter_config if adapters.has_adapter(model) else write_config)(model, staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)

    afterwards = partial(rotate, folder.parent, step, keep) if keep else lambda: None
    unchecked = fixed_tensors(modules) | tensors.keys()
    write_files(folder, files, manifest, write_small_files, unchecked, background=background, afterwards=afterwards)
    return folder


def fixed_tensors(modules: Mapping[str, nn.Module]) -> set[str]:
    """Return the names of the tensors that are not trained. Buffers, such as masks, may hold infinities on purpose."""
    return {name for one in modules.values() for name, tensor in named_weights(one).items() if not tensor.requires_grad}


def as_json(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return json.loads(json.dumps(dict(settings or {}), default=str))


def modules_by_file(model: nn.Module, beside: Mapping[str, nn.Module] | None) -> dict[str, nn.Module]:
    for name in beside or {}:
        if not name.isidentifier() or f"{name}.safetensors" in RESERVED:
            raise UsageError(f"beside: {name!r} cannot name a file of weights. Use a plain word.")
    others = {f"{name}.safetensors": unwrap(module) for name, module in (beside or {}).items()}
    return {weights_file(unwrap(model)): unwrap(model), **others}
