"""An optimizer's state to and from a checkpoint. `modules` holds the trained modules by the name of their file."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rawloop.checkpoint.tensorfile import from_json, to_json
from rawloop.checkpoint.weights import DIFFUSERS_WEIGHTS, WEIGHTS, plain_name
from rawloop.errors import UsageError

# These choose a kernel, not a result, so they follow the machine that resumes.
KERNEL_OPTIONS = ("fused", "foreach", "capturable")
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


def optimizers_by_key(optimizer: Optimizers) -> dict[str, torch.optim.Optimizer]:
    if optimizer is None:
        return {}
    several: Any = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    return {f"optimizer {number}" if number > 1 else "optimizer": one for number, one in enumerate(several, 1)}


def _group_names(modules: dict[str, nn.Module], optimizer: torch.optim.Optimizer) -> list[list[str]]:
    names = {
        id(parameter): plain_name(name) if file in (WEIGHTS, DIFFUSERS_WEIGHTS) else f"{file}:{plain_name(name)}"
        for file, module in modules.items()
        for name, parameter in module.named_parameters()
    }
    if any(id(parameter) not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise UsageError(
            "The optimizer holds parameters that are not the model's. Pass any other trained module as `beside`, and "
            "build the optimizer after sharding."
        )
    return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]


def optimizer_to_json(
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


def match_optimizer(
    folder: Path, saved: dict[str, Any], modules: dict[str, nn.Module], optimizer: torch.optim.Optimizer
) -> None:
    group_names = _group_names(modules, optimizer)
    if saved["class"] != type(optimizer).__name__:
        raise UsageError(f"{folder} holds the state of {saved['class']}, not of {type(optimizer).__name__}.")
    if [set(group["params"]) for group in saved["groups"]] != [set(names) for names in group_names]:
        raise UsageError(f"{folder} was saved with other parameter groups, or with other parameters frozen.")


def load_optimizer(
    fetch: Callable[..., Tensor], saved: dict[str, Any], modules: dict[str, nn.Module], optimizer: torch.optim.Optimizer
) -> None:
    """`fetch(name, like=parameter)` reads a stored tensor."""
    group_names = _group_names(modules, optimizer)
    groups, state = [], {}
    parameters: list[Tensor] = []
    for group, saved_group, names in zip(optimizer.param_groups, saved["groups"], group_names, strict=True):
        first = len(parameters)
        parameters += group["params"]
        groups.append({**group, **from_json(saved_group["options"], fetch), "params": [*range(first, len(parameters))]})
        for index, name in enumerate(names, first):
            if name in saved["state"]:
                state[index] = from_json(saved["state"][name], partial(fetch, like=parameters[index]))

    # torch's loader casts all state to its weight's type. That would round fp32 moments kept for 16-bit weights, and
    # make 8-bit ones four times as large, so it gets empty tensors in their place.
    def handed_over(value: Any, weight: Tensor) -> Any:
        is_cast = isinstance(value, Tensor) and value.ndim and value.dtype != weight.dtype
        has_torchs_loader = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        return torch.empty(0, dtype=weight.dtype) if is_cast and has_torchs_loader else value

    light = {
        index: {
            key: value if key == "step" else handed_over(value, parameters[index]) for key, value in entries.items()
        }
        for index, entries in state.items()
    }
    optimizer.load_state_dict({"state": light, "param_groups": groups})
    for index, entries in state.items():
        loaded = optimizer.state[parameters[index]]
        for key, value in entries.items():
            if key != "step" and isinstance(value, Tensor) and key in loaded and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)
