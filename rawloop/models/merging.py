"""The weights of a PEFT model with its adapter merged in, worked out one layer at a time. The model is not changed."""

import copy
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from rawloop.checkpoint.tensorfile import computed_later, gathered
from rawloop.checkpoint.weights import named_weights, plain_name
from rawloop.heap import page_out


def convert_for_training(model: Any, dtype: torch.dtype) -> None:
    """Convert the weights to fp32, except for frozen 16-bit matrices that a loop which computes in `dtype` can use.

    If that rounds a matrix, an adapter is still merged into the values that it had.
    """
    for weight in model.parameters():
        is_frozen_matrix = weight.ndim > 1 and not weight.requires_grad
        if is_frozen_matrix and (weight.dtype, dtype) == (torch.float16, torch.bfloat16):
            weight.unrounded, weight.data = weight.data, weight.data.to(dtype)
            page_out(weight.unrounded)  # mapped from a file, they cost no memory
        elif weight.is_floating_point() and not (is_frozen_matrix and weight.dtype == dtype):
            weight.data = weight.data.float()


def merged_weights(model: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the plain model's tensors, each computed when it is written, and the changes that its config needs.

    They are in fp32, because rounding to 16 bits would lose much of what the adapter learnt.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    special: dict[str, Any] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        is_special = isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) or _is_quantised(module)
        if is_special and not f"{plain_name(name)}.".startswith(tuple(special)):
            special[f"{plain_name(name)}."] = module

    @lru_cache(maxsize=1)
    def merged(prefix: str) -> dict[str, Tensor]:
        return _merge(special[prefix])

    def value(prefix: str, key: str) -> Tensor:
        return _widened(merged(prefix)[key])

    weights = {
        name: computed_later(tensor.shape, _wide_type(tensor), partial(_widened, tensor))
        for name, tensor in named_weights(model).items()
        if not name.startswith(tuple(special))
    }
    additions: dict[str, set[int]] = {}  # the trained matrices that set a weight apart from the base's
    for prefix, module in special.items():
        base = _base_of(module)
        trained = {id(weight) for weight in module.parameters() if weight.requires_grad and weight.ndim > 1}
        for key, tensor in _plain_state(base).items():
            weights[prefix + key] = computed_later(tensor.shape, _wide_type(tensor), partial(value, prefix, key))
            additions[prefix + key] = trained - {id(weight) for weight in base.parameters()}

    changes: dict[str, Any] = {"dtype": torch.float32, "quantization_config": None}
    ties = {name: source for name, source in getattr(model, "all_tied_weights_keys", {}).items() if source in weights}
    if all(additions.get(name, set()) == additions.get(source, set()) for name, source in ties.items()):
        return {name: tensor for name, tensor in weights.items() if name not in ties}, changes
    return weights, changes | {"tie_word_embeddings": False}


def _is_quantised(module: nn.Module) -> bool:
    return hasattr(module._parameters.get("weight"), "quant_state")


def _base_of(module: Any) -> nn.Module:
    return module.get_base_layer() if "base_layer" in module._modules else getattr(module, "original_module", module)


def _wide_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype


def _widened(tensor: Tensor) -> Tensor:
    values = tensor.unrounded.to(tensor.device) if hasattr(tensor, "unrounded") else gathered(tensor)
    return values.to(_wide_type(tensor))


def _plain_state(layer: Any) -> dict[str, Tensor]:
    """Return a layer's tensors. A quantised weight is given as it was before, where that is known."""
    if not _is_quantised(layer):
        return layer.state_dict()
    from bitsandbytes.functional import dequantize_4bit

    weight = getattr(layer, "unquantised", None)
    state = {"weight": dequantize_4bit(layer.weight.data, layer.weight.quant_state) if weight is None else weight}
    return state | ({} if layer.bias is None else {"bias": layer.bias.detach()})


@torch.no_grad()
def _merge(module: Any) -> dict[str, Tensor]:
    base = _base_of(module)
    if _is_quantised(base):
        state = _plain_state(base)
        for adapter in module.active_adapters if module is not base else ():
            delta = module.get_delta_weight(adapter).float().to(state["weight"].device)
            state["weight"] = state["weight"].float() + (delta.T if getattr(base, "was_transposed", False) else delta)
        return state
    # PEFT merges in place, so it is given a copy of the layer, with whole tensors in fp32.
    whole = {id(weight): nn.Parameter(_widened(weight).clone(), False) for weight in module.parameters()}
    twin = copy.deepcopy(module, whole)
    if hasattr(twin, "unload_and_optionally_merge_module"):
        return twin.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None).state_dict()
    twin.merge()
    return twin.get_base_layer().state_dict()
