"""Give each row the rotary frequencies that it would get alone.

LongRoPE, as in Phi-3, takes other frequencies for all of a row once the row is longer than a limit. Dynamic RoPE takes
others for every length beyond its limit. transformers chooses by the longest row in the batch.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rawloop.packing import to_device


class _Rotary(NamedTuple):
    module: nn.Module
    limit: int
    is_dynamic: bool


_ROTARIES: WeakKeyDictionary[nn.Module, list[_Rotary]] = WeakKeyDictionary()


def rope_reach(model: nn.Module, length: int) -> int:
    """Return the greatest length that has the same frequencies as this one. For most models that is endless.

    Two rows can share keys only if this is the same for both.
    """
    reach = sys.maxsize
    for rotary in _rotaries(model):
        if length <= rotary.limit or rotary.is_dynamic:
            reach = min(reach, max(length, rotary.limit))
    return reach


def rope_by_row(model: nn.Module, lengths: Sequence[int], token_rows: Tensor | None = None) -> AbstractContextManager:
    """Enter this around a forward of rows that have these lengths, counting the tokens that a cache holds.

    For a flat sequence, `token_rows` gives each token's row.
    """
    if max(lengths) <= rope_reach(model, 1):
        return nullcontext()
    if token_rows is None:
        return _hooked(model, torch.tensor(lengths)[:, None], lengths)
    return _hooked(model, to_device(torch.tensor(lengths), token_rows.device)[token_rows][None], lengths)


def rope_by_mask(model: nn.Module, attention_mask: Tensor) -> AbstractContextManager:
    """As `rope_by_row`, for a padded batch within the model's positions, whose lengths only its mask has."""
    if (width := attention_mask.shape[1]) <= rope_reach(model, 1):
        return nullcontext()
    return _hooked(model, attention_mask.sum(1, keepdim=True), [width])


def _rotaries(model: nn.Module) -> list[_Rotary]:
    if model not in _ROTARIES:
        _ROTARIES[model] = [rotary for module in model.modules() for rotary in _as_rotaries(module)]
    return _ROTARIES[model]


def _as_rotaries(module: Any) -> Iterator[_Rotary]:
    """A module may serve several kinds of layer, each with a type of its own."""
    kinds = getattr(module, "rope_type", None) or {}
    for layers, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "longrope":
            parameters = module.config.rope_parameters[layers] if layers else module.config.rope_parameters
            yield _Rotary(module, parameters["original_max_position_embeddings"], False)
        elif kind == "dynamic":
            yield _Rotary(module, module.original_max_seq_len, True)


@contextmanager
def _hooked(model: nn.Module, lengths: Tensor, possible: Iterable[int]) -> Iterator[None]:
    # The module's own output already serves the longest rows.
    _, *reaches = sorted({rope_reach(model, length) for length in (1, *possible)}, reverse=True)
    hook = partial(_rotate_shorter_rows, lengths, reaches)
    with ExitStack() as hooks:
        for module in {rotary.module for rotary in _rotaries(model)}:
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def _rotate_shorter_rows(
    lengths: Tensor, reaches: list[int], module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any
) -> Any:
    """Run the module again for each reach, with the positions beyond it held back, so that it chooses as for that."""
    inputs = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    positions = inputs.pop("position_ids")
    lengths = to_device(lengths, positions.device)
    for reach in reaches:
        if module.rope_type != "longrope":
            module.forward(**inputs, position_ids=positions * 0)  # dynamic RoPE keeps its longest row until a short one
        shorter = module.forward(**inputs, position_ids=positions.clamp(max=reach - 1))
        choose = partial(torch.where, lengths[..., None] <= reach)
        output = choose(shorter, output) if isinstance(output, Tensor) else tuple(map(choose, shorter, output))
    return output
