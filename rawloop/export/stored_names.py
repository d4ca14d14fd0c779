"""The names, shapes and types under which `save_pretrained` stores a model's tensors, which other runtimes rely on.

For many families they are not those in memory: experts, for one, are fused there and separate in a file.
"""

import re
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from rawloop.checkpoint.tensorfile import computed_later, gathered, in_file_order
from rawloop.errors import say

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def as_stored(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the file's tensors in order, each computed when it is written; or `weights`, if they are the same.

    Tensors are gathered and converted one layer at a time.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        return weights
    if getattr(model, "is_quantized", False):  # its weights are unpacked by now, so its files' names no longer fit
        vars(model).pop("_weight_conversions", None)
    _name_new_towers_as_published(model)
    groups: dict[tuple[int, str], dict[str, Tensor]] = {}
    for name, tensor in in_file_order(weights).items():
        layer = re.match(r".*?\.\d+\.", name)
        groups.setdefault((tensor.element_size(), layer[0] if layer else ""), {})[name] = tensor
    layouts = []
    for group in groups.values():
        empty = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in group.items()}
        layouts.append(revert_weight_conversion(model, empty))
        if layouts[-1] is empty:
            return weights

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


def _name_new_towers_as_published(model: Any) -> None:
    """Published CLIP and SigLIP towers have `vision_model` in their names. Older readers leave others at random."""
    if getattr(model, "_weight_conversions", None) is None:  # it was not loaded, so it has no names to go back to
        changes = get_model_conversion_mapping(model, add_legacy=False)
        towers = [change for change in changes if getattr(change, "prefix_to_remove", None) == "vision_model"]
        if towers:
            model._weight_conversions = [one for one in changes if one in towers or not hasattr(one, "prefix_to_add")]


def with_t5_head(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers 4 takes T5's head to be tied just if its input is scaled, while 5 ties every new one."""
    is_scaled = getattr(getattr(model, "config", None), "scale_decoder_outputs", None)
    if is_scaled and "lm_head.weight" in weights:
        say("warning: this T5's head is no longer tied to its embeddings, which only transformers 5 reads rightly.")
    if is_scaled is False and hasattr(model, "lm_head") and "shared.weight" in weights:
        return {"lm_head.weight": weights["shared.weight"]} | weights
    return weights


def in_dtype(model: Any, weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return meta tensors that the writer rounds to `dtype`, except those that `from_pretrained` keeps in fp32."""
    wide = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16 or not isinstance(model, transformers.PreTrainedModel):
        wide += getattr(model, "_keep_in_fp32_modules", None) or ()

    def rounded(name: str, tensor: Tensor) -> Tensor:
        is_wide = any(f".{part}." in f".{name}." for part in wide)
        return computed_later(tensor.shape, torch.float32 if is_wide else dtype, partial(gathered, tensor))

    return {name: rounded(name, tensor) if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
