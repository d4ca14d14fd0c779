"""Run a stock transformers model up to its vocabulary head, and leave the head to `vocab_loss`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def head_bias(model: Any) -> Tensor | None:
    """Return all that is added to the logits: the head's own bias, and the BART family's `final_logits_bias`."""
    biases = [model.get_output_embeddings().bias, getattr(model, "final_logits_bias", None)]
    present = [bias.flatten() for bias in biases if bias is not None]
    return torch.stack(present).sum(0) if present else None


@contextmanager
def skip_head(model: Any) -> Iterator[list[Tensor]]:
    """While inside, a forward computes no logits; what the head would have read is put in the list instead.

    Taking it at the head, not from the body's output, keeps any scaling that the model does in between.
    """
    head, seen = model.get_output_embeddings(), []

    def record(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return hidden.new_empty((*hidden.shape[:-2], 0, head.out_features))

    # A lookup's dense gradient is a vocabulary-sized matrix to zero and then add. When the weight is tied, the
    # head's gradient is dense anyway, and the few rows used go straight into it. On a GPU it would cost a host read.
    tied = [module for module in model.modules() if isinstance(module, nn.Embedding) and module.weight is head.weight]
    lookups = [module for module in tied if not module.sparse and module.weight.device.type == "cpu"]
    head.forward = record
    for lookup in lookups:
        lookup.sparse = True
    try:
        yield seen
    finally:
        del head.forward
        for lookup in lookups:
            lookup.sparse = False


@torch.no_grad()
def has_plain_head(model: Any, logits_of: Callable[[], Tensor]) -> bool:
    """Whether the logits are just the head's product plus `head_bias`, and not scaled or capped afterwards."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return False
    fed: list[Tensor] = []

    def feed_large_values(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        # A cap leaves an untrained model's small logits alone, and would pass unnoticed.
        fed.append(torch.arange(inputs[0].numel()).to(inputs[0]).sin().view_as(inputs[0]) * 100)
        return fed[-1]

    with head.register_forward_pre_hook(feed_large_values):
        logits = logits_of()
    if len(fed) != 1:
        return False
    expected = nn.functional.linear(fed[0], head.weight, head_bias(model))
    return logits.shape == expected.shape and torch.allclose(logits, expected, atol=1e-4 * float(expected.abs().max()))
