"""Logits without any cache, and the probes that compare a cache with them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rawloop.errors import say
from rawloop.models.decoder import cache_of, padded_prompts
from rawloop.models.loading import positions_of
from rawloop.models.mixers import mixers_of
from rawloop.models.rope import rope_by_row
from rawloop.models.row_attention import is_flat
from rawloop.packing import to_device
from rawloop.precision import narrowest_type
from rawloop.sampling.kv_cache import Reply
from rawloop.sampling.paged_decoder import PagedDecoder

CONTEXTS = [[4, 5, 6, 7] * 5, [9, 7] * 5, [5, 4, 9] * 4]
_VERDICTS: WeakKeyDictionary[Any, dict[Any, bool]] = WeakKeyDictionary()


def uncached_logits(model: Any, rows: Sequence[Sequence[int]]) -> Tensor:
    """Return the logits after each row. Padding comes last, as in training, so no token sees it."""
    inputs = to_device(padded_prompts(rows, 0, "right"), model.device)
    ends = inputs["attention_mask"].sum(1)[:, None, None] - 1
    with (
        model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0].take_along_dim(ends, 1)),
        rope_by_row(model, [*map(len, rows)]),
    ):
        return model(**inputs, use_cache=False).logits[:, 0]


def has_good_cache(model: Any) -> bool:
    """Whether a padded batch can go on from the model's own cache. Some families count padding as positions."""
    return _passes(model, _own_cache_agrees) or _say_slow(model, "has no cache that works for a padded batch")


def takes_pages(model: Any) -> bool:
    """Whether `PagedDecoder` can run the model. Recurrent layers must show that they can go on from their states."""
    if not is_flat(model):
        return _say_slow(model, "does not use row attention, so each token reads its whole context again")
    return not mixers_of(model) or _passes(model, _states_agree) or _say_slow(model, "cannot go on from its states")


def extends_states(model: Any) -> bool:
    """Whether recurrent layers go on from their states for several tokens at once. Mamba 1 starts afresh."""
    return _passes(model, _states_are_read)


def _own_cache_agrees(model: Any) -> bool:
    inputs = to_device(padded_prompts(CONTEXTS, 0, "left"), model.device)
    mask, cache = inputs["attention_mask"], dict[str, Any]()
    inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    for span in (slice(0, -2), slice(-2, -1), slice(-1, None)):
        new = {name: inputs[name][:, span] for name in ("input_ids", "position_ids")}
        output = model(**new, attention_mask=mask[:, : span.stop], **cache, use_cache=True)
        cache = cache_of(output)
    return _agrees(model, output.logits[:, -1])


def _states_agree(model: Any) -> bool:
    *_, logits = _read_in_parts(PagedDecoder(model), [-4 if extends_states(model) else -2, -1, None])
    return _agrees(model, logits)


def _states_are_read(model: Any) -> bool:
    """In 16 bits a state that is ignored could pass for rounding, so it is made NaN, which must show."""
    parts = _read_in_parts(decoder := PagedDecoder(model), [-4, None])
    next(parts)
    [*decoder.cache.states.values()][-1].fill_(torch.nan)
    return bool(next(parts).isnan().any())


def _read_in_parts(decoder: PagedDecoder, ends: list[int | None]) -> Iterator[Tensor]:
    groups = [[Reply(0, 0, context)] for context in CONTEXTS]
    for end in ends:
        for group, context in zip(groups, CONTEXTS, strict=True):
            group[0].context = context[:end]
            decoder.cache.reserve(group, len(context), must=True)
        yield decoder.prefill(groups)


def _agrees(model: Any, logits: Tensor) -> bool:
    kind, expected = model.device.type, uncached_logits(model, CONTEXTS).float()
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else narrowest_type(model.parameters())
    errors = (logits - expected).std(1) / expected.std(1)
    # The median, because rounding may send a token to another expert. A real model errs by some 6 eps.
    return not errors.median() > max(2e-3, 24 * torch.finfo(dtype).eps)


@torch.no_grad()
def _passes(model: Any, probe: Callable[[Any], bool]) -> bool:
    """The first call for a model runs a few tiny forwards."""
    if probe not in (verdicts := _VERDICTS.setdefault(model, {})):
        verdicts[probe], modes = False, {module: module.training for module in model.modules()}
        with suppress(RuntimeError, ValueError, TypeError, IndexError, AttributeError, KeyError):
            verdicts[probe] = positions_of(model.config) >= len(CONTEXTS[0]) and probe(model.eval())
        for module, training in modes.items():
            module.training = training
    return verdicts[probe]


def _say_slow(model: Any, fault: str) -> bool:
    """Say it once, and return False."""
    if fault not in (verdicts := _VERDICTS.setdefault(model, {})):
        say(f"Sampling is slow, because {type(model).__name__} {fault}.")
    return verdicts.setdefault(fault, False)
