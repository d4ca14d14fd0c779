"""Run a causal model a token at a time, for replies that begin and end at different moments."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rawloop.attention import RowLayout, Segments, attend_by_row
from rawloop.models.rope import rope_by_row
from rawloop.models.row_attention import flat_arguments
from rawloop.packing import to_device

PLACES_AT_ONCE = 32  # a cache grows by a multiple of this, so it is seldom copied and never far too large


@dataclass(eq=False)
class Reply:
    """One of the replies to a prompt, in its current turn."""

    prompt: int  # an index into the prompts
    number: int  # within that prompt's group
    context: list[int]  # all that this turn follows
    shared: int  # how many of those tokens are the prompt's
    cached: int = 0  # how many of them earlier turns have computed
    turn: int = 0
    tokens: list[int] = field(default_factory=list)  # sampled in this turn, up to and with the one that stopped it
    logprobs: list[float] = field(default_factory=list)  # of those tokens, at the temperature (at 1 if that is 0)
    is_cut: bool = False  # whether it ran out of room before it stopped

    @property
    def length(self) -> int:
        return len(self.context) + len(self.tokens)

    @property
    def is_new(self) -> bool:
        """Whether it still has only the prompt, as all of its group have."""
        return self.turn == 0 and not self.tokens


class SharedDecoder:
    """For a model with row attention. A prompt's keys are held once, and read once a token, for all its replies.

    It is passed to the layers in place of the row layout.
    """

    can_join = True  # whether a reply can begin while others run

    def __init__(self, model: Any, group_size: int) -> None:
        self.model, self.group_size = model, group_size
        self.prompts, self.own = _Cache(), _Cache()
        self.masks: dict[int | None, Tensor] = {}
        self.spreads: dict[int, Tensor] = {}
        self.layout: RowLayout | None = None  # of the contexts that are being read; None for one token a reply

    def begin(self, replies: list[Reply], others: list[Reply]) -> Tensor:
        """Return the logits after each context, for whole new groups or else for replies that go on.

        Besides theirs, only the keys of the `others` are kept.
        """
        self.prompts.arrange([], [reply.prompt for reply in others + replies])
        self.own.arrange([], others + replies)
        is_new = replies[0].is_new
        self.fed = fed = replies[:: self.group_size] if is_new else replies
        spans = [np.arange(reply.cached, reply.length) for reply in fed]
        queries = self._segments(spans)
        self.layout = RowLayout(queries, self._segments([np.arange(reply.length) for reply in fed]))
        self.empty_mask = flat_arguments(self.layout)["attention_mask"]
        slots = [self.prompts.slots[reply.prompt] if is_new else self.own.slots[reply] for reply in fed]
        starts = [0 if is_new else reply.shared for reply in fed]
        self.written = self.prompts if is_new else self.own
        self.slots = self._tensor(slots)[queries.token_rows]
        self.places = queries.position_ids - self._tensor(starts)[queries.token_rows]
        self.filled = max(reply.length - start for reply, start in zip(fed, starts, strict=True))
        tokens = self._tensor([token for reply in fed for token in (reply.context + reply.tokens)[reply.cached :]])
        ends = self._tensor(np.cumsum(queries.lengths) - 1)
        with (
            self.model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, ends]),
            rope_by_row(self.model, [reply.length for reply in fed], queries.token_rows),
        ):
            logits = self._forward(tokens, queries.position_ids)
        return logits.repeat_interleave(self.group_size, 0) if is_new else logits

    def keep(self, running: list[Reply], others: list[Reply]) -> list[Reply]:
        """Return the running replies in the order in which `step` takes them."""
        self.prompts.arrange((reply.prompt for reply in running), (reply.prompt for reply in others))
        self.own.arrange(running, others)
        running = sorted(running, key=self.own.slots.__getitem__)
        columns = [
            (self.prompts.slots[r.prompt], r.number, r.shared, r.length - 1 - r.shared, row)
            for row, r in enumerate(running)
        ]
        self.groups, self.numbers, self.shared, self.places, self.slots = self._tensor(columns).T
        last_group, _, self.longest, self.filled, _ = map(max, zip(*columns, strict=True))
        self.longest = max(self.longest, 1)  # no product is empty, even if no reply shares its prompt any more
        self.lengths = [reply.length for reply in running]
        self.group_count, self.layout, self.written, self.spreads = last_group + 1, None, self.own, {}
        return running

    def step(self, tokens: Tensor) -> Tensor:
        """Return the logits after one more token for each running reply."""
        self.masks, self.filled = {}, self.filled + 1
        # The sampler calls `keep` again before a reply outgrows its frequencies, so these lengths hold until then.
        with rope_by_row(self.model, self.lengths, self.slots):
            logits = self._forward(tokens, self.shared + self.places)
        self.places = self.places + 1
        return logits

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Take what `attend_by_row` takes. The layers call it in the same order in every forward."""
        keys, values = (self.layer, "keys"), (self.layer, "values")
        self.layer += 1
        for name, new in ((keys, key), (values, value)):
            self.written.write(name, self.slots, self.places, new[0].transpose(0, 1).to(value.dtype), self.filled)
        if self.layout is None:
            with torch.autocast(query.device.type, enabled=False):
                return self._attend_once(query[0].transpose(0, 1), keys, values, **options)
        if self.written is self.own:
            key, value = self._end_to_end(keys), self._end_to_end(values)
        return attend_by_row(query, key, value, self.layout, **options)

    def _attend_once(self, query: Tensor, keys: Hashable, values: Hashable, **options: Any) -> Tensor:
        """One softmax spans the prompt's keys and the reply's own, which torch's fused kernels cannot do."""
        (rows, heads, size), cap = query.shape, options["softcap"]
        own_keys, own_values = (self.own.tensors[name][:rows, :, : self.filled] for name in (keys, values))
        prompt_keys, prompt_values = (
            self.prompts.tensors[name][: self.group_count, :, : self.longest] for name in (keys, values)
        )
        # The heads that share a key go in as that key's queries, so that no key is repeated.
        query = query.reshape(rows, own_keys.shape[1], -1, size).to(own_keys.dtype)
        scores = torch.cat([self._by_group(query, prompt_keys.mT), _product(query, own_keys.mT)], -1)
        scores *= options["scale"] or size**-0.5
        scores = cap * torch.tanh(scores / cap) if cap else scores
        weights = scores.add_(self._mask(options["window"])).softmax(-1).to(own_values.dtype)
        output = self._by_group(weights[..., : self.longest], prompt_values)
        output += _product(weights[..., self.longest :], own_values)
        return output.to(own_values.dtype).reshape(1, rows, heads, -1)

    def _by_group(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiply each reply's matrices by its prompt's, in one product for the whole group."""
        (groups, heads), size = right.shape[:2], self.group_size
        if heads not in self.spreads:  # whole rows by one index are copied much faster than entries by several
            matrices = self.groups[:, None] * heads + torch.arange(heads, device=left.device)
            self.spreads[heads] = (matrices * size + self.numbers[:, None]).flatten()
        spread = left.new_zeros(groups * heads * size, *left.shape[2:])
        spread.index_copy_(0, self.spreads[heads], left.flatten(0, 1))
        product = _product(spread.view(groups, heads, size * left.shape[2], left.shape[3]), right)
        product = product.view(len(spread), left.shape[2], right.shape[3]).index_select(0, self.spreads[heads])
        return product.unflatten(0, left.shape[:2])

    def _mask(self, window: int | None) -> Tensor:
        if window not in self.masks:
            shared, places = self.shared[:, None], self.places[:, None]
            in_prompt, in_own = (torch.arange(size, device=shared.device) for size in (self.longest, self.filled))
            distances = torch.cat(
                [torch.where(in_prompt < shared, shared + places - in_prompt, -1), places - in_own], 1
            )
            unseen = (distances < 0) | (distances >= window) if window else distances < 0
            self.masks[window] = torch.where(unseen, -torch.inf, 0.0)[:, None, None]
        return self.masks[window]

    def _end_to_end(self, name: Hashable) -> Tensor:
        parts = []
        for reply in self.fed:
            parts.append(self.prompts.tensors[name][self.prompts.slots[reply.prompt], :, : reply.shared])
            parts.append(self.own.tensors[name][self.own.slots[reply], :, : reply.length - reply.shared])
        return torch.cat(parts, 1)[None]

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        self.layer = 0
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": self.empty_mask}
        return self.model(**inputs, row_layout=self, use_cache=False).logits[0]

    def _segments(self, positions: list[np.ndarray]) -> Segments:
        lengths = [*map(len, positions)]
        rows = np.repeat(np.arange(len(lengths)), lengths)
        return Segments(lengths, self._tensor(rows), self._tensor(np.concatenate(positions)))

    def _tensor(self, numbers: Any) -> Tensor:
        return to_device(torch.tensor(numbers, dtype=torch.long), self.model.device)


class _Cache:
    """Keys and values as `[slots, heads, places, size]`. They are written in place, and each slot has one owner."""

    def __init__(self) -> None:
        self.tensors: dict[Hashable, Tensor] = {}
        self.slots: dict[Hashable, int] = {}
        self.size = 0

    def arrange(self, first: Iterable[Hashable], rest: Iterable[Hashable]) -> None:
        """Give the first slots to `first` and any others to `rest`, moving as few as possible."""
        front, before = dict.fromkeys(first), self.slots
        owners = front | dict.fromkeys(rest)
        staying = {o: before[o] for o in owners if o in before and (before[o] < len(front)) == (o in front)}
        taken = set(staying.values())
        free = (slot for slot in count() if slot not in taken)
        self.slots = {owner: staying[owner] if owner in staying else next(free) for owner in owners}
        self.size = max(self.size, len(owners))
        moves = [(before[owner], self.slots[owner]) for owner in owners if owner in before and owner not in staying]
        if moves and self.tensors:
            source, target = to_device(torch.tensor(moves), next(iter(self.tensors.values())).device).T
            for name in self.tensors:
                tensor = self._with_room(name, 0)
                tensor.index_copy_(0, target, tensor.index_select(0, source))

    def write(self, name: Hashable, slots: Tensor, places: Tensor, new: Tensor, filled: int) -> None:
        """`new` is `[tokens, heads, size]`, and all its places are below `filled`."""
        if name not in self.tensors:
            self.tensors[name] = new.new_zeros(0, new.shape[1], 0, new.shape[2])
        self._with_room(name, filled)[slots, :, places] = new

    def _with_room(self, name: Hashable, filled: int) -> Tensor:
        slots, _, places, _ = self.tensors[name].shape
        if slots < self.size or places < filled:
            more = max(filled + -filled % PLACES_AT_ONCE - places, 0)
            self.tensors[name] = F.pad(self.tensors[name], (0, 0, 0, more, 0, 0, 0, self.size - slots))
        return self.tensors[name]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in fp32 or wider, as fused kernels have it. Scores in 16 bits would be another policy's."""
    if left.is_cuda and left.dtype.itemsize == 2 and not torch.version.hip:
        return torch.bmm(left.flatten(0, 1), right.flatten(0, 1), out_dtype=torch.float32).unflatten(0, left.shape[:2])
    dtype = torch.promote_types(left.dtype, torch.float32)
    return left.to(dtype) @ right.to(dtype)
