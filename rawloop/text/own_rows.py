"""Rows for a language model from the user's own dataset and collator."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rawloop.data.records import Source
from rawloop.errors import UsageError
from rawloop.run.imports import build


def collated_source(
    dataset: Mapping[str, Any], collator: Mapping[str, Any] | None, flag: str, tokenizer: Any, path: str | None
) -> Source:
    """Run every item through the collator once, alone, and return the results without their padding.

    From there they are ordinary rows of `input_ids`, which can be packed, fingerprinted and resumed.
    """
    torch.manual_seed(0)  # a dataset that draws random numbers must give every rank and restart the same rows
    items = build(dataset, flag, tokenizer=tokenizer, **({"path": path} if path else {}))
    collate = build(collator, "collator", tokenizer=tokenizer) if collator else None
    if not hasattr(items, "__len__") or not len(items):
        raise UsageError(f"--{flag} must have a length and at least one item.")
    records = []
    for index in range(len(items)):
        row = collate([items[index]]) if collate else items[index]
        if not isinstance(row, Mapping) or "input_ids" not in row:
            raise UsageError(f"--{flag}, item {index}: expected input_ids, and perhaps attention_mask and labels.")
        tokens = np.asarray(row["input_ids"]).reshape(-1)
        real = np.asarray(row.get("attention_mask", np.ones_like(tokens))).reshape(-1) != 0
        labels = np.asarray(row.get("labels", tokens)).reshape(-1)
        if not len(tokens) == len(real) == len(labels):
            raise UsageError(f"--{flag}, item {index}: input_ids, attention_mask and labels differ in length.")
        records.append({"input_ids": tokens[real].tolist(), "labels": labels[real].tolist()})
    return Source(f"--{flag}", flag, records=records)
