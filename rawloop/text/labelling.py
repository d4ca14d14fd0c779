"""What classifying texts and tagging tokens share: their flags, their class names and their batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rawloop.packing import IGNORE, Packed, pack_aligned
from rawloop.run.flags import TrainingFlags
from rawloop.run.settings import flag


@dataclass
class LabelFlags(TrainingFlags):
    label_names: tuple[str, ...] = flag((), "The classes in order. By default found in the data.", fixed=True)
    class_weights: tuple[float, ...] = flag((), "Each class's weight in the loss, in that order.", fixed=True)


def name_classes(config: Any, tokenizer: Any, names: Sequence[str]) -> None:
    """Put the class names, and a padding token, where the export keeps them."""
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # A decoder finds the end of its row by this token.
    config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id


def pack_labelled(data: Any, rows: Sequence[int]) -> Packed:
    """Return these rows. A row's `labels` are one class for its text, or one for each token with -100 for none."""
    batch = pack_aligned([data["input_ids"][row] for row in rows], [data["labels"][row] for row in rows], rows)
    if "token_type_ids" not in getattr(data, "columns", data):
        return batch
    types = np.concatenate([data["token_type_ids"][row] for row in rows] or [[0]])
    return replace(batch, token_type_ids=torch.from_numpy(types).long())


def labels_of(data: Any, rows: Sequence[int]) -> np.ndarray:
    """Return the classes that these rows are labelled with, as `pack_labelled` would give them in `targets`."""
    labels = np.concatenate([np.zeros(0, int), *(data["labels"][row] for row in rows)])
    return labels[labels != IGNORE]
