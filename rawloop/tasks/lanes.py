"""Lay rows end to end in a few lanes of equal length, so that a batch has almost no padding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Attention costs grow with the square of a lane's length, and short lanes are harder to fill evenly.
LANE_TOKENS = 128
EMPTY = -1


def fill_lanes(sizes: np.ndarray, limit: int, width: int = LANE_TOKENS) -> list[list[int]]:
    """Share out rows, whose `sizes` have one column for each side (source, target). No lane exceeds `limit`."""
    fullest_side = sizes.sum(0).argmax()
    count = max(1, int(sizes[:, fullest_side].sum() // min(max(width, sizes.max()), limit)))
    while count < len(sizes):
        lane_of, loads = _balance(sizes, count)
        if loads.max() <= limit:
            lanes = [np.flatnonzero(lane_of[: len(sizes)] == lane).tolist() for lane in range(count)]
            return [lane for lane in lanes if lane]
        count += 1
    return [[row] for row in range(len(sizes))]


def _balance(sizes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Put the longest rows first into the emptiest lanes, then swap rows while that evens the lanes out."""
    # One row of no length in each lane turns a move into a swap.
    lane_of = np.concatenate([np.zeros(len(sizes), int), np.arange(count)])
    loads = np.zeros((count, sizes.shape[1]), int)
    for row in np.argsort(-sizes.sum(1), kind="stable"):
        lane_of[row] = (loads @ sizes[row]).argmin()
        loads[lane_of[row]] += sizes[row]
    sizes = np.concatenate([sizes, np.zeros_like(loads)])

    for _ in range(4 * count):
        for lane in loads.argmax(0):
            mine = np.flatnonzero(lane_of == lane)
            change = sizes[None] - sizes[mine, None]
            # Half of what a swap would add to the sum of the squared loads.
            cost = (change * (loads[lane] - loads[lane_of] + change)).sum(-1)
            if cost.min() < 0:
                at, theirs = np.unravel_index(cost.argmin(), cost.shape)
                loads[lane] += change[at, theirs]
                loads[lane_of[theirs]] -= change[at, theirs]
                lane_of[mine[at]], lane_of[theirs] = lane_of[theirs], lane
                break
        else:
            break
    return lane_of, loads


def lay_out(rows: Sequence[Sequence[int]], lanes: list[list[int]], pad_id: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return three `(lanes, width)` tensors: tokens, the row that owns each (or EMPTY), and its place in it."""
    shape = len(lanes), max(sum(len(rows[row]) for row in lane) for lane in lanes)
    tokens, owners, positions = np.full(shape, pad_id, np.int64), np.full(shape, EMPTY), np.zeros(shape, np.int64)
    for index, lane in enumerate(lanes):
        end = 0
        for row in lane:
            start, end = end, end + len(rows[row])
            tokens[index, start:end], owners[index, start:end] = rows[row], row
            positions[index, start:end] = np.arange(end - start)
    return torch.from_numpy(tokens), torch.from_numpy(owners), torch.from_numpy(positions)


def lane_mask(query_owners: Tensor, key_owners: Tensor, *, causal: bool, dtype: torch.dtype) -> Tensor:
    """Return an additive `(lanes, 1, queries, keys)` mask under which a token sees only its own row."""
    queries = query_owners[:, None, :, None]
    # Padding may look anywhere: nothing reads its result, and a query with no key would give NaN.
    visible = (queries == key_owners[:, None, None, :]) | (queries == EMPTY)
    if causal:
        visible = visible.tril()
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
