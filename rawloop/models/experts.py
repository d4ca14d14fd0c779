"""Make a mixture's experts follow autocast. transformers multiplies them with `grouped_mm`, which ignores it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

# For each backend that may call `grouped_mm`, ours that replaces it.
BACKENDS = {name: f"rawloop_{name}" for name in ("auto", "grouped_mm") if name in ALL_EXPERTS_FUNCTIONS}
MATRICES = ("gate_up_proj", "up_proj", "down_proj")


def autocast_experts(model: nn.Module) -> None:
    """Outside autocast the model does just what it did, and its saved files stay as they were."""
    parts: list[Any] = [part for part in model.modules() if hasattr(part, "has_gate") and hasattr(part, "config")]
    for config in (part.config for part in parts):
        if config._experts_implementation in BACKENDS:
            config._experts_implementation = BACKENDS[config._experts_implementation]


class _Cast:
    """A proxy for the experts' module, with its matrices in another type."""

    def __init__(self, experts: Any, dtype: torch.dtype) -> None:
        self.experts = experts
        for name in MATRICES:
            if hasattr(experts, name):
                setattr(self, name, getattr(experts, name).to(dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.experts, name)


def _forward(original: Any, experts: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
    device = hidden_states.device.type
    # The kernel takes only rows that are a multiple of 16 bytes long.
    if torch.is_autocast_enabled(device) and not any(size % 8 for size in experts.down_proj.shape[1:]):
        dtype = torch.get_autocast_dtype(device)
        return original(_Cast(experts, dtype), hidden_states.to(dtype), *args, **options).to(hidden_states.dtype)
    return original(experts, hidden_states, *args, **options)


for _original, _name in BACKENDS.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, partial(_forward, ALL_EXPERTS_FUNCTIONS[_original]))
