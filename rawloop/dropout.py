"""Dropout from 16 random bits an entry. On a CPU torch's own draws 64, which is a large part of an encoder's step."""

import torch
from torch import Tensor, nn


def is_quicker(values: Tensor, rate: float) -> bool:
    return 0 < rate < 1 and values.is_cpu and not torch.compiler.is_compiling()


def quick_dropout(values: Tensor, rate: float) -> Tensor:
    """On a CPU the rate is rounded to a multiple of 1/65,536. Elsewhere this is torch's own dropout."""
    if not is_quicker(values, rate):
        return nn.functional.dropout(values, rate)
    kept, scale = kept_entries(values.shape, rate)
    return values * kept.to(values.dtype).mul_(scale)


def kept_entries(shape: torch.Size, rate: float) -> tuple[Tensor, float]:
    """Return, on the CPU, a byte of 1 or 0 for each entry, and the factor that makes up for those that are dropped."""
    dropped, count = min(round(rate * 2**16), 2**16 - 1), shape.numel()
    bits = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    return (bits[:count].view(shape) >= dropped - 2**15).view(torch.uint8), 2**16 / (2**16 - dropped)
