"""For recipes copied from 0.1. Newer ones write this loss themselves."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawloop.batches import Batch
from rawloop.data.cache import Rows
from rawloop.loss import map_logits
from rawloop.packing import IGNORE, sum_by_row
from rawloop.tasks.batch_dicts import as_packed
from rawloop.tasks.causal_lm import CausalLoss
from rawloop.text.buckets import padded_logits_and_states
from rawloop.text.director import METRICS, TERMS, DirectorFlags, load_data, load_judge, score
from rawloop.text.steering import continue_steered

__all__ = ["METRICS", "TERMS", "DirectorFlags", "DirectorLoss", "load_data", "load_judge"]


class DirectorLoss(nn.Module):
    """Returns a micro-batch's summed loss, and its three terms: for each row in evaluation, else in one row."""

    def __init__(self, model: Any, head: nn.Linear, *, gamma: float, frozen: bool) -> None:
        super().__init__()
        self.language, self.head, self.gamma = CausalLoss(model), head, gamma
        model.requires_grad_(not frozen)

    def collate(self, data: Rows, rows: list[int]) -> Batch:
        batch = self.language.collate(data, rows)
        classes = torch.tensor([data["class"][row][0] for row in rows], dtype=torch.float32)
        return batch | {"classes": classes[batch["target_rows"]]}

    def weight(self, data: Rows, rows: Sequence[int]) -> float:
        return self.language.weight(data, rows)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        hidden, language = self.language.hidden_and_loss(batch, each=not self.training)
        terms = map_logits(
            lambda x, part: _head_terms(x, batch["labels"][part], batch["classes"][part]), hidden, self.head
        )
        if self.training:
            terms = torch.cat([language[None], terms.sum(0)])[None]
        else:
            terms = sum_by_row(torch.cat([language[:, None], terms], dim=1), as_packed(batch))
        return self.total(terms.sum(0)), terms.detach()

    def collate_padded(self, data: Rows, rows: Sequence[int], shape: tuple[int, int]) -> Batch:
        return self.language.collate_padded(data, rows, shape)

    def padded(self, batch: Batch) -> tuple[Tensor, Tensor]:
        (logits, hidden), labels = padded_logits_and_states(self.language.model, batch), batch["labels"].flatten()
        classes = batch["class"].float().expand_as(batch["labels"]).flatten()
        own = _head_terms(self.head(hidden).flatten(0, 1).float(), labels.clamp(min=0), classes)
        language = F.cross_entropy(logits.flatten(0, 1), labels, reduction="none")
        terms = (
            (torch.cat([language[:, None], own], dim=1) * (labels != IGNORE)[:, None]).view(len(logits), -1, 3).sum(1)
        )
        return self.total(terms.sum(0)), terms.detach()

    def total(self, terms: Tensor) -> Tensor:
        language, class_loss, norm_loss = terms
        return language + self.gamma * class_loss + norm_loss

    def score(self, terms: list[list[float]], valid: Rows) -> tuple[dict[str, float], list[dict[str, Any]]]:
        sums = [[float(self.total(torch.tensor(row, dtype=torch.float64))), *row] for row in terms]
        return score(sums, valid["targets"].scalars().tolist())

    def generate(self, prompts: Sequence[Sequence[int]], *, toward: int, gamma: float, **options: Any) -> Any:
        return continue_steered(self.language.model, self.head, prompts, toward=toward, gamma=gamma, **options)


def _head_terms(logits: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
    at_target = logits.gather(1, targets[:, None])[:, 0]
    class_loss = F.binary_cross_entropy_with_logits(at_target, classes, reduction="none")
    others = (logits.sigmoid() - 0.5).square().sum(1) - (at_target.sigmoid() - 0.5).square()
    return torch.stack([class_loss, others / (logits.shape[1] - 1)], dim=1)
