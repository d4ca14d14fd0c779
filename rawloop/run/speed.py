"""What a step costs in arithmetic and memory, and how much of the device's peak rate that is."""

import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rawloop.distributed import repeated_blocks

# The makers' dense 16-bit TFLOP/s. The first entry whose name occurs in the device's name is used.
PEAK_TFLOPS = {"H100 NVL": 835, "H100 PCIe": 756, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312}
PEAK_TFLOPS |= {"L40S": 362, "MI300X": 1307}


@dataclass(frozen=True)
class Flops:
    """The operations of a forward and a backward pass. Recomputing does not count, as is usual for MFU."""

    per_token: float
    per_target: float
    per_pair: float  # of a query and a key that it sees

    def of(self, lengths: Sequence[tuple[int, int]], targets: int) -> float:
        """`lengths` has the tokens of each row or branch, and all those that it sees."""
        pairs = sum(own * (seen - (own - 1) / 2) for own, seen in lengths)
        return self.per_token * sum(own for own, _ in lengths) + self.per_target * targets + self.per_pair * pairs


def decoder_flops(model: Any) -> Flops | None:
    """Return the cost of a causal text model, or None for any other kind."""
    if not (hasattr(model, "can_generate") and model.can_generate()) or (config := model.config).is_encoder_decoder:
        return None
    if hasattr(config, "vision_config") or not hasattr(config, "num_attention_heads"):
        return None

    def cost(module: nn.Module) -> float:
        total = 0.0
        for weight in (weight for weight in module.parameters() if weight.ndim > 1):
            size = weight.quant_state.shape.numel() if hasattr(weight, "quant_state") else weight.numel()
            used = getattr(config, "num_experts_per_tok", len(weight)) / len(weight) if weight.ndim == 3 else 1
            total += size * used * (6 if weight.requires_grad else 4)  # a frozen matrix needs no gradient of its own
        return total

    blocks = repeated_blocks(model)
    # In Gemma 4, for one, the layers differ in the size of their heads.
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * len(blocks)
    widths = [(getattr(one, "head_dim", None) or 0) * one.num_attention_heads or one.hidden_size for one in layers]
    return Flops(sum(map(cost, blocks)), cost(model.get_output_embeddings()), 12 * sum(widths))


def peak_tflops() -> float | None:
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    return next((rate for kind, rate in PEAK_TFLOPS.items() if kind in name), None)


def peak_memory_gib() -> float:
    """Return the most that this rank has used so far: of its GPU, or else of the host."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
