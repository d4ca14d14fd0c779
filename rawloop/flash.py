"""torch's flash attention over rows of any lengths, which needs no mask. It runs only on CUDA, in 16 bits."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor


def varlen_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """Return `attend` if this device and this torch allow it."""
    function = _has_flash(device) and _torch_function()
    return partial(attend, function, "enable_gqa" in _parameters(function)) if function else None


def suits_flash(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    size = query.shape[-1]
    return dtype in (torch.bfloat16, torch.float16) and size == value.shape[-1] and size % 8 == 0 and size <= 256


def attend(
    function: Any,
    takes_groups: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rows: Any,
    causal: bool,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """Take `[tokens, heads, size]` tensors, the rows' starts and their greatest lengths, for queries and for keys.

    Where a row has more keys than queries, the kernel aligns their ends, which is just what follows a prefix.
    """
    options: dict[str, Any] = {"window_size": ((window or 0) - 1, 0) if causal else (-1, -1), "scale": scale}
    if key.shape[1] != query.shape[1]:
        if takes_groups:
            options["enable_gqa"] = True
        else:
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    return function(query.contiguous(), key.contiguous(), value.contiguous(), *rows, **options)


@cache
def _has_flash(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _torch_function() -> Any:
    """Older versions of torch lack the function, or its windows and scale. They attend row by row."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return varlen_attn if {"window_size", "scale"} <= _parameters(varlen_attn) else None


@cache
def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)
