"""Rows for a language model from the user's own dataset and collator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from rawloop.data.records import Source
from rawloop.errors import UsageError
from rawloop.run.flags import Flags, refuse_unused
from rawloop.run.imports import build
from rawloop.run.models import from_pretrained
from rawloop.run.settings import flag
from rawloop.text.lm_data import LanguageDataFlags


@dataclass
class OwnItemFlags(Flags):
    train_dataset: dict[str, Any] | None = flag(None, "Your own: {target: module.Class, argument: value}.")
    eval_dataset: dict[str, Any] | None = flag(None, "The same, to evaluate on.")
    collator: dict[str, Any] | None = flag(None, "The same, for what turns their items into the model's arguments.")


@dataclass
class OwnDatasetFlags(OwnItemFlags, LanguageDataFlags):
    """The flags for a language model's rows, which may also come from the user's own dataset and collator."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.train_dataset or self.eval_dataset):
            refuse_unused(self, "without --train_dataset", "collator")
        elif self.model_name_or_path is None:
            raise UsageError("--train_dataset and --eval_dataset need --model_name_or_path, for its tokenizer.")
        elif (self.data_path and not self.train_dataset) or (self.eval_data_path and not self.eval_dataset):
            raise UsageError(
                "With your own datasets, --data_path goes to --train_dataset and --eval_data_path to --eval_dataset."
            )

    def has_data(self) -> bool:
        return super().has_data() or bool(self.train_dataset or (self.eval_dataset and not self.do_train))

    def own_sources(self) -> list[Any] | None:
        """Return the `sources` for `load_data`, or None if the flags name no dataset of the user's."""
        if not (self.train_dataset or self.eval_dataset):
            return None
        tokenizer = from_pretrained(AutoTokenizer, self)
        own = [
            ("train_dataset", self.train_dataset, self.data_path),
            ("eval_dataset", self.eval_dataset, self.eval_data_path),
        ]
        return [spec and collated_source(spec, self.collator, name, tokenizer, path) for name, spec, path in own]


def own_items(dataset: Mapping[str, Any], flag: str, path: str | None, **offered: Any) -> Any:
    """Return the dataset that `flag` describes. It gets the `path`, and those `offered` arguments that it takes."""
    torch.manual_seed(0)  # a dataset that draws random numbers must give every rank and restart the same rows
    items = build(dataset, flag, **offered, **({"path": path} if path else {}))
    if not hasattr(items, "__len__") or not len(items):
        raise UsageError(f"--{flag} must have a length and at least one item.")
    return items


def collated_source(
    dataset: Mapping[str, Any], collator: Mapping[str, Any] | None, flag: str, tokenizer: Any, path: str | None
) -> Source:
    """Run every item through the collator once, alone, and return the results without their padding.

    From there they are ordinary rows of `input_ids`, which can be packed, fingerprinted and resumed.
    """
    items = own_items(dataset, flag, path, tokenizer=tokenizer)
    collate = build(collator, "collator", tokenizer=tokenizer) if collator else None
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
