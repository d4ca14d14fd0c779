"""The attention function that transformers calls on a flat sequence of rows, and the arguments that lead to it."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from rawloop.attention import RowLayout, attend_by_row
from rawloop.models.compiling import attend_as_one_operator
from rawloop.packing import Packed

# For each attention backend that a model may have, ours that replaces it. Outside a flat forward, as in `generate`,
# ours does just what the original does.
BACKENDS = {"sdpa": "rawloop_rows_fused", "eager": "rawloop_rows_plain"}
HARMLESS_TENSORS = ("position_ids", "cache_position", "encoder_hidden_states")


def attention_of(model: Any) -> str:
    return _text_config(model)._attn_implementation


def is_flat(model: Any) -> bool:
    """Whether the model takes its rows end to end, as `use_row_attention` arranges."""
    return attention_of(model) in BACKENDS.values()


def set_attention(model: Any, name: str) -> None:
    """Switch the parts of the model that read text, and leave a vision tower alone."""
    kind = type(_text_config(model))
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and type(module.config) is kind:
            module.set_attn_implementation(name)


def flat_arguments(layout: RowLayout) -> dict[str, Any]:
    """Return the keyword arguments for a forward over a flat sequence."""
    # A mask with four dimensions stops transformers from building its own. This one is empty, so any code that does
    # read it fails, where a real one would let the rows see each other.
    return {"attention_mask": torch.zeros((1, 1, 0, 0), device=layout.query_rows.device), "row_layout": layout}


def flat_inputs(batch: Packed) -> dict[str, Any]:
    return {
        "input_ids": batch.input_ids[None],
        "position_ids": batch.position_ids[None],
        **flat_arguments(batch.layout),
    }


def bias_one_group(attention: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A pre-hook for T5, which would make its bias for the whole flat sequence. One group's worth serves them all."""
    if "row_layout" not in kwargs:
        return None
    layer: Any = attention
    if kwargs.get("position_bias") is None:
        size = kwargs["row_layout"].largest_group
        bias = layer.compute_bias(size, size) if layer.has_relative_attention_bias else torch.zeros(0)
        # It comes with the heads innermost in memory, and no fused CUDA kernel takes such a mask.
        kwargs = kwargs | {"position_bias": bias.contiguous()}
    return args, kwargs | {"bias_is_relative": True}


def _text_config(model: Any) -> Any:
    return model.config if model.config.is_encoder_decoder else model.config.get_text_config()


def _attention(
    original: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> Any:
    if "row_layout" in options:
        return _by_row(module, query, key, value, *args, **options), None
    stock = sdpa_attention_forward if original == "sdpa" else sys.modules[module.__module__].eager_attention_forward
    return stock(module, query, key, value, *args, **options)


def _by_row(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Tensor:
    bias = options.pop("position_bias") if options.get("bias_is_relative") else None
    sinks = options.pop("s_aux", None)
    if sinks is not None and options.get("softcap"):
        raise NotImplementedError("its attention has both sinks and capped scores")
    if unknown := [name for name, item in options.items() if isinstance(item, Tensor) and name not in HARMLESS_TENSORS]:
        raise NotImplementedError(f"its attention takes {unknown[0]}")
    if attention_mask is not None and attention_mask.numel():
        raise NotImplementedError("its attention makes a mask of its own")
    causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    if options.get("sliding_window") and not causal:
        raise NotImplementedError("its attention has a window that looks both ways")
    layout = options["row_layout"] if causal else options.get("cross_layout", options["row_layout"])
    if not isinstance(layout, RowLayout):  # while sampling, it is a cache of keys and values
        attend = layout.attend
    elif torch.compiler.is_compiling():
        may_share = "cross_layout" not in options  # the rows of an encoder-decoder never share their starts
        attend = partial(attend_by_row, layout=layout, may_share=may_share, without_flash=attend_as_one_operator)
    else:
        layout.windows.add(options.get("sliding_window"))
        attend = partial(attend_by_row, layout=layout)
    return attend(
        query,
        key,
        value,
        causal=causal,
        scale=options.get("scaling"),
        dropout=options.get("dropout", 0.0),
        window=options.get("sliding_window"),
        softcap=options.get("softcap"),
        relative_bias=bias if bias is not None and bias.numel() else None,
        sinks=sinks,
    )


for _original, _mask in (("sdpa", sdpa_mask), ("eager", eager_mask)):
    AttentionInterface.register(BACKENDS[_original], partial(_attention, _original))
    AttentionMaskInterface.register(BACKENDS[_original], _mask)
