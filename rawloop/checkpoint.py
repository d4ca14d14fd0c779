"""Save and restore a model, its optimizer and any other state of a loop, on any number of ranks."""

import copy
import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rawloop.distributed import on_rank_zero, rank_and_world
from rawloop.errors import UsageError
from rawloop.folders import find_checkpoint, publish, rotate
from rawloop.manifest import read_manifest
from rawloop.state import restore, snapshot
from rawloop.tensorfile import (
    Growth,
    from_json,
    gathered,
    grown,
    in_file_order,
    read_shapes,
    read_tensor,
    shard_like,
    to_json,
    write_tensors,
)

WEIGHTS, STATE_TENSORS, STATE_TREE = "model.safetensors", "state.safetensors", "state.json"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"  # the only name that its from_pretrained looks for
# These choose a kernel, not a result, so they follow the machine that resumes.
KERNEL_OPTIONS = ("fused", "foreach", "capturable")
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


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
) -> Path:
    """Write `output_dir/checkpoint-<step>`, whole or not at all, and return its path. Every rank must call it.

    `optimizer` may be a list of several. `beside` names modules trained with the model, such as an extra head; each
    gets its own `<name>.safetensors`. `state` names other things to restore: anything with a `state_dict`, tensors,
    numbers, a `torch.Generator`, and dicts and lists of those. Rank 0's copy is the one saved. `settings` is JSON data
    for `load_checkpoint` to compare. With `keep`, older checkpoints are deleted afterwards, except the one with the
    highest `score`.
    """
    if not isinstance(step, int) or step < 0 or (keep is not None and keep < 1):
        raise UsageError(f"step must be a whole number and keep at least 1 or None, but got {step!r} and {keep!r}.")
    folder = Path(output_dir) / f"checkpoint-{step}"
    score = None if score is None or math.isnan(score) else float(score)
    manifest = {"step": step, "score": score, "settings": _as_json(settings)}
    write_folder(folder, manifest, model, optimizer, beside=beside, state=state, tokenizer=tokenizer)
    if keep is not None:
        on_rank_zero(partial(rotate, folder.parent, step, keep))
    return folder


def write_folder(
    folder: Path,
    manifest: dict[str, Any],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    beside: Mapping[str, nn.Module] | None = None,
    state: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    convert: Callable[..., tuple[dict[str, Tensor], Iterator[Tensor]] | None] | None = None,
) -> None:
    """Write a checkpoint, or with no optimizer and state an export, to exactly `folder`. Every rank must call it.

    `convert(model, weights)` may return other names and shapes for the model's file, and their values.
    """
    modules = _modules_by_file(model, beside)
    files = {name: in_file_order(_weights_to_store(module)) for name, module in modules.items()}
    tensors: dict[str, Tensor] = {}
    tree: dict[str, Any] = {}
    if state:
        tree["state"] = {name: to_json(snapshot(item), name, tensors) for name, item in state.items()}
    for key, one in _optimizers_by_key(optimizer).items():
        tree[key] = _optimizer_to_json(modules, one, tensors)
    if tree:
        files[STATE_TENSORS] = in_file_order(tensors)
    contents = {name: gathered(layout.values()) for name, layout in files.items()}
    if convert and WEIGHTS in files and (converted := convert(modules[WEIGHTS], files[WEIGHTS])):
        (files[WEIGHTS], contents[WEIGHTS]), manifest = converted, manifest | {"converted": True}
    values = chain.from_iterable(contents.values())
    # Buffers, such as masks, may hold infinities on purpose.
    exempt = {
        name for one in modules.values() for name, tensor in _named_weights(one).items() if not tensor.requires_grad
    }

    def write(staging: Path) -> None:
        for name, layout in files.items():
            write_tensors(staging / name, layout, _finite(layout, values, exempt) if name in modules else values)
        if tree:
            (staging / STATE_TREE).write_text(json.dumps(tree), encoding="utf-8")
        _write_config(_unwrap(model), staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)

    def publish_and_drain() -> None:
        try:
            publish(folder, write, manifest)
        finally:
            deque(values, maxlen=0)  # after a failed write, the other ranks are still waiting in the gathers

    if rank_and_world()[0] != 0:
        deque(values, maxlen=0)
    on_rank_zero(publish_and_drain)


