"""Run a model with row attention on a paged cache: first whole contexts, then one token a reply."""

from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from rawloop.attention import RowLayout, Segments, attend_by_row
from rawloop.flash import varlen_kernel
from rawloop.models.rope import rope_by_row, rope_reach
from rawloop.models.row_attention import flat_arguments
from rawloop.packing import to_device
from rawloop.sampling.draw import Draw
from rawloop.sampling.graphs import Graphs, can_record
from rawloop.sampling.kv_cache import PagedCache, Reply
from rawloop.sampling.paged_attention import FLASH_PAGE, PagedRows

# Tokens between two host reads. With more, a GPU waits less often, but decodes longer for replies that have stopped.
TOKENS_PER_READ = 8
SMALL_PAGE = 16  # where pages are gathered, a smaller one wastes less
FEWEST_ROWS = 16  # of a recorded step. Fewer would be no quicker, because the weights must be read anyway.
BYTES_A_LOGIT = 20  # the draw holds a few copies of a reply's logits in fp32


class PagedDecoder:
    """It is passed to the layers in place of the row layout, and they call its `attend` and `mix`."""

    def __init__(self, model: Any, *, records: bool = False) -> None:
        self.model, self.device, self.records = model, model.device, records
        self.cache = PagedCache(FLASH_PAGE if varlen_kernel(self.device) else SMALL_PAGE)
        self.graphs: Graphs | None = None
        self.mixer_caches: dict[nn.Module, Any] = {}  # each mixer's own, into which its states are put for a call

    def prefill(self, groups: list[list[Reply]]) -> Tensor:
        """Read what the cache lacks of each group's common tokens, and return every reply's next logits."""
        cache, fed, size = self.cache, [group[0] for group in groups], self.cache.page_size
        if cache.grow():
            self.graphs = None
        queries = self._segments([np.arange(reply.cached, reply.length) for reply in fed])
        self.rows: RowLayout | PagedRows = RowLayout(queries, self._segments([np.arange(r.length) for r in fed]))
        self.arguments = flat_arguments(self.rows)
        places = [np.add.outer(np.multiply(cache.tables[r], size), np.arange(size)).ravel()[: r.length] for r in fed]
        self.places = self._tensor(np.concatenate([its[r.cached :] for its, r in zip(places, fed, strict=True)]))
        self.all_places, self.fed = self._tensor(np.concatenate(places)), fed
        self.slots = self.next_slots = self._tensor([cache.slots[reply] for reply in fed])
        tokens = self._tensor([token for reply in fed for token in (reply.context + reply.tokens)[reply.cached :]])
        ends = self._tensor(np.cumsum(queries.lengths) - 1)
        with (
            self.model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, ends]),
            rope_by_row(self.model, [reply.length for reply in fed], queries.token_rows),
        ):
            logits = self._forward(tokens, queries.position_ids)
        cache.slot_bytes = BYTES_A_LOGIT * logits.shape[1] + sum(states[0].nbytes for states in cache.states.values())
        cache.fork(groups)
        for reply in (reply for group in groups for reply in group):
            reply.cached = reply.length
        return logits[self._tensor(np.repeat(np.arange(len(groups)), [*map(len, groups)]))]

    def decode(self, replies: list[Reply], uniform: np.ndarray, draw: Draw, stop_tokens: Collection[int]) -> Tensor:
        """Draw a token for each column of `uniform` that it has. Return `[steps, replies, 2]`, as `draw` gives them."""
        cache, lengths, steps = self.cache, [reply.length for reply in replies], uniform.shape[1]
        rows, width = len(replies), -(-(max(lengths) - 1 + steps) // cache.page_size)
        # Past a model's first rotary frequencies, each row's own are chosen by the host.
        records = self.records and can_record(self.model) and max(lengths) <= rope_reach(self.model, 1)
        if records:
            rows = min(_power_of_two(max(rows, FEWEST_ROWS)), cache.slot_count - 1)
            width = _power_of_two(max(width, FLASH_PAGE // cache.page_size))

        def padded(values: Any, dtype: Any = np.int64) -> Tensor:
            array = np.zeros((rows, *np.shape(values[0])), dtype)  # so the padding writes to page 0 and slot 0
            array[: len(replies)] = values
            return torch.from_numpy(array)

        slots = [cache.slots[reply] for reply in replies]
        inputs = {
            "tokens": padded([reply.tokens[-1] for reply in replies]),
            "positions": padded([length - 1 for length in lengths]),
            "table": padded([(cache.tables[reply] * width)[:width] for reply in replies]),  # filled with its own pages
            "slots": padded(slots),
            "next_slots": padded(slots),
            "history": padded(draw.history(replies, width * cache.page_size)),
            "uniform": padded(np.pad(uniform, ((0, 0), (0, TOKENS_PER_READ - steps))), np.float32),
            "stops": torch.tensor([*stop_tokens], dtype=torch.long),
            "drawn": torch.zeros(TOKENS_PER_READ, rows, 2),
            "done": torch.zeros(1, dtype=torch.long),
        }
        step, loaded = partial(self._step, draw), None
        if records:
            self.graphs = self.graphs or Graphs(self.model)
            loaded = self.graphs.load(step, inputs)
        inputs = loaded[1] if loaded else to_device(inputs, self.device)
        with nullcontext() if records else rope_by_row(self.model, lengths, torch.arange(rows, device=self.device)):
            for _ in range(steps):
                loaded[0]() if loaded else step(**inputs)
        return inputs["drawn"][:steps, : len(replies)]

    def _step(self, draw: Draw, *, tokens: Tensor, positions: Tensor, table: Tensor, **given: Tensor) -> Tensor:
        """Draw one token a row, and leave the inputs ready for the next step. All that changes is in those tensors."""
        size = self.cache.page_size
        self.rows, self.slots, self.next_slots = PagedRows(table, positions), given["slots"], given["next_slots"]
        self.places = table.gather(1, positions[:, None] // size)[:, 0] * size + positions % size
        logits, history, done = self._forward(tokens, positions), given["history"], given["done"]
        if history.shape[1]:
            history.scatter_(1, positions[:, None], tokens[:, None])
        drawn = draw(logits, given["uniform"].index_select(1, done)[:, 0], history)
        given["drawn"].index_copy_(0, done, drawn[None])
        tokens.copy_(drawn[:, 0])
        # A reply that has stopped runs on until the host looks, but keeps the states that a next turn needs.
        self.next_slots.masked_fill_((tokens[:, None] == given["stops"]).any(1), 0)
        positions.add_(1)
        done.add_(1)
        return logits

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        self.layer = 0
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], **self.arguments, "row_layout": self}
        return self.model(**inputs, use_cache=False).logits[0]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Take what `attend_by_row` takes. The layers call it in the same order in every forward."""
        device, self.layer = query.device.type, self.layer + 1
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
        keys, values = (
            self.cache.write_keys((self.layer, name), self.places, new[0].transpose(0, 1).to(dtype))
            for name, new in (("keys", key), ("values", value))
        )
        if isinstance(self.rows, PagedRows):
            with torch.autocast(device, enabled=False):
                return self.rows.attend(query[0].transpose(0, 1).to(dtype), keys, values, **options)[None]
        key, value = (pages.flatten(0, 1)[self.all_places].transpose(0, 1)[None] for pages in (keys, values))
        return attend_by_row(query, key, value, self.rows, **options)

    def mix(self, mixer: nn.Module, forward: Callable[[Tensor, Any], Tensor], hidden: Tensor) -> Tensor:
        """Run a recurrent layer on `[1, tokens, width]`, from each reply's own state."""

        def run(hidden: Tensor, rows: slice, has_state: bool) -> Tensor:
            cache = self.mixer_caches[mixer] if has_state else DynamicCache(config=self.model.config)
            for number, (states, key) in enumerate(_states_in(cache)):
                states[key] = self.cache.states[mixer, number].index_select(0, self.slots[rows])
            output = forward(hidden, cache)
            for number, (states, key) in enumerate(_states_in(cache)):
                self.cache.write_states((mixer, number), self.next_slots[rows], states[key])
                states[key] = states[key].new_empty(0)  # or every layer would hold a second copy of its states
            self.mixer_caches.setdefault(mixer, cache)
            return output

        if isinstance(self.rows, PagedRows):
            return run(hidden.transpose(0, 1), slice(None), True).transpose(0, 1)
        parts = hidden.split([reply.length - reply.cached for reply in self.fed], 1)  # padding would change a state
        return torch.cat([run(part, slice(at, at + 1), self.fed[at].cached > 0) for at, part in enumerate(parts)], 1)

    def _segments(self, positions: list[np.ndarray]) -> Segments:
        lengths = [*map(len, positions)]
        rows = np.repeat(np.arange(len(lengths)), lengths)
        return Segments(lengths, self._tensor(rows), self._tensor(np.concatenate(positions)))

    def _tensor(self, numbers: Any) -> Tensor:
        return to_device(torch.tensor(numbers, dtype=torch.long), self.device)


def _states_in(cache: Any) -> Iterator[tuple[dict[int, Tensor], int]]:
    for layer in cache.layers:
        for states in (getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {})):
            yield from ((states, key) for key, state in states.items() if state is not None)


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
