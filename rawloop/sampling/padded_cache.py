"""Run a causal model that has no row attention a token at a time: with its own cache, if that gives its own results."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from rawloop.errors import say
from rawloop.models.decoder import cache_of, padded_prompts
from rawloop.models.loading import positions_of
from rawloop.models.rope import rope_by_row
from rawloop.packing import to_device
from rawloop.precision import narrowest_type
from rawloop.sampling.kv_cache import Reply

_HAS_GOOD_CACHE: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def padded_decoder(model: Any, group_size: int) -> "CachedDecoder | UncachedDecoder":
    return CachedDecoder(model, group_size) if has_good_cache(model) else UncachedDecoder(model)


def has_good_cache(model: Any) -> bool:
    """Whether a padded batch can go on from the model's cache. The first call for a model runs a few tiny forwards."""
    if model not in _HAS_GOOD_CACHE:
        _HAS_GOOD_CACHE[model] = _cache_gives_same_logits(model)
        if not _HAS_GOOD_CACHE[model]:
            say(f"Sampling is slow, because {type(model).__name__} has no cache that works for a padded batch.")
    return _HAS_GOOD_CACHE[model]


@torch.no_grad()
def _cache_gives_same_logits(model: Any) -> bool:
    """Some families count the padding among their positions, and some cannot drop a row from their cache."""
    contexts = [[4, 5, 6, 7] * 5, [9, 7] * 5, [5, 4, 9] * 4]  # the first is dropped, so all that remain are padded
    if positions_of(model.config) < len(contexts[0]) + 2:
        return False
    replies = [Reply(at, number, context, 0) for at, context in enumerate(contexts) for number in range(2)]

    def after_two_tokens(decoder: Any) -> Tensor:
        decoder.begin(replies, [])
        decoder.keep(replies[2:], [])
        tokens = torch.arange(4, 8, device=model.device)
        return torch.cat([decoder.step(tokens), decoder.step(tokens + 1)]).float()

    kind = model.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else narrowest_type(model.parameters())
    modes = {module: module.training for module in model.modules()}
    try:
        with suppress(RuntimeError, ValueError, TypeError, IndexError, AttributeError, KeyError):
            expected = after_two_tokens(UncachedDecoder(model.eval()))
            errors = (after_two_tokens(CachedDecoder(model, 2)) - expected).std(1) / expected.std(1)
            # The median, because rounding may send a token to another expert. A real model errs by some 6 eps.
            return not errors.median() > max(2e-3, 24 * torch.finfo(dtype).eps)
        return False
    finally:
        for module, training in modes.items():
            module.training = training


class CachedDecoder:
    """With transformers' own cache. It takes no newcomer, so each turn reads its context anew."""

    can_join = False

    def __init__(self, model: Any, group_size: int) -> None:
        self.model, self.group_size = model, group_size

    def begin(self, replies: list[Reply], others: list[Reply]) -> Tensor:
        size = self.group_size if replies[0].is_new else 1
        contexts = [reply.context + reply.tokens for reply in replies[::size]]
        inputs = to_device(padded_prompts(contexts, 0, "left"), self.model.device)
        self.lengths = [*map(len, contexts)]
        self.cache: dict[str, Any] = {}
        self.mask, self.rows = inputs["attention_mask"], {reply: at // size for at, reply in enumerate(replies)}
        return self._forward(inputs["input_ids"]).repeat_interleave(size, 0)

    def keep(self, running: list[Reply], others: Sequence[Reply]) -> list[Reply]:
        if (kept := [self.rows[reply] for reply in running]) != [*range(len(self.mask))]:
            rows = to_device(torch.tensor(kept), self.mask.device)
            (cache,) = self.cache.values()
            cache.reorder_cache(rows)
            self.mask = self.mask[rows]
        self.rows = {reply: row for row, reply in enumerate(running)}
        self.lengths = [reply.length for reply in running]
        return running

    def step(self, tokens: Tensor) -> Tensor:
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self.mask, "position_ids": positions, "logits_to_keep": 1}
        with rope_by_row(self.model, self.lengths):
            output = self.model(**inputs, **self.cache, use_cache=True)
        self.cache = cache_of(output)
        return output.logits[:, -1]


class UncachedDecoder:
    """Reads every context again for each token. Padding comes last, as in training, so no token sees it."""

    can_join = False

    def __init__(self, model: Any) -> None:
        self.model = model

    def begin(self, replies: list[Reply], others: list[Reply]) -> Tensor:
        contexts = [reply.context + reply.tokens for reply in replies]
        inputs = to_device(padded_prompts(contexts, 0, "right"), self.model.device)
        self.lengths = [*map(len, contexts)]
        self.tokens, self.ends = inputs["input_ids"], inputs["attention_mask"].sum(1, keepdim=True) - 1
        self.rows = {reply: row for row, reply in enumerate(replies)}
        return self._forward()

    def keep(self, running: list[Reply], others: Sequence[Reply]) -> list[Reply]:
        kept = [self.rows[reply] for reply in running]
        rows, self.lengths = to_device(torch.tensor(kept), self.tokens.device), [self.lengths[row] for row in kept]
        # Padding that no row needs would count as positions, by which a model may choose its rotary frequencies.
        self.tokens, self.ends = self.tokens[rows, : max(self.lengths)], self.ends[rows]
        self.rows = {reply: row for row, reply in enumerate(running)}
        return running

    def step(self, tokens: Tensor) -> Tensor:
        self.ends, self.lengths = self.ends + 1, [length + 1 for length in self.lengths]
        self.tokens = F.pad(self.tokens, (0, 1)).scatter(1, self.ends, tokens[:, None])
        return self._forward()

    def _forward(self) -> Tensor:
        def at_the_ends(layer: Any, given: tuple[Tensor]) -> Tensor:
            return given[0].take_along_dim(self.ends[..., None], 1)

        mask = torch.arange(self.tokens.shape[1], device=self.ends.device) <= self.ends
        with (
            self.model.get_output_embeddings().register_forward_pre_hook(at_the_ends),
            rope_by_row(self.model, self.lengths),
        ):
            return self.model(input_ids=self.tokens, attention_mask=mask.long(), use_cache=False).logits[:, 0]
