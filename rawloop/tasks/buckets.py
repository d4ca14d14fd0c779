"""Batches of a few fixed shapes, for a compiler that would otherwise start again at each new one."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from rawloop.batches import Batch
from rawloop.data.cache import Rows
from rawloop.errors import UsageError
from rawloop.loss import IGNORE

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


def pad_rows(
    data: Rows, rows: Sequence[int], shape: tuple[int, int], *, pad_id: int, class_weights: np.ndarray | None
) -> Batch:
    """Return tensors with `shape[0]` rows; those beyond `rows` are fillers with no label.

    Without `class_weights` the rows are a language model's, and each position is labelled with the next token.
    """

    def padded(name: str, fill: int, width: int = shape[1], start: int = 0) -> torch.Tensor:
        values = np.full((shape[0], width), fill, np.int64)
        for index, row in enumerate(rows):
            values[index, : len(data[name][row]) - start] = data[name][row][start:]
        return torch.from_numpy(values)

    # A filler sees one position, because attention to none is NaN.
    lengths = [len(data["input_ids"][row]) for row in rows] + [1] * (shape[0] - len(rows))
    batch = {"input_ids": padded("input_ids", pad_id)}
    batch["attention_mask"] = (torch.arange(shape[1]) < torch.tensor(lengths)[:, None]).long()
    if "token_type_ids" in data.columns:
        batch["token_type_ids"] = padded("token_type_ids", 0)
    if "class" in data.columns:
        batch["class"] = padded("class", 0, width=1)
    if class_weights is None:
        return batch | {"labels": padded("labels", IGNORE, start=1)}
    labels = padded("labels", IGNORE, width=shape[1] if "ranges" in data.columns else 1)  # for tokens, or the text
    return batch | {"labels": labels, "weights": torch.from_numpy(class_weights)[labels.clamp(min=0)]}