def _finite(names: Iterable[str], values: Iterator[Tensor], exempt: set[str]) -> Iterator[Tensor]:
    """Pass the weights on. Broken ones must not be exported, nor push the last good checkpoint out."""
    for name, value in zip(names, values, strict=False):
        is_checked = name not in exempt and value.numel() and value.is_floating_point() and value.element_size() > 1
        if is_checked and not all(map(math.isfinite, value.aminmax())):
            raise UsageError(f"the weight {name} is not finite. Try a lower --learning_rate, or fp32")
        yield value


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

    modules = _modules_by_file(model, beside)
    has_tree = (optimizer or state) and STATE_TREE in manifest["files"]
    tree = json.loads((folder / STATE_TREE).read_text(encoding="utf-8")) if has_tree else {}
    absent = [name for name in modules if name not in manifest["files"]]
    absent += [name for name in state or {} if name not in tree.get("state", {})]
    optimizers = _optimizers_by_key(optimizer)
    absent += [key for key in optimizers if key not in tree]
    if absent:
        raise UsageError(f"{folder} was saved without {' and '.join(absent)}, so it cannot be resumed exactly.")

    # 0.1 did not grow the embeddings for added tokens. What it saved is read with zeros in their rows.
    growth = None if "version" in manifest else getattr(_unwrap(model), "vocabulary_growth", None)
    converted = _load_converted(folder, modules.pop(WEIGHTS)) if manifest.get("converted") else {}
    weights = {folder / name: _match_weights(folder / name, module, growth) for name, module in modules.items()}
    for key, one in optimizers.items():
        _match_optimizer(folder, tree[key], modules, one)
    for key, one in optimizers.items():
        _load_optimizer(folder, tree[key], modules, one, growth)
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


def _load_converted(folder: Path, model: Any) -> dict[Tensor, Tensor]:
    """Return the value for each of the model's tensors from an export under other names, which only its class reads."""
    kind: Any = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    stored, weights = kind.from_pretrained(folder).state_dict(), _named_weights(model)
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
    """Raise an error that names each setting whose value is not the saved one. A newly added one is let through."""
    changes = [
        f"  {name}: was {saved[name]!r}, now {value!r}"
        for name, value in _as_json(settings).items()
        if name in saved and saved[name] != value
    ]
    if changes:
        advice = "Change them back to continue that run, or use another output_dir for a new one."
        raise UsageError("\n".join([f"{folder} was trained with other settings:", *changes, advice]))


