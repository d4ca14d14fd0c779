"""The keys and the recurrent states of replies that begin and end at different moments."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from rawloop.packing import to_device


@dataclass(eq=False)
class Reply:
    """One of the replies to a prompt, in its current turn."""

    prompt: int  # an index into the prompts
    number: int  # within that prompt's group
    context: list[int]  # all that this turn follows
    cached: int = 0  # how many tokens the cache has taken in
    turn: int = 0
    tokens: list[int] = field(default_factory=list)  # sampled in this turn, up to and with the one that stopped it
    logprobs: list[float] = field(default_factory=list)  # of those tokens, at the temperature (at 1 if that is 0)
    is_cut: bool = False  # whether it ran out of room before it stopped

    @property
    def length(self) -> int:
        return len(self.context) + len(self.tokens)


class PagedCache:
    """Each reply has a table of pages for its keys, and a slot for its states. A group shares its prompt's full pages.

    Page 0 and slot 0 belong to no reply. They take the writes that a step must make but nobody wants.
    """

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.pages: dict[Hashable, Tensor] = {}  # a layer's keys, or its values, as `[pages, page_size, heads, size]`
        self.states: dict[Hashable, Tensor] = {}  # one state of one mixer, as `[slots, ...]`
        self.tables: dict[Reply, list[int]] = {}
        self.slots: dict[Reply, int] = {}
        self.users = Counter[int]()  # of each page that is in use
        self.page_count = self.slot_count = 1
        self.budget = self.page_bytes = self.slot_bytes = 0  # known after the first forward

    def reserve(self, group: list[Reply], length: int, *, must: bool) -> bool:
        """Give a new group, or one reply that goes on, room for `length` tokens each, if that fits the budget."""
        first, *others = group
        whole, rest = divmod(first.cached, self.page_size)
        if rest and self.users[self.tables[first][whole]] > 1:  # its context now parts from theirs within that page
            first.cached -= rest
        table = self._shortened(first, math.ceil(first.cached / self.page_size))
        size, shared = math.ceil(length / self.page_size), len(first.context) // self.page_size
        pages = len(self.users) + size - len(table) + len(others) * (size - shared)
        slots = len(self.slots) + sum(reply not in self.slots for reply in group)
        if not must and pages * self.page_bytes + slots * self.slot_bytes >= self.budget:
            return False
        taken = set(self.slots.values())
        free_slots = (slot for slot in count(1) if slot not in taken)
        free_pages = (page for page in count(1) if page not in self.users)
        for reply in group:
            start = table if reply is first else self.tables[first][:shared]
            self.users.subtract(self.tables.get(reply, ()))
            self.tables[reply] = [*start, *islice(free_pages, size - len(start))]
            self.users.update(self.tables[reply])
            self.slots[reply] = self.slots.get(reply) or next(free_slots)
        return True

    def release(self, reply: Reply) -> None:
        self._shortened(reply, 0)
        self.tables.pop(reply, None)
        self.slots.pop(reply, None)
        reply.cached = 0

    def grow(self) -> bool:
        """Make the buffers hold all that is reserved, and return whether they moved. Doubling makes that rare."""
        before = self.page_count, self.slot_count
        self.slot_count = max(self.slot_count, max(self.slots.values()) + 1)
        if (needed := max(self.users) + 1) > self.page_count:
            affordable = (self.budget - self.slot_count * self.slot_bytes) // max(self.page_bytes, 1)
            self.page_count = max(needed, min(2 * self.page_count, affordable))
        for buffers, size in ((self.pages, self.page_count), (self.states, self.slot_count)):
            for name, buffer in buffers.items():
                if len(buffer) < size:
                    buffers[name] = F.pad(buffer, (0, 0) * (buffer.ndim - 1) + (0, size - len(buffer)))
        return self.page_count > before[0] or (bool(self.states) and self.slot_count > before[1])

    def write_keys(self, name: Hashable, places: Tensor, new: Tensor) -> Tensor:
        """Write `[tokens, heads, size]` at places that count through all the pages, and return those pages."""
        if name not in self.pages:
            self.pages[name] = new.new_zeros(self.page_count, self.page_size, *new.shape[1:])
            self.page_bytes += self.pages[name][0].nbytes
        self.pages[name].flatten(0, 1).index_copy_(0, places, new)
        return self.pages[name]

    def write_states(self, name: Hashable, slots: Tensor, new: Tensor) -> None:
        if name not in self.states:
            self.states[name] = new.new_zeros(self.slot_count, *new.shape[1:])
        self.states[name].index_copy_(0, slots, new)

    def fork(self, groups: list[list[Reply]]) -> None:
        """Copy what cannot be shared from each group's first reply to its others: the last page, and the states."""
        pairs = [(first, other) for first, *others in groups for other in others]
        last_pages = [
            [self.tables[reply][reply.length // self.page_size] for reply in pair]
            for pair in pairs
            if pair[0].length % self.page_size
        ]
        slots = [[self.slots[reply] for reply in pair] for pair in pairs]
        for buffers, moves in ((self.pages, last_pages), (self.states, slots)):
            if buffers and moves:
                source, target = to_device(torch.tensor(moves), next(iter(buffers.values())).device).T
                for buffer in buffers.values():
                    buffer.index_copy_(0, target, buffer.index_select(0, source))

    def _shortened(self, reply: Reply, size: int) -> list[int]:
        table = self.tables.get(reply, [])
        while len(table) > size:
            self.users[page := table.pop()] -= 1
            if not self.users[page]:
                del self.users[page]
        return table
