"""Which precision to compute in."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from rawloop.errors import UsageError, say


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself. Emulated, it is some sixty times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_available() and torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast_dtype(mixed_precision: str, device: torch.device) -> torch.dtype:
    """Return the type to autocast to for "auto", "no", "bf16" or "fp16"; `torch.float32` means no autocast."""
    dtypes = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    if mixed_precision == "auto":
        # Apple's older chips only emulate bf16, so there it must be asked for.
        return torch.bfloat16 if has_bf16(device) and device.type != "mps" else torch.float32
    if mixed_precision not in dtypes:
        raise UsageError(f"mixed_precision is {mixed_precision!r}; choose from auto, no, bf16, fp16.")
    if mixed_precision == "bf16" and not has_bf16(device):
        if device.type != "cpu":
            raise UsageError(f"This {device.type} device has no bf16. Use --mixed_precision fp16 or no.")
        say("This CPU emulates bf16, which is very slow. --mixed_precision no is faster here.")
    return dtypes[mixed_precision]


def narrowest_type(weights: Iterable[torch.Tensor]) -> torch.dtype:
    """Return the 16-bit type of the first of these weights that has one, or else `torch.float32`."""
    return next((weight.dtype for weight in weights if weight.dtype in (torch.bfloat16, torch.float16)), torch.float32)


def autocast_to_fit(weights: Iterable[torch.Tensor], device: torch.device) -> AbstractContextManager[Any]:
    """Return an autocast to the weights' 16-bit type, so that fp32 ones can run beside them. A caller's own stays."""
    dtype = narrowest_type(weights)
    if dtype == torch.float32 or torch.is_autocast_enabled(device.type):
        return nullcontext()
    return torch.autocast(device.type, dtype)
