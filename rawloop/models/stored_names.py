"""The names and shapes under which `save_pretrained` stores a model's tensors, which other runtimes rely on.

For many families they are not those in memory: experts, for one, are fused there and separate in a file.
"""

import re
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor

from rawloop.checkpoint.tensorfile import computed_later, gathered, in_file_order


def as_stored(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Return stand-ins for the file's tensors, in order; None if they are just the model's own.

    Tensors are gathered and converted one layer at a time.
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

    @lru_cache(maxsize=1)
    def converted(number: int) -> dict[str, Tensor]:
        group = [*groups.values()][number]
        return revert_weight_conversion(model, {name: gathered(tensor) for name, tensor in group.items()})

    def value(number: int, name: str) -> Tensor:
        return converted(number)[name]

    return {
        name: computed_later(empty.shape, empty.dtype, partial(value, number, name))
        for number, layout in enumerate(layouts)
        for name, empty in layout.items()
    }
