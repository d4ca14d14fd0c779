"""Cut a step's groups of sampled replies into micro-batches."""

from typing import Any

import numpy as np

from rawloop.checkpoint.adapters import stock_model
from rawloop.cutting import cut_step
from rawloop.models.forward import shares_starts
from rawloop.models.row_attention import is_flat


def cut_groups(
    model: Any, groups: list[int], sizes: np.ndarray, lengths: np.ndarray, *, max_rows: int, **options: Any
) -> list[list[int]]:
    """As `cut_step` for these groups, but a micro-batch lists replies, numbered through all the step's groups.

    A model that computes a prompt once gets whole groups, whose tokens are `sizes`. Any other gets single replies,
    whose tokens with their prompt are `lengths`, as `[groups, replies]`.
    """
    numbers, model = np.arange(lengths.size).reshape(lengths.shape), stock_model(model)
    if shares_starts(model):
        parts = cut_step(groups, sizes, max_rows=max_rows, packed=True, **options)
        return [numbers[part].flatten().tolist() for part in parts]
    replies, max_replies = numbers[groups].flatten().tolist(), min(max_rows * lengths.shape[1], lengths.size)
    return cut_step(replies, lengths.flatten(), max_rows=max_replies, packed=is_flat(model), **options)
