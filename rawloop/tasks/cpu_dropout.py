"""Dropout from 16 random bits an entry. On a CPU, torch's own draws 64, and takes a tenth of an encoder's step."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "rawloop_sdpa"


def use_quick_dropout(model: Any) -> None:
    """Switch an encoder's dropout, in attention too. On any other device, and in evaluation, nothing changes."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = _Dropout
    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(ATTENTION, _attention)
        AttentionMaskInterface.register(ATTENTION, sdpa_mask)
        model.config._attn_implementation = ATTENTION


def quick_dropout(values: Tensor, rate: float) -> Tensor:
    """The rate is rounded to a multiple of 1/65,536."""
    dropped = min(round(rate * 2**16), 2**16 - 1)
    bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = bits[: values.numel()].view(values.shape) >= dropped - 2**15
    return values * kept.to(values.dtype).mul_(2**16 / (2**16 - dropped))


def _is_quicker(values: Tensor, rate: float) -> bool:
    return rate > 0 and values.device.type == "cpu" and not torch.compiler.is_compiling()


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return quick_dropout(input, self.p) if self.training and _is_quicker(input, self.p) else super().forward(input)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    rate, additive = options.get("dropout", 0.0), attention_mask is not None and attention_mask.is_floating_point()
    if not additive or not _is_quicker(query, rate):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scores = (query * (options.get("scaling") or query.shape[-1] ** -0.5)) @ key.transpose(2, 3) + attention_mask
    return (quick_dropout(scores.softmax(-1), rate) @ value).transpose(1, 2).contiguous(), None
