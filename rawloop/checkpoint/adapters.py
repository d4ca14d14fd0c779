"""What a checkpoint holds of a PEFT model: the adapter in PEFT's own format, and a sample of the frozen base."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rawloop.checkpoint.weights import named_weights, plain_name, write_config
from rawloop.distributed import local_part

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
OTHER_WEIGHTS = "beyond_adapter.safetensors"  # whatever else training can change
MODEL_CONFIG = "model_config.json"  # as config.json, it would make transformers take the folder for a whole model
PREFIX = "base_model.model."
NAMING_MODULES = (
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save", "modules_to_tie"),
    *("rank_pattern", "alpha_pattern", "trainable_token_indices"),
)


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def stock_model(model: Any) -> Any:
    """Return the model inside a `PeftModel` whose adapters sit in its layers, as LoRA's do; else the model itself."""
    is_wrapper = hasattr(type(model), "get_base_model") and not model.active_peft_config.is_prompt_learning
    return model.get_base_model() if is_wrapper else model


def adapter_files(model: Any, places: Mapping[str, str] = {}) -> dict[str, dict[str, Tensor]]:
    """Return the model's own tensors for each file, by the names that they have there.

    `places` gives new names to the model's outermost modules, for an adapter that is to load on a larger model.
    """
    from peft import get_peft_model_state_dict

    weights = named_weights(model)
    # PEFT would gather sharded tensors, so it picks from meta tensors of the same shapes.
    on_meta = {name: torch.empty(tensor.shape, device="meta") for name, tensor in weights.items()}
    real = {id(on_meta[name]): tensor for name, tensor in weights.items()}
    picked = get_peft_model_state_dict(model, on_meta, _adapter_name(model), save_embedding_layers=False)
    prefix = "" if hasattr(type(model), "get_base_model") else PREFIX
    if any(tensor.is_meta and id(tensor) not in real for tensor in picked.values()):  # AdaLoRA cuts its matrices
        picked = get_peft_model_state_dict(model, weights, _adapter_name(model), save_embedding_layers=False)
    adapter = {prefix + name: real.get(id(tensor), tensor) for name, tensor in picked.items()}
    covered = {id(tensor) for tensor in adapter.values()}
    changing = {id(tensor) for tensor in [*(p for p in model.parameters() if p.requires_grad), *model.buffers()]}
    others = {id(tensor): name for name, tensor in weights.items() if id(tensor) in changing - covered}
    files = {ADAPTER_WEIGHTS: adapter} | ({OTHER_WEIGHTS: {n: weights[n] for n in others.values()}} if others else {})
    return {file: {_moved(name, places): tensor for name, tensor in held.items()} for file, held in files.items()}


def write_adapter_config(model: Any, folder: Path, whole: Any = None, places: Mapping[str, str] = {}) -> None:
    """With `whole`, the config of a larger model, the adapter is described as one for that model."""
    config = copy.copy(model.peft_config[_adapter_name(model)])
    config.inference_mode = True
    auto_mapping = None
    if whole is not None:
        from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists

        # Short names would also match in the language model alone, where PEFT then leaves the adapter at zero.
        layers = (name for name, layer in stock_model(model).named_modules() if isinstance(layer, BaseTunerLayer))
        config.target_modules = [name for name in map(plain_name, layers) if check_target_module_exists(config, name)]
        rename_targets(config, partial(_moved, places=places))
        config.task_type = None  # given a task, PEFT would load only the language model
        auto_mapping = {"base_model_class": whole.architectures[0], "parent_library": "transformers"}
    config.save_pretrained(str(folder), auto_mapping_dict=auto_mapping)
    write_config(stock_model(model), folder, name=MODEL_CONFIG, whole=whole)


def rename_targets(config: Any, rename: Callable[[str], str]) -> None:
    for setting in NAMING_MODULES:
        if isinstance(names := getattr(config, setting, None), dict):
            setattr(config, setting, {rename(name): value for name, value in names.items()})
        elif isinstance(names, list | set):
            setattr(config, setting, type(names)(rename(name) if isinstance(name, str) else name for name in names))


def _moved(name: str, places: Mapping[str, str]) -> str:
    first, dot, rest = name.removeprefix(PREFIX).partition(".")
    return PREFIX * name.startswith(PREFIX) + places.get(first, first) + dot + rest


def base_sample(model: nn.Module) -> dict[str, list[float]]:
    """Return the first values of each frozen weight, which rank 0 has however they are sharded."""
    return {
        name: _first_values(weight)
        for name, weight in _base_weights(model).items()
        if not weight.requires_grad and "original_module" not in name  # a copy of that one is trained in its place
    }


def base_difference(saved: dict[str, list[float]], model: nn.Module) -> str | None:
    """Return the name of a weight that is not as `base_sample` found it. It may since have been rounded to 16 bits."""
    weights = {_without_wrappers(name): weight for name, weight in _base_weights(model).items()}
    for name, values in sorted((_without_wrappers(name), values) for name, values in saved.items()):
        pairs = zip(values, _first_values(weights[name]) if name in weights else (), strict=False)
        if any(abs(was - now) > abs(was) / 128 + 1e-6 for was, now in pairs):
            return name
    return None


def _base_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the floating-point weights by name. For a layer in 4 bits, that is the one that it was made from."""
    weights: dict[str, Tensor] = {}
    for owner, layer in stock_model(model).named_modules():
        weights |= dict(layer.named_parameters(owner, recurse=False))
        if "unquantised" in vars(layer):
            weights[f"{owner}.weight"] = layer.unquantised
    return {plain_name(name): weight for name, weight in weights.items() if weight.is_floating_point() and weight.ndim}


def _without_wrappers(name: str) -> str:
    return name.replace(".token_adapter.", ".").replace(".base_layer", "")


def _first_values(weight: Tensor) -> list[float]:
    values = local_part(weight).detach()
    return values[(slice(1),) * (values.ndim - 1)].flatten()[:8].tolist()


def _adapter_name(model: Any) -> str:
    active = getattr(model, "active_adapter", None)
    return active if isinstance(active, str) else next(iter(model.peft_config))
