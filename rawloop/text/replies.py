"""Sample several replies to each prompt, with the prompt computed once and finished replies dropped from the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rawloop.attention import attend_by_row
from rawloop.distributed import any_rank
from rawloop.errors import UsageError
from rawloop.models.decoder import generating, padded_prompts
from rawloop.models.row_attention import flat_inputs, is_flat
from rawloop.packing import pack_aligned, to_device

UNUSUAL_ATTENTION = ("attn_logit_softcapping", "v_head_dim")  # capped scores, and values of another size than keys
BELOW_ONE = 1 - 2**-24  # in fp32, a draw above this would become 1, which lies beyond every token's share


@torch.no_grad()
def sample_groups(
    model: Any,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    *,
    count: int,
    max_new_tokens: int,
    temperature: float = 1.0,
    synced: bool = False,
) -> list[list[list[int]]]:
    """Return `count` replies for each prompt, each up to and with the token that stopped it.

    They are drawn from the model's own distribution at this temperature (0 for the likeliest), whatever its generation
    config says. A reply's random numbers depend only on its prompt's entry in `seeds` and its number in the group.
    With `synced`, as FSDP needs, every rank must call it, and all go on until the last has finished.
    """
    if not prompts:
        return sample_groups(model, [[0]], [[0]], count=1, max_new_tokens=1, synced=synced)[:0]
    device, stops = model.device, set(np.atleast_1d(model.generation_config.eos_token_id).tolist())
    draws = [np.random.RandomState([*seed, n]).random_sample(max_new_tokens) for seed in seeds for n in range(count)]
    uniform = to_device(torch.tensor(np.minimum(draws, BELOW_ONE), dtype=torch.float32), device)
    is_plain = not any(getattr(model.config.get_text_config(), name, None) for name in UNUSUAL_ATTENTION)
    decoder = (
        _FlatDecoder(model, count, max_new_tokens) if is_flat(model) and is_plain else _PaddedDecoder(model, count)
    )
    replies: list[list[int]] = [[] for _ in draws]
    live = list(range(len(draws)))  # the reply in each row of the batch
    with generating(model):
        logits = decoder.start(prompts).repeat_interleave(count, 0)
        for place in range(max_new_tokens):
            tokens = _draw(logits, uniform[:, place], temperature)
            for reply, token in zip(live, tokens.tolist(), strict=True):  # the only host read for a token
                replies[reply].append(token)
            kept = _without_gaps([replies[reply][-1] not in stops and place + 1 < max_new_tokens for reply in live])
            if not kept:
                break
            if synced:
                any_rank(True)
            if len(kept) < len(live):
                tokens, uniform, live = _take(tokens, kept), _take(uniform, kept), [live[row] for row in kept]
                decoder.keep(kept)
            logits = decoder.step(tokens)
        while synced and any_rank(False)[0]:
            model(input_ids=tokens[None, :1], use_cache=False)  # the other ranks still need this one's shards
    return [replies[start : start + count] for start in range(0, len(replies), count)]


def _draw(logits: Tensor, uniform: Tensor, temperature: float) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp(max=logits.shape[1] - 1)


def _take(tensor: Tensor, rows: list[int]) -> Tensor:
    """Indexing with the list itself would make the host wait for the device."""
    return tensor[to_device(torch.tensor(rows), tensor.device)]


def _without_gaps(goes_on: list[bool]) -> list[int]:
    """Return the rows that go on. The last ones fill the gaps, so that few have to move."""
    size = sum(goes_on)
    movers = (row for row in range(size, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(movers) for row in range(size)]


class _FlatDecoder:
    """For a model with row attention. It stands in for the row layout, and keeps every layer's keys and values.

    They are written in place, where transformers' cache would copy them all for each token.
    """

    def __init__(self, model: Any, count: int, max_new_tokens: int) -> None:
        self.model, self.count, self.room = model, count, max_new_tokens
        self.caches: dict[int, Tensor] = {}  # for each layer: [2, replies, heads, places, size]
        self.masks: dict[int | None, Tensor] = {}
        self.calls = self.filled = 0

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Return the logits after each prompt. In the cache, all prompts end at the same place."""
        self.batch = pack_aligned(prompts, [[]] * len(prompts), range(len(prompts))).to(self.model.device)
        lengths = to_device(torch.tensor(self.batch.lengths), self.model.device)
        self.first_places = (max(self.batch.lengths) - lengths).repeat_interleave(self.count)
        logits = self._forward(flat_inputs(self.batch), lengths.cumsum(0) - 1)
        self.filled = max(self.batch.lengths)
        return logits

    def keep(self, kept: list[int]) -> None:
        """Go on with only these rows, in this order."""
        for row, source in ((row, source) for row, source in enumerate(kept) if row != source):
            for cache in self.caches.values():
                cache[:, row, :, : self.filled] = cache[:, source, :, : self.filled]
        self.first_places = _take(self.first_places, kept)

    def step(self, tokens: Tensor) -> Tensor:
        """Return the logits after one more token for each row."""
        self.masks = {}
        inputs = {"input_ids": tokens[None], "position_ids": (self.filled - self.first_places)[None]}
        logits = self._forward(flat_inputs(self.batch) | inputs, None)
        self.filled += 1
        return logits

    def _forward(self, inputs: dict[str, Any], wanted: Tensor | None) -> Tensor:
        def pick(layer: Any, given: tuple[Tensor]) -> Tensor:
            return given[0] if wanted is None else given[0][:, wanted]

        self.calls = 0
        with self.model.get_output_embeddings().register_forward_pre_hook(pick):
            return self.model(**inputs | {"row_layout": self}, use_cache=False).logits[0]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Take what `attend_by_row` takes. The layers call it in the same order in every forward."""
        self.calls += 1
        new = torch.cat([key.to(value.dtype), value])  # [2, heads, tokens, size]
        if not self.filled:
            longest = max(self.batch.lengths)
            shape = 2, len(self.batch.lengths), self.count, key.shape[1], longest + self.room, key.shape[3]
            cache = new.new_zeros(shape)
            for number, part in enumerate(new.split(self.batch.lengths, dim=2)):
                cache[:, number, :, :, longest - part.shape[2] : longest] = part[:, None]
            self.caches[self.calls] = cache.flatten(1, 2)
            return attend_by_row(query, key, value, self.batch.layout, **options)
        rows, window = query.shape[2], options["window"]
        cache = self.caches[self.calls][:, :rows, :, : self.filled + 1]
        cache[:, :, :, -1] = new.transpose(1, 2)
        if window not in self.masks:
            first = self.first_places.clamp(min=self.filled + 1 - window) if window else self.first_places
            self.masks[window] = (torch.arange(self.filled + 1, device=first.device) >= first[:, None])[:, None, None]
        # The heads that share a key go in as that key's queries, so that no key is repeated.
        grouped = query[0].transpose(0, 1).reshape(rows, key.shape[1], -1, query.shape[3]).to(cache.dtype)
        output = F.scaled_dot_product_attention(grouped, cache[0], cache[1], self.masks[window], scale=options["scale"])
        return output.reshape(1, rows, query.shape[1], -1)


class _PaddedDecoder:
    """For any other model, with transformers' own cache."""

    def __init__(self, model: Any, count: int) -> None:
        self.model, self.count = model, count
        self.cache: Any = None

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        inputs = to_device(padded_prompts(prompts, 0, "left"), self.model.device)
        self.mask = inputs["attention_mask"]
        logits = self._forward(inputs["input_ids"])
        self.keep([row for row in range(len(prompts)) for _ in range(self.count)])
        return logits

    def keep(self, kept: list[int]) -> None:
        rows = to_device(torch.tensor(kept), self.mask.device)
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def step(self, tokens: Tensor) -> Tensor:
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self.mask, "position_ids": positions, "logits_to_keep": 1}
        output = self.model(**inputs, past_key_values=self.cache, use_cache=True)
        if (cache := getattr(output, "past_key_values", None)) is None:
            raise UsageError(f"{type(self.model).__name__} keeps no cache of keys and values, which sampling needs.")
        self.cache = cache
        return output.logits[:, -1]
