"""Dropout from 16 random bits an entry. On a CPU torch's own draws 64, which is a large part of an encoder's step."""

import torch
from torch import Tensor, nn


def is_quicker(values: Tensor, rate: float) -> bool:
    return 0 < rate < 1 and values.is_cpu and not torch.compiler.is_compiling()


def quick_dropout(values: Tensor, rate: float) -> Tensor:
    """On a CPU the rate is rounded to a multiple of 1/65,536. Elsewhere this is torch's own dropout."""
    if not is_quicker(values, rate):
        return nn.functional.dropout(values, rate)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = bits[: values.numel()].view(values.shape) >= dropped - 2**15
    return values * kept.to(values.dtype).mul_(2**16 / (2**16 - dropped))
