"""For recipes copied from 0.1. Newer ones write this loss themselves."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from rawloop.batches import Batch
from rawloop.data.cache import Rows
from rawloop.loss import sum_over_logits, token_logprobs
from rawloop.packing import pack, sum_by_row
from rawloop.run.flags import RecipeFlags
from rawloop.tasks.batch_dicts import as_dict, as_packed
from rawloop.text.buckets import pad_rows, padded_logits
from rawloop.text.decoder import continue_prompts, load_decoder, prompt_tokens
from rawloop.text.forward import hidden_and_router_loss
from rawloop.text.probes import output_head, refuse_non_causal, try_row_attention

__all__ = ["CausalLoss", "continue_prompts", "load_language_model", "prompt_tokens"]


def load_language_model(
    args: RecipeFlags, config: Any, tokenizer: Any, *, dtype: Any = torch.float32, kind: Any = AutoModelForCausalLM
) -> Any:
    options = {"revision": args.revision, "dtype": dtype, "will_train": args.do_train, "kind": kind}
    return load_decoder(args.model_name_or_path, config, tokenizer, **options)


class CausalLoss(nn.Module):
    """Returns a micro-batch's summed loss; in evaluation, one sum for each row."""

    def __init__(self, model: Any, *, cap: float | None = None) -> None:
        super().__init__()
        refuse_non_causal(model)
        self.model, self.cap, self.output = model, cap, output_head(model)
        self.packed = try_row_attention(model) is None

    def collate(self, data: Rows, rows: list[int]) -> Batch:
        return as_dict(pack(data, rows))

    def weight(self, data: Rows, rows: Sequence[int]) -> float:
        return sum(int(data["targets"][row][0]) for row in rows)

    def forward(self, batch: Batch) -> Tensor:
        _, losses = self.hidden_and_loss(batch, each=not self.training)
        return losses if self.training else sum_by_row(losses, as_packed(batch))

    def hidden_and_loss(self, batch: Batch, *, each: bool = False) -> tuple[Tensor, Tensor]:
        """Return what the head reads at each target, and the loss: summed, or for `each` target."""
        (hidden, router_loss), targets = hidden_and_router_loss(self.model, as_packed(batch)), batch["labels"]

        def loss_of(logits: Tensor, part: slice) -> Tensor:
            return F.cross_entropy(logits, targets[part], reduction="none").clamp(max=self.cap or torch.inf)

        if each:
            return hidden, -token_logprobs(hidden, self.output, targets)
        return hidden, sum_over_logits(loss_of, hidden, self.output) + router_loss

    def collate_padded(self, data: Rows, rows: Sequence[int], shape: tuple[int, int]) -> Batch:
        return pad_rows(data, rows, shape, self.model.config, labels="next")

    def padded(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = padded_logits(self.model, batch)
        losses = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="none")
        return losses.sum(), losses.view_as(batch["labels"]).sum(1)

    def generate(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
        return continue_prompts(self.model, prompts, **options)
