"""torch's flash attention over rows of any lengths, which needs no mask. It runs only on CUDA, in 16 bits."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def varlen_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """Return `attend` if this device allows it."""
    return attend if _has_flash(device) else None


def suits_flash(query: Tensor, value: Tensor, dtype: torch.dtype, dropout: float) -> bool:
    size, largest = query.shape[-1], 192 if dropout else 256  # smaller GPUs lack the shared memory for more
    return dtype in (torch.bfloat16, torch.float16) and size == value.shape[-1] and size % 8 == 0 and size <= largest


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rows: Tensor | int,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """Take `[tokens, heads, size]` tensors, the rows' starts and their greatest lengths, for queries and for keys.

    Where a row has more keys than queries, the kernel aligns their ends, which is just what follows a prefix.
    """
    sides = {"window_size_left": window - 1, "window_size_right": 0} if causal and window else {}
    tensors = query.contiguous(), key.contiguous(), value.contiguous()
    # This is the operator behind `varlen_attn`. That wrapper has no dropout, and no grouped heads before torch 2.12.
    # From torch 2.14 on it also hands rows that are not causal to cuDNN, which plans anew for each shape.
    return torch.ops.aten._flash_attention_forward(*tensors, *rows, dropout, causal, False, scale=scale, **sides)[0]


@cache
def _has_flash(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)
