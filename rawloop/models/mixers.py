"""Run a hybrid model's mixers on each row's own path, while all else in the model stays flat.

A mixer is the part of a layer that carries a state from token to token in place of attention: linear attention, a
short convolution or Mamba. On a flat sequence, that state would pass from one row into the next.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from rawloop.attention import RowLayout
from rawloop.cutting import cheapest_cuts
from rawloop.distributed import repeated_blocks
from rawloop.packing import to_device
from rawloop.trees import paths_of

RECURRENT_KINDS = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"}  # as `layer_types` names them
# Paths of similar lengths share a call, in which they are padded. One more call costs as much as this many tokens.
CPU_CALL_TOKENS, ACCELERATOR_CALL_TOKENS = 128, 2048
CPU_MOST_TOKENS = 2048  # in a larger call, a CPU spends more on moving the recurrence's tensors than the call saves
# A mixer's projections skip repeated tokens if at most this share is left. Above it, the copies cost more than that.
WORTH_SKIPPING = 0.75


def mixers_of(model: Any) -> list[nn.Module]:
    """Return the innermost parts of a hybrid's layers that keep something in a cache and are not attention."""
    config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    if not RECURRENT_KINDS.intersection(getattr(config, "layer_types", None) or ()):
        return []
    parts = [part for layer in repeated_blocks(model) for child in layer.children() for part in child.modules()]
    cached = {part for part in parts if _cache_name(part)}
    innermost = [part for part in parts if cached.intersection(part.modules()) == {part}]
    return [part for part in innermost if not hasattr(part, "is_causal")]


def _cache_name(module: nn.Module) -> str:
    """Return the name of the argument that takes a cache, or an empty text."""
    parameters = inspect.signature(type(module).forward).parameters.values()
    return next((one.name for one in parameters if "Cache" in str(one.annotation)), "")


def mix_by_row(model: Any) -> ExitStack:
    """From now on, a mixer that is given a `row_layout` follows it. Closing the result undoes that."""
    undo = ExitStack()
    for mixer in mixers_of(model):
        _set_forward(mixer, partial(_mixer_forward, mixer, mixer.forward, _cache_name(mixer)), undo)
    return undo


def _set_forward(module: nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    own = vars(module)
    undo.callback(partial(own.update, forward=own["forward"]) if "forward" in own else partial(own.pop, "forward"))
    own["forward"] = forward


def _mixer_forward(
    mixer: nn.Module, forward: Callable[..., Tensor], cache_name: str, *args: Any, **kwargs: Any
) -> Tensor:
    if (layout := kwargs.get("row_layout")) is None:
        return forward(*args, **kwargs)
    hidden = args[0] if args else kwargs["hidden_states"]
    if isinstance(layout, RowLayout):
        return _mix_paths(mixer, forward, hidden, layout)
    # While sampling, the layout is a cache that holds each reply's state.
    return layout.mix(mixer, lambda rows, cache: forward(rows, **{cache_name: cache}), hidden)


class _Group(NamedTuple):
    paths: Tensor  # `[paths, longest]` indices into the flat sequence
    # Only if skipping repeated tokens pays: one place of each token in the flattened `paths`, and for each place in
    # `paths` an index into those.
    repeats: tuple[Tensor, Tensor] | None


def _mix_paths(mixer: nn.Module, forward: Callable[..., Tensor], hidden: Tensor, layout: RowLayout) -> Tensor:
    layout.mixers.add(mixer)
    if layout not in _GROUPS:
        _GROUPS[layout] = _groups_of(layout)
    (groups, places), outputs = _GROUPS[layout], []
    for group in groups:
        with _projecting_once(mixer, *group.repeats) if group.repeats else nullcontext():
            outputs.append(forward(_taken(hidden, group.paths)).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, places)[None]


_GROUPS: WeakKeyDictionary[RowLayout, tuple[list[_Group], Tensor]] = WeakKeyDictionary()


def _groups_of(layout: RowLayout) -> tuple[list[_Group], Tensor]:
    """Return the groups of paths, and one place of each token among all their outputs. All layers share them."""
    device = layout.query_rows.device
    paths = sorted(paths_of(layout.lengths.view(2, -1).T.tolist()), key=len, reverse=True)
    most, call_cost = (CPU_MOST_TOKENS, CPU_CALL_TOKENS) if device.type == "cpu" else (None, ACCELERATOR_CALL_TOKENS)
    ends = cheapest_cuts(np.array([*map(len, paths)]), len(paths), most, call_cost)

    def moved(array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), device)

    groups, in_turn = [], []
    for start, end in zip([0, *ends], ends, strict=False):
        # The padding repeats a path's last token, so a token's first place is never in the padding.
        padded = np.stack([np.pad(path, (0, len(paths[start]) - len(path)), "edge") for path in paths[start:end]])
        in_turn.append(padded.ravel())
        _, distinct, copies = np.unique(padded.ravel(), return_index=True, return_inverse=True)
        if len(distinct) <= WORTH_SKIPPING * padded.size:
            groups.append(_Group(moved(padded), (moved(distinct[None]), moved(copies.reshape(padded.shape)))))
        else:
            groups.append(_Group(moved(padded), None))
    return groups, moved(np.unique(np.concatenate(in_turn), return_index=True)[1])


def _taken(values: Tensor, index: Tensor) -> Tensor:
    """Index `[rows, length, ...]` by places in its first two dimensions, flattened."""
    return values.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)


@contextmanager
def _projecting_once(mixer: nn.Module, distinct: Tensor, copies: Tensor) -> Iterator[None]:
    """A shared token has the same values on every path, so only the recurrence needs its copies."""

    def project(forward: Callable[..., Tensor], values: Tensor) -> Tensor:
        if values.shape[:-1] != copies.shape:
            return forward(values)
        return _taken(forward(_taken(values, distinct)), copies)

    with ExitStack() as undo:
        for part in mixer.children():
            if hasattr(part, "in_features"):  # a linear layer, with or without an adapter
                _set_forward(part, partial(project, part.forward), undo)
        yield
