"""Run a stock transformers model up to its vocabulary head, and leave the head to `vocab_loss`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rawloop.factors import factors_of


def head_bias(model: Any) -> Tensor | None:
    """Return all that is added to the logits: the head's own bias, and the BART family's `final_logits_bias`."""
    biases = [model.get_output_embeddings().bias, getattr(model, "final_logits_bias", None)]
    present = [bias.flatten() for bias in biases if bias is not None]
    return torch.stack(present).sum(0) if present else None


@contextmanager
def skip_head(model: Any) -> Iterator[list[Tensor]]:
    """While inside, a forward computes no logits. The list gets the head's input and weight, to multiply yourself.

    Taking the input at the head, not from the body's output, keeps any scaling that the model does in between.
    """
    head, operands = model.get_output_embeddings(), []
    weight = for_head = for_lookups = head.weight
    # A lookup's dense gradient is a vocabulary-sized matrix to zero and then add. A tied head's gradient is dense
    # anyway, so the few rows used can go straight into it. On a GPU, finding those rows would cost a host read.
    lookups: list[Any] = []
    if weight.device.type == "cpu" and weight.requires_grad and torch.is_grad_enabled() and not factors_of(weight):
        lookups = [m for m in model.modules() if isinstance(m, nn.Embedding) and m.weight is weight and not m.sparse]
        for_head, for_lookups = _TwoUses.apply(weight)

    def record(hidden: Tensor) -> Tensor:
        operands.extend([hidden, for_head])
        return hidden.new_empty((*hidden.shape[:-2], 0, head.out_features))

    own_forward = vars(head).get("forward")
    head.forward = record
    for lookup in lookups:
        lookup.sparse, lookup._parameters["weight"] = True, for_lookups
    try:
        yield operands
    finally:
        del head.forward
        if own_forward:
            head.forward = own_forward
        for lookup in lookups:
            lookup.sparse, lookup._parameters["weight"] = False, weight


class _TwoUses(torch.autograd.Function):
    """Adds a sparse gradient to a dense one in place. Autograd's own sum would copy the dense one first."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return weight.view_as(weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, dense: Tensor, sparse: Tensor | None) -> Tensor:
        # Merging repeated rows first keeps the order of the sum fixed on several threads.
        return dense if sparse is None else dense.add_(sparse.coalesce())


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
    return logits.shape == expected.shape and torch.allclose(logits, expected, atol=tolerance(expected))


def tolerance(logits: Tensor) -> float:
    """How far two ways of computing the same logits may differ by rounding alone."""
    return max(1e-4, 2 * torch.finfo(logits.dtype).eps) * float(logits.abs().max())
