"""Cut a step's rows, or an evaluation's, into micro-batches. Every rank works out the same cut alone."""

import heapq
import math
from collections.abc import Iterable
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch

from rawloop.trees import COST_OF_SHARING, common_starts

# On a CPU one more forward and backward costs about as much as this many tokens: every weight is read again, and
# every gradient added to. On an accelerator, fewer and larger calls always win.
CPU_CALL_COST_IN_TOKENS = 128
# In a row of about this length, attention costs as much as all the rest of a model of a few billion weights.
ATTENTION_PARITY = 16384
T = TypeVar("T")


def cut_step(
    rows: list[int],
    lengths: np.ndarray,
    *,
    rank: int,
    world: int,
    max_rows: int,
    packed: bool,
    device: torch.device,
    max_tokens: int | None = None,
    tokens: Any = None,
) -> list[list[int]]:
    """Return this rank's micro-batches for a step. Every rank gets equally many; a short rank's may be empty.

    None has more than `max_rows` rows or, padding included, more than `max_tokens` tokens; a longer row runs alone.
    If `tokens[row]` gives a row's tokens, rows that start alike are put together, for a causal model to share.
    """
    if not len(rows):
        return []
    longest_first = np.asarray(rows)[np.argsort(-lengths[rows].astype(np.int64), kind="stable")].tolist()
    sizes, ceiling = lengths[longest_first].astype(np.int64), max_tokens or math.inf
    if packed:
        starts = None if tokens is None else [tokens[row] for row in longest_first]
        return [[longest_first[at] for at in piece] for piece in _packed(sizes, starts, world, max_rows, ceiling)[rank]]
    # Dealing like cards gives each rank much the same lengths, so cuts chosen for rank 0 suit them all.
    mine, largest_share = longest_first[rank::world], sizes[::world]
    if device.type == "cpu" or max_tokens:
        call_cost = CPU_CALL_COST_IN_TOKENS if device.type == "cpu" else int(sizes[0]) * len(sizes)
        ends = cheapest_cuts(largest_share, max_rows, max_tokens, call_cost)
    else:
        fewest = math.ceil(len(largest_share) / max_rows)
        ends = [len(largest_share) * (piece + 1) // fewest for piece in range(fewest)]
    return [mine[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _cost(length: Any) -> Any:
    return length * (1 + length / ATTENTION_PARITY)


def _packed(sizes: np.ndarray, starts: Any, world: int, max_rows: int, ceiling: float) -> list[list[list[int]]]:
    """Return every rank's micro-batches, as indices into `sizes`, which descend. Of two cuts it takes the cheaper."""
    calls = math.ceil(max(len(sizes) / max_rows, np.minimum(sizes, ceiling).sum() / ceiling) / world)
    if calls * world == 1 and sizes.sum() <= ceiling:
        return [[[*range(len(sizes))]]]
    order, shared = (range(len(sizes)), np.zeros(len(sizes))) if starts is None else common_starts(starts)
    costs, savings, places = _cost(sizes), _cost(np.append(shared, 0)), np.argsort(order)

    def prices(pieces: list[list[int]]) -> np.ndarray:
        """A row pays for what it does not share with the one that its piece sorts before it."""
        owners = np.repeat(np.arange(len(pieces)), [*map(len, pieces)])
        rows = np.fromiter(chain.from_iterable(pieces), int)
        rows = rows[np.lexsort((places[rows], owners))]
        saved = np.append(0, np.minimum.reduceat(savings, places[rows] + 1)[:-1] * (np.diff(owners) == 0))
        return np.bincount(owners, costs[rows] - saved, len(pieces)) + CPU_CALL_COST_IN_TOKENS

    # The first cut evens out the ranks, and then each rank's micro-batches.
    in_all = savings[1:-1].min() if len(sizes) > 1 else 0  # every piece pays for this once, whatever it holds
    own, room = (costs - in_all).tolist(), sizes.tolist()
    shares = balance(range(len(sizes)), own, world, calls * max_rows)
    cut = [balance(share, own, calls, max_rows, room, ceiling) for share in shares]
    cut = [pieces + [[] for _ in range(max(map(len, cut)) - len(pieces))] for pieces in cut]
    to_beat = (1 - COST_OF_SHARING) * prices([*chain.from_iterable(cut)]).reshape(world, -1).sum(1).max()
    if (savings[1:-1] - in_all).sum() < COST_OF_SHARING * to_beat:
        return cut

    # The second keeps rows that start alike together, and then evens out the ranks with whole micro-batches.
    pieces = fill_in_turn(((row, room[row]) for row in order), ceiling, math.ceil(len(sizes) / (calls * world)))
    pieces += [[] for _ in range(-len(pieces) % world)]
    totals = prices(pieces)
    shares = balance(np.argsort(-totals, kind="stable").tolist(), totals.tolist(), world, len(pieces) // world)
    is_better = max(totals[share].sum() for share in shares) < to_beat
    return [[sorted(pieces[at]) for at in share] for share in shares] if is_better else cut


def balance(
    items: Iterable[int], costs: Any, count: int, max_items: int, sizes: Any = None, ceiling: float = math.inf
) -> list[list[int]]:
    """Give each item in turn to the least busy of `count` bins, or to a new bin if that one has no room."""
    bins: list[list[int]] = [[] for _ in range(count)]
    open_bins = [(0.0, 0, number, 0) for number in range(count)]  # a heap of cost, items, number and size
    for item in items:
        size = sizes[item] if sizes else 0
        if not open_bins or (open_bins[0][1] and open_bins[0][3] + size > ceiling):
            heapq.heappush(open_bins, (0.0, 0, len(bins), 0))
            bins.append([])
        busy, held, number, filled = heapq.heappop(open_bins)
        bins[number].append(item)
        if held + 1 < max_items:
            heapq.heappush(open_bins, (busy + costs[item], held + 1, number, filled + size))
    return bins


def fill_in_turn(sizes: Iterable[tuple[T, int]], ceiling: float, max_items: float = math.inf) -> list[list[T]]:
    """Cut a run of items and their sizes wherever a piece is full. An item above the ceiling has a piece to itself."""
    pieces: list[list[T]] = []
    filled = 0
    for item, size in sizes:
        if not pieces or len(pieces[-1]) == max_items or filled + size > ceiling:
            pieces.append([])
            filled = 0
        pieces[-1].append(item)
        filled += size
    return pieces


def cheapest_cuts(descending: np.ndarray, max_rows: int, max_tokens: int | None, call_cost: int) -> list[int]:
    """Return the ends of the pieces that cost least, a piece costing one call plus its padded size."""
    count = len(descending)
    room = np.clip(max_tokens // np.maximum(descending, 1), 1, max_rows) if max_tokens else min(max_rows, count)
    firsts = np.searchsorted(np.arange(count) + room, np.arange(count + 1))  # the first start that reaches each end
    cost, last_start, steps = np.zeros(count + 1, np.int64), [0], np.arange(count, 0, -1)
    for end, first in enumerate(firsts.tolist()[1:], 1):
        options = cost[first:end] + descending[first:end] * steps[first - end :]
        best = int(options.argmin())
        cost[end] = options[best] + call_cost
        last_start.append(first + best)
    ends = [count]
    while last_start[ends[-1]] > 0:
        ends.append(last_start[ends[-1]])
    return ends[::-1]


def eval_rows(
    lengths: np.ndarray, *, max_rows: int, rank: int, world: int, max_tokens: int | None = None
) -> list[list[int]]:
    """Return this rank's evaluation batches: each row once over all ranks, and equally many batches on each.

    The batches do not depend on the number of ranks, so neither do the predictions. A short rank's last is empty.
    """
    order, start = np.argsort(-np.asarray(lengths), kind="stable").tolist(), 0
    batches: list[list[int]] = []
    while start < len(order) or len(batches) % world:
        longest = max(int(lengths[order[start]]), 1) if start < len(order) else 1
        count = min(max_rows, max(max_tokens // longest, 1)) if max_tokens else max_rows
        batches.append(order[start : (start := start + count)])
    return batches[rank::world]
