"""For recipes copied from 0.1. Newer ones write this loss themselves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from rawloop.batches import Batch
from rawloop.data.cache import Rows
from rawloop.loss import sum_over_logits
from rawloop.tasks.batch_dicts import as_dict, as_packed
from rawloop.text.forward import hidden_and_router_loss
from rawloop.text.probes import output_head, try_row_attention
from rawloop.text.translation import pack_pairs, translate


class Seq2SeqLoss(nn.Module):
    """Returns a micro-batch's summed loss, smoothed only in training."""

    def __init__(self, model: Any, *, pad_id: int, start_id: int, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.model, self.pad_id, self.start_id, self.label_smoothing = model, pad_id, start_id, label_smoothing
        self.output, self.packed = output_head(model), try_row_attention(model) is None

    def collate(self, data: Rows, rows: list[int]) -> Batch:
        packed = pack_pairs(data, rows, start_id=self.start_id)
        source: Any = packed.source
        return as_dict(packed) | {"input_ids": source.input_ids[None], "decoder_input_ids": packed.input_ids[None]}

    def forward(self, batch: Batch) -> Tensor:
        packed = as_packed(batch | {"input_ids": batch["decoder_input_ids"]})
        packed.source = replace(batch["packed"].source, input_ids=batch["input_ids"][0])
        smoothing = self.label_smoothing if self.training else 0.0

        def loss_of(logits: Tensor, part: slice) -> Tensor:
            return F.cross_entropy(logits, packed.targets[part], reduction="none", label_smoothing=smoothing)

        hidden, router_loss = hidden_and_router_loss(self.model, packed)
        return sum_over_logits(loss_of, hidden, self.output) + router_loss

    def generate(self, sources: Sequence[Sequence[int]], **options: Any) -> Tensor:
        return translate(self.model, sources, **options)
