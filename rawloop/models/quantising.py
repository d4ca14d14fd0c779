"""QLoRA's frozen base: the linear layers in 4 bits. Importing this needs bitsandbytes."""

from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Params4bit
from torch import nn

from rawloop.distributed import repeated_blocks
from rawloop.heap import keep_tensors_off_the_heap, page_out
from rawloop.models.lora_targets import is_linear, is_router


class QuantisedLinear(Linear4bit):
    """An NF4 layer that remembers the weight that it was made from, into which the export merges the adapter."""

    def __init__(self, old: Any, device: torch.device, dtype: torch.dtype) -> None:
        is_transposed = type(old) is not nn.Linear
        matrix = old.weight.data.T if is_transposed else old.weight.data
        super().__init__(matrix.shape[1], matrix.shape[0], old.bias is not None, dtype, quant_type="nf4", device="meta")
        weight: Any = Params4bit(matrix.contiguous(), False, quant_type="nf4", module=self)
        self.weight = weight.to(device)
        self.bias, self.was_transposed = old.bias, is_transposed
        self.unquantised = old.weight.data  # still mapped from its file, so it costs no memory
        page_out(self.unquantised)
        # Otherwise an evaluation would repack the weights into a form that has no backward.
        self.support_avx512bf16_for_cpu = False


def quantise(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Turn the linear layers of every block into NF4, one at a time, and move the model to the device."""
    if device.type == "cpu":  # each product unpacks a whole matrix, and the heap would fill with the holes they leave
        keep_tensors_off_the_heap()
    for parent in [module for block in repeated_blocks(model) for module in block.modules()]:
        for name, old in [(name, child) for name, child in parent.named_children() if is_linear(child)]:
            if not is_router(name):
                setattr(parent, name, QuantisedLinear(old, device, dtype))
    model.is_loaded_in_4bit = True  # which tells PEFT
    model.to(device)
