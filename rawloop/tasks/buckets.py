"""Batches of a few fixed shapes, for a compiler that would otherwise start again at each new one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rawloop.batches import Batch
from rawloop.data.cache import Ragged, Rows
from rawloop.errors import UsageError

SHORTEST_BUCKET = 16


def choose_buckets(given: Sequence[int], splits: Sequence[Rows | None], positions: int) -> list[int]:
    """Return the lengths to pad to, rising: the given ones, or else doublings up to the longest row."""
    longest = max(int(rows["input_ids"].lengths().max()) for rows in splits if rows)
    if not given:
        last = min(math.ceil(longest / 8) * 8, positions)
        return [*(SHORTEST_BUCKET << power for power in range(32) if SHORTEST_BUCKET << power < last), last]
    if min(given) < 1 or not longest <= max(given) <= positions:
        raise UsageError(
            f"--length_buckets must be positive, and the largest at least {longest} (the longest row) and at most "
            f"{positions} (the model's positions)."
        )
    return sorted(set(given))


def cut_into_buckets(
    rows: Sequence[int], lengths: np.ndarray, *, buckets: Sequence[int], max_rows: int, devices: int
) -> list[tuple[list[int], tuple[int, int]]]:
    """Return each micro-batch's rows, for all devices together, and its shape. `max_rows` is for one device."""
    longest_first = sorted(rows, key=lambda row: -int(lengths[row]))
    count = math.ceil(len(rows) / (max_rows * devices))
    height = math.ceil(len(rows) / (count * devices)) * devices
    pieces = [longest_first[start : start + height] for start in range(0, len(rows), height)]
    return [(piece, (height, next(size for size in buckets if size >= lengths[piece[0]]))) for piece in pieces]


def pad_column(column: Ragged, rows: Sequence[int], shape: tuple[int, int], fill: int, *, start: int = 0) -> Tensor:
    """Return the rows' values from `start` on, in a tensor of this shape that is otherwise `fill`."""
    values = np.full(shape, fill, np.int64)
    for index, row in enumerate(rows):
        values[index, : len(column[row]) - start] = column[row][start:]
    return torch.from_numpy(values)


def pad_inputs(data: Rows, rows: Sequence[int], shape: tuple[int, int], config: Any) -> Batch:
    """Return a model's inputs in this shape. Rows beyond those given are fillers."""
    # A filler sees one position, because attention to none is NaN.
    lengths = [len(data["input_ids"][row]) for row in rows] + [1] * (shape[0] - len(rows))
    batch = {"input_ids": pad_column(data["input_ids"], rows, shape, config.pad_token_id or 0)}
    batch["attention_mask"] = (torch.arange(shape[1]) < torch.tensor(lengths)[:, None]).long()
    if "token_type_ids" in data.columns:
        batch["token_type_ids"] = pad_column(data["token_type_ids"], rows, shape, 0)
    return batch
