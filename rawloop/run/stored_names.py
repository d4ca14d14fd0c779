"""The names and shapes under which `save_pretrained` stores a model's tensors, which other runtimes rely on.

For many families they are not those in memory: experts, for one, are fused there and separate in a file.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from rawloop.tensorfile import gathered, in_file_order


def as_stored(model: Any, weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], Iterator[Tensor]] | None:
    """Return the file's names and shapes, and its values in that order; None if they are just the model's own.

    Tensors are gathered and converted one layer at a time. Every rank must run through the values.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    from transformers.core_model_loading import revert_weight_conversion

    groups: dict[tuple[int, str], dict[str, Tensor]] = {}
    for name, tensor in in_file_order(weights).items():
        layer = re.match(r".*?\.\d+\.", name)
        groups.setdefault((tensor.element_size(), layer[0] if layer else ""), {})[name] = tensor
    layouts = []
    for group in groups.values():
        empty = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in group.items()}
        layouts.append(revert_weight_conversion(model, empty))
        if layouts[-1] is empty:
            return None

    def values() -> Iterator[Tensor]:
        for group, layout in zip(groups.values(), layouts, strict=True):
            converted = revert_weight_conversion(model, dict(zip(group, gathered(group.values()), strict=True)))
            yield from (converted[name] for name in layout)

    return {name: tensor for layout in layouts for name, tensor in layout.items()}, values()
