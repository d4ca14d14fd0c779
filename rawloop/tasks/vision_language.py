"""For recipes copied from 0.1. Newer ones write this loss themselves."""

from typing import Any

import torch
from torch import Tensor, nn

from rawloop import vision
from rawloop.batches import Batch
from rawloop.loss import map_logits
from rawloop.packing import Packed, sum_by_row
from rawloop.tasks.batch_dicts import as_dict, as_packed
from rawloop.tasks.causal_lm import CausalLoss
from rawloop.tasks.sampling import evaluating
from rawloop.vision import Mix, VisionFlags, collate, load_model

__all__ = ["VisionLoss", "collate", "load_model", "metric_names", "param_groups", "sample_answers", "score"]


class VisionLoss(nn.Module):
    """Returns a micro-batch's summed loss; in evaluation, each row's summed loss and its count of wrong tokens."""

    def __init__(self, model: Any, processor: Any, *, stock: bool) -> None:
        super().__init__()
        # The model is registered once, under one of the two.
        self.language = CausalLoss(model) if stock else None
        self.own = None if stock else model
        self.processor, self.packed = processor, self.language is not None and self.language.packed

    @property
    def model(self) -> Any:
        return self.own if self.language is None else self.language.model

    def collate(self, mix: Mix, rows: list[int], *, seed: int = 0, step: int = 0) -> Batch:
        batch = (collate if self.language is None else vision.pack_mixed)(
            mix, rows, self.processor, seed=seed, step=step
        )
        if not isinstance(batch, Packed):
            return batch | {"rows": len(rows)}
        inputs, batch.padded_inputs = batch.padded_inputs, {}
        return as_dict(batch) | inputs | {"arguments": list(inputs)}

    def forward(self, batch: Batch) -> Tensor:
        inputs = {name: batch[name] for name in batch["arguments"]}
        if self.language is None or "packed" not in batch:
            output = self.model(**inputs)
            loss = output if isinstance(output, Tensor) else output.loss * batch["targets"]
            return loss if self.training else torch.stack([loss, torch.full_like(loss, torch.nan)])[None]
        batch["packed"].padded_inputs = inputs
        hidden, losses = self.language.hidden_and_loss(batch, each=not self.training)
        if self.training:
            return losses
        likeliest = map_logits(lambda logits, part: logits.argmax(-1), hidden, self.language.output)
        return sum_by_row(torch.stack([losses, (likeliest != batch["labels"]).float()], dim=1), as_packed(batch))

    def generate(self, mix: Mix, row: int, max_new_tokens: int) -> dict[str, str]:
        return vision.answer_row(self.model, self.processor, mix, row, max_new_tokens)


def param_groups(model: Any, args: VisionFlags) -> list[dict[str, Any]]:
    return vision.param_groups(model, args.weight_decay, lr_scales=args.lr_scales)


def sample_answers(summed_loss: VisionLoss, valid: Mix, args: VisionFlags) -> list[dict[str, Any]]:
    count = 0 if args.own_model else args.num_samples
    with evaluating(summed_loss):
        return vision.sample_answers(summed_loss.generate, valid, count=count, max_new_tokens=args.max_new_tokens)


def metric_names(valid: Mix | None, args: VisionFlags) -> list[str]:
    return vision.metric_names(valid, own_model=bool(args.own_model))


def score(valid: Mix, outputs: list[list[float]], args: VisionFlags) -> tuple[dict[str, float], list[dict[str, Any]]]:
    return vision.score(valid, outputs, own_model=bool(args.own_model))