def _as_json(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return json.loads(json.dumps(dict(settings or {}), default=str))


def _modules_by_file(model: nn.Module, beside: Mapping[str, nn.Module] | None) -> dict[str, nn.Module]:
    for name in beside or {}:
        if not name.isidentifier() or f"{name}.safetensors" in (WEIGHTS, DIFFUSERS_WEIGHTS, STATE_TENSORS):
            raise UsageError(f"beside: {name!r} cannot name a file of weights. Use a plain word.")
    others = {f"{name}.safetensors": _unwrap(module) for name, module in (beside or {}).items()}
    return {DIFFUSERS_WEIGHTS if _is_diffusers(_unwrap(model)) else WEIGHTS: _unwrap(model), **others}


def _is_diffusers(model: nn.Module) -> bool:
    return any(
        kind.__module__.startswith("diffusers.") and kind.__name__ == "ModelMixin" for kind in type(model).__mro__
    )


def _unwrap(model: nn.Module) -> nn.Module:
    while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
        model = model.module if isinstance(model, DistributedDataParallel) else model.get_submodule("_orig_mod")
    return model


def _plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _named_weights(model: nn.Module) -> dict[str, Tensor]:
    return {_plain_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def _weights_to_store(model: nn.Module) -> dict[str, Tensor]:
    """Leave out only the names that `from_pretrained` ties again; any other module's state dict stays complete."""
    weights = _named_weights(model)
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    return {name: tensor for name, tensor in weights.items() if weights.get(ties.get(name, "")) is not tensor}


def _match_weights(file: Path, model: nn.Module, growth: Growth) -> dict[str, Tensor]:
    """Return each of the model's tensors once, under a name that the checkpoint has."""
    shapes, weights = {name: grown(shape, growth) for name, shape in read_shapes(file).items()}, _named_weights(model)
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


def _write_config(model: Any, folder: Path) -> None:
    name = type(model).__name__.removeprefix("FSDP")
    if _is_diffusers(model):
        fields = json.loads(model.to_json_string()) | {"_class_name": name}
        fields.pop("_name_or_path", None)
        (folder / "config.json").write_text(json.dumps(fields, indent=2), encoding="utf-8")
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    config.architectures = [name]
    config.dtype = next(model.parameters()).dtype
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        # Its save_pretrained refuses settings that are merely unused, which must not cost anyone a checkpoint.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _optimizers_by_key(optimizer: Optimizers) -> dict[str, torch.optim.Optimizer]:
    several: Any = optimizer if isinstance(optimizer, Sequence) else [] if optimizer is None else [optimizer]
    return {f"optimizer {number}" if number > 1 else "optimizer": one for number, one in enumerate(several, 1)}


def _group_names(modules: dict[str, nn.Module], optimizer: torch.optim.Optimizer) -> list[list[str]]:
    names = {
        id(parameter): _plain_name(name) if file in (WEIGHTS, DIFFUSERS_WEIGHTS) else f"{file}:{_plain_name(name)}"
        for file, module in modules.items()
        for name, parameter in module.named_parameters()
    }
    if any(id(parameter) not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise UsageError(
            "The optimizer holds parameters that are not the model's. Pass any other trained module as `beside`, and "
            "build the optimizer after sharding."
        )
    return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]


def _optimizer_to_json(
    modules: dict[str, nn.Module], optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]
) -> Any:
    """State is stored by parameter name, so that it survives another order, wrapper or number of ranks."""
    saved, group_names = optimizer.state_dict(), _group_names(modules, optimizer)
    groups, state = [], {}
    for number, (group, names) in enumerate(zip(saved["param_groups"], group_names, strict=True)):
        options = {key: value for key, value in group.items() if key not in ("params", "param_names", *KERNEL_OPTIONS)}
        groups.append({"params": names, "options": to_json(options, f"optimizer/group{number}", tensors)})
        for index, name in zip(group["params"], names, strict=True):
            if index in saved["state"]:
                state[name] = to_json(saved["state"][index], f"optimizer/{name}", tensors)
    return {"class": type(optimizer).__name__, "groups": groups, "state": state}


def _match_optimizer(
    folder: Path, saved: dict[str, Any], modules: dict[str, nn.Module], optimizer: torch.optim.Optimizer
) -> None:
    group_names = _group_names(modules, optimizer)
    if saved["class"] != type(optimizer).__name__:
        raise UsageError(f"{folder} holds the state of {saved['class']}, not of {type(optimizer).__name__}.")
    if [set(group["params"]) for group in saved["groups"]] != [set(names) for names in group_names]:
        raise UsageError(f"{folder} was saved with other parameter groups, or with other parameters frozen.")


def _load_optimizer(
    folder: Path, saved: dict[str, Any], modules: dict[str, nn.Module], optimizer: torch.optim.Optimizer, growth: Growth
) -> None:
    group_names, fetch = _group_names(modules, optimizer), partial(read_tensor, folder / STATE_TENSORS, growth=growth)
    groups, state = [], {}
    parameters: list[Tensor] = []
    for group, saved_group, names in zip(optimizer.param_groups, saved["groups"], group_names, strict=True):
        first = len(parameters)
        parameters += group["params"]
        groups.append({**group, **from_json(saved_group["options"], fetch), "params": [*range(first, len(parameters))]})
        for index, name in enumerate(names, first):
            if name in saved["state"]:
                state[index] = from_json(saved["state"][name], partial(fetch, like=parameters[index]))
    optimizer.load_state_dict({"state": state, "param_groups": groups})

    # torch's loader casts state to the weight's type, which would round fp32 moments kept for 16-bit weights.
    for index, entries in state.items():
        loaded = optimizer.state[parameters[index]]
        for key, value in entries.items():
            if key != "step" and isinstance(value, Tensor) and key in loaded and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)
