"""Batches of a few fixed shapes, for a compiler that would otherwise start again at each new one."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rawloop.batches import Batch
from rawloop.data.cache import BRANCHES, Ragged, Rows
from rawloop.errors import UsageError
from rawloop.models.forward import LAYER_STACKS
from rawloop.models.rope import rope_by_mask, rope_reach
from rawloop.packing import IGNORE, pack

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


def pad_rows(
    data: Rows, rows: Sequence[int], shape: tuple[int, int], config: Any, *, labels: Literal["next", "token", "row"]
) -> Batch:
    """Return a batch of exactly this shape. Rows beyond those given are fillers, whose `labels` are all -100.

    A position is labelled with the "next" token or with a class for its own "token", or there is one for each "row".
    """
    # A filler sees one position, because attention to none is NaN.
    lengths = [len(data["input_ids"][row]) for row in rows] + [1] * (shape[0] - len(rows))
    batch = {"input_ids": pad_column(data["input_ids"], rows, shape, config.pad_token_id or 0)}
    batch["attention_mask"] = (torch.arange(shape[1]) < torch.tensor(lengths)[:, None]).long()
    width = 1 if labels == "row" else shape[1]
    batch["labels"] = pad_column(data["labels"], rows, (shape[0], width), IGNORE, start=int(labels == "next"))
    for name, width in (("token_type_ids", shape[1]), ("class", 1)):
        if name in data.columns:
            batch[name] = pad_column(data[name], rows, (shape[0], width), 0)
    if BRANCHES in data.columns and data[BRANCHES].values.size:  # the same for every batch, as the compiler needs
        batch |= _branch_masks(data, rows, shape, config)
        for index, row in enumerate(rows):
            batch["labels"][index, data[BRANCHES][row][::2].astype(int) - 1] = IGNORE
    return batch


def _branch_masks(data: Rows, rows: Sequence[int], shape: tuple[int, int], config: Any) -> Batch:
    """Return `position_ids`, and for each token the first later one that no longer sees it."""
    kinds = set(getattr(config, "layer_types", None) or ["full_attention"])
    if kinds != {"full_attention"} or (getattr(config, "sliding_window", None) or shape[1]) < shape[1]:
        raise UsageError(
            "This chat template rewrites earlier replies. Under XLA that needs a model with plain, full attention. "
            "Give a --chat_template that keeps them, or make each reply the end of a row of its own."
        )
    positions, ends = torch.arange(shape[1]).repeat(shape[0], 1), torch.full(shape, shape[1])
    for index, row in enumerate(rows):
        whole = data["input_ids"][row]
        tree = pack({"input_ids": [whole], "labels": [data["labels"][row]], BRANCHES: [data[BRANCHES][row]]}, [0])
        if tree.branch_ends is not None:
            positions[index], ends[index, : len(tree.input_ids)] = 0, tree.branch_ends
            positions[index, : len(tree.input_ids)] = tree.position_ids
    return {"position_ids": positions, "branch_ends": ends}


def _model_inputs(model: Any, batch: Batch) -> Batch:
    inputs: Batch = {name: batch[name] for name in ("input_ids", "token_type_ids", "attention_mask") if name in batch}
    lowest = torch.finfo(model.dtype).min
    if "branch_ends" in batch:
        places = torch.arange(batch["input_ids"].shape[1], device=batch["input_ids"].device)
        is_hidden = (places[:, None] < places) | (places[:, None] >= batch["branch_ends"][:, None, None])
        inputs |= {"attention_mask": is_hidden.to(model.dtype) * lowest, "position_ids": batch["position_ids"]}
    elif model.config.model_type in LAYER_STACKS and not getattr(model.config, "is_decoder", False):
        # These take a ready-made mask, which spares transformers a host read.
        inputs["attention_mask"] = (1 - batch["attention_mask"][:, None, None].to(model.dtype)) * lowest
    return inputs | ({"use_cache": False} if getattr(model.config, "use_cache", False) else {})


def padded_logits(model: Any, batch: Batch) -> Tensor:
    """Return the model's logits for a `pad_rows` batch, in fp32. No shape depends on the data."""
    if "branch_ends" in batch and batch["input_ids"].shape[1] > (limit := rope_reach(model, 1)):
        raise UsageError(
            f"This chat template rewrites earlier replies, and this model rotates rows of over {limit} tokens in "
            f"another way. Under XLA, keep --length_buckets within {limit}, or give another --chat_template."
        )
    with rope_by_mask(model, batch["attention_mask"]):
        return model(**_model_inputs(model, batch)).logits.float()


def padded_logits_and_states(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """As `padded_logits`, together with what a language model's output layer read."""
    seen: list[Tensor] = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0])):
        return padded_logits(model, batch), seen[0]
