"""What a checkpoint holds of a PEFT model: the adapter in PEFT's own format, and a sample of the frozen base."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rawloop.checkpoint.weights import named_weights, write_config
from rawloop.distributed import local_part, on_rank_zero
from rawloop.errors import UsageError

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
OTHER_WEIGHTS = "beyond_adapter.safetensors"  # whatever else training can change
MODEL_CONFIG = "model_config.json"  # as config.json, it would make transformers take the folder for a whole model
PREFIX = "base_model.model."


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def stock_model(model: Any) -> Any:
    """Return the model inside a `PeftModel` whose adapters sit in its layers, as LoRA's do; else the model itself."""
    is_wrapper = hasattr(type(model), "get_base_model") and not model.active_peft_config.is_prompt_learning
    return model.get_base_model() if is_wrapper else model


def adapter_files(model: Any) -> dict[str, dict[str, Tensor]]:
    """Return the model's own tensors for each file, by the names that they have there."""
    from peft import get_peft_model_state_dict

    weights = named_weights(model)
    # PEFT would gather sharded tensors, so it picks from empty stand-ins.
    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in weights.items()}
    real = {id(stand_ins[name]): tensor for name, tensor in weights.items()}
    picked = get_peft_model_state_dict(model, stand_ins, _adapter_name(model), save_embedding_layers=False)
    prefix = "" if hasattr(type(model), "get_base_model") else PREFIX
    if any(tensor.is_meta and id(tensor) not in real for tensor in picked.values()):  # AdaLoRA cuts its matrices
        picked = get_peft_model_state_dict(model, weights, _adapter_name(model), save_embedding_layers=False)
    adapter = {prefix + name: real.get(id(tensor), tensor) for name, tensor in picked.items()}
    covered = {id(tensor) for tensor in adapter.values()}
    changing = {id(tensor) for tensor in [*(p for p in model.parameters() if p.requires_grad), *model.buffers()]}
    others = {id(tensor): name for name, tensor in weights.items() if id(tensor) in changing - covered}
    return {ADAPTER_WEIGHTS: adapter} | ({OTHER_WEIGHTS: {n: weights[n] for n in others.values()}} if others else {})


def write_adapter_config(model: Any, folder: Path) -> None:
    config = copy.copy(model.peft_config[_adapter_name(model)])
    config.inference_mode = True
    config.save_pretrained(str(folder))
    write_config(stock_model(model), folder, name=MODEL_CONFIG)


def base_sample(model: nn.Module) -> dict[str, list[float]]:
    """Return the first values of some frozen matrices, which rank 0 has however they are sharded."""
    frozen = [
        (name, weight)
        for name, weight in named_weights(stock_model(model)).items()
        if isinstance(weight, nn.Parameter) and not weight.requires_grad and weight.is_floating_point()
        if weight.ndim == 2 and "original_module" not in name  # a copy of that one is trained in its place
    ]
    return {name: _first_values(weight) for name, weight in frozen[:: len(frozen) // 32 + 1]}


def refuse_other_base(folder: Path, saved: dict[str, list[float]], model: nn.Module) -> None:
    """Every rank must call it. The same base may since have been rounded to 16 bits."""

    def compare() -> None:
        weights = named_weights(stock_model(model))
        for name in sorted(saved.keys() & weights.keys()):
            pairs = zip(saved[name], _first_values(weights[name]), strict=False)
            if weights[name].is_floating_point() and any(abs(was - now) > abs(was) / 128 + 1e-6 for was, now in pairs):
                raise UsageError(f"{folder} holds an adapter for another base model: {name} differs.")

    on_rank_zero(compare)


def _first_values(weight: Tensor) -> list[float]:
    return local_part(weight).detach()[:1, :8].flatten().tolist()


def _adapter_name(model: Any) -> str:
    active = getattr(model, "active_adapter", None)
    return active if isinstance(active, str) else next(iter(model.peft_config))
