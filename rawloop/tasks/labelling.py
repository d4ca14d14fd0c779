"""For recipes copied from 0.1. Newer ones write this loss themselves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawloop.batches import Batch
from rawloop.data.cache import Rows
from rawloop.tasks.batch_dicts import as_dict, as_packed
from rawloop.text.buckets import pad_rows, padded_logits
from rawloop.text.forward import label_logits
from rawloop.text.labelling import labels_of, pack_labelled
from rawloop.text.probes import try_row_attention


class LabelLoss(nn.Module):
    """Returns a micro-batch's summed, class-weighted loss, and the logits at its labels."""

    def __init__(self, model: Any, class_weights: Sequence[float] = ()) -> None:
        super().__init__()
        self.model, self.packed = model, try_row_attention(model) is None
        self.weights = np.array(class_weights or [1.0] * model.config.num_labels, np.float32)

    def weight(self, data: Rows, rows: Sequence[int]) -> float:
        return float(self.weights[labels_of(data, rows)].sum(dtype=np.float64))

    def collate(self, data: Rows, rows: list[int]) -> Batch:
        batch = as_dict(pack_labelled(data, rows))
        weights = torch.from_numpy(self.weights)[batch["labels"]]
        return batch | {"weights": weights, "targets": float(weights.sum())}

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return _weighted_loss(label_logits(self.model, as_packed(batch)), batch)

    def collate_padded(self, data: Rows, rows: Sequence[int], shape: tuple[int, int]) -> Batch:
        by_token = type(self.model).__name__.endswith("ForTokenClassification")
        batch = pad_rows(data, rows, shape, self.model.config, labels="token" if by_token else "row")
        return batch | {"weights": torch.from_numpy(self.weights)[batch["labels"].clamp(min=0)]}

    def padded(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return _weighted_loss(padded_logits(self.model, batch), batch)


def _weighted_loss(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    losses = F.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten(), reduction="none")
    return (losses * batch["weights"].flatten()).sum(), logits.detach()
