"""Weight gradients kept as their two small factors, so that LOMO can use them without ever building them.

A linear layer's gradient is `g.T @ x`, with one row of `g` and of `x` for each token. An embedding's is the same
with one-hot rows for `g`, which are kept as token numbers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawloop.distributed import is_sharded

Pair = tuple[Tensor, Tensor]


class Factors:
    """One weight's gradient during a backward pass: the sum of some factor pairs and perhaps a dense part."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.collecting = False  # outside lomo_backward, a backward gives ordinary gradients
        self.expected_size = 0  # counted during the forward
        self.pairs: list[Pair] = []
        self.dense: Tensor | None = None

    def offer(self, tokens: int) -> Callable[[Tensor, Tensor], Tensor | None] | None:
        """For the loss over a vocabulary: return `receive` if the logits of so many tokens are worth keeping."""
        self.expected_size += tokens * sum(self.weight.shape)
        return self.receive if tokens < self.weight.shape[1] else None  # or they outweigh the gradient itself

    def receive(self, left: Tensor, right: Tensor) -> Tensor | None:
        """Take one use's share, and return what autograd should get instead."""
        if not self.collecting:
            return _add_product(torch.zeros_like(self.weight), (left, right), 1.0)
        if self.pairs and self.size() > self.weight.numel():
            self.build()
        self.pairs.append((left, right))
        return None

    def size(self) -> int:
        return sum(left.numel() + right.numel() for left, right in self.pairs)

    def build(self) -> Tensor:
        """Multiply the pairs out after all, and return the whole gradient, which the caller may overwrite."""
        if self.dense is None and self.pairs and self.pairs[0][0].is_floating_point():
            left, right = self.pairs.pop(0)
            self.dense = left.T @ right
        if self.dense is None:
            self.dense = torch.zeros_like(self.weight)
        while self.pairs:
            _add_product(self.dense, self.pairs.pop(), 1.0)
        return self.dense

    def squared_norm(self) -> Tensor | None:
        """Return the exact squared norm from Gram matrices, or None if building the gradient is cheaper."""
        tokens = sum(len(left) for left, _ in self.pairs)
        if self.dense is not None or self.size() > self.weight.numel() or tokens**2 > self.weight.numel():
            return None
        # |sum of g.T x|^2 is the sum, over all pairs of uses, of (g g'.T) * (x x'.T). A tied weight has cross terms.
        terms = [
            (_gram(one[0], other[0]) * (one[1] @ other[1].T)).sum() * (1 if other is one else 2)
            for index, one in enumerate(self.pairs)
            for other in self.pairs[index:]
        ]
        return torch.stack(terms).sum().clamp(min=0)

    def norm_bound(self) -> Tensor:
        """Return a cheap upper bound on the norm: if it is finite, so is the gradient."""
        return torch.stack([r.norm() * (g.norm() if g.is_floating_point() else len(g)) for g, r in self.pairs]).sum()

    def add_to_weight(self, alpha: float) -> None:
        for pair in self.pairs:
            _add_product(self.weight, pair, alpha)


def factors_of(weight: Tensor) -> Factors | None:
    return getattr(weight, "gradient_factors", None)


def _add_product(target: Tensor, pair: Pair, alpha: float) -> Tensor:
    left, right = pair
    if left.is_floating_point():
        return target.addmm_(left.T, right, alpha=alpha)
    return target.index_add_(0, left, right, alpha=alpha)


def _gram(first: Tensor, second: Tensor) -> Tensor:
    if first.is_floating_point():
        return first @ second.T if second.is_floating_point() else first[:, second]
    return second[:, first].T if second.is_floating_point() else first[:, None] == second


@contextmanager
def skip_weight_gradients(model: nn.Module) -> Iterator[None]:
    """Let `lomo_backward` update linear layers and embeddings straight from their inputs. It changes no result.

    Put both the forward and `lomo_backward` inside. Sharded and 16-bit weights are left as they are. On a
    CPU, a clipped step of SmolLM2-135M is about 1.3 times as fast with it.
    """
    layers: list[Any] = []
    for module in model.modules():
        layer: Any = module
        plain_lookup = type(module).forward is nn.Embedding.forward
        plain_lookup = plain_lookup and layer.max_norm is None and not layer.scale_grad_by_freq
        if (plain_lookup or type(module).forward is nn.Linear.forward) and "forward" not in vars(module):
            weight = vars(module)["_parameters"].get("weight")
            if weight is not None and weight.requires_grad and weight.element_size() >= 4 and not is_sharded(weight):
                layers.append(layer)
                layer.forward = partial(_lookup if plain_lookup else _linear, layer)
                weight.gradient_factors = Factors(weight)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
            vars(layer.weight).pop("gradient_factors", None)


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    factors = factors_of(layer.weight)
    # An input that is itself a parameter might be updated while this layer still holds it as a factor.
    is_parameter = isinstance(input, nn.Parameter) or isinstance(input._base, nn.Parameter)
    if factors is None or is_parameter or not torch.is_grad_enabled() or torch.is_autocast_enabled(input.device.type):
        return F.linear(input, layer.weight, layer.bias)
    factors.expected_size += input.numel() // layer.in_features * (layer.in_features + layer.out_features)
    held = _Hold.apply(input, layer.weight)
    return _Linear.apply(held, layer.weight, layer.bias, (factors, held.grad_fn, input.requires_grad))


def _lookup(layer: nn.Embedding, input: Tensor) -> Tensor:
    factors = factors_of(layer.weight)
    if factors is None or not torch.is_grad_enabled():
        return nn.Embedding.forward(layer, input)
    factors.expected_size += input.numel() * (layer.embedding_dim + 1)
    return _Lookup.apply(input, layer.weight, factors, layer.padding_idx)


class _Hold(torch.autograd.Function):
    """Saves a layer's input before the product. Activation checkpointing stops recomputing a block at the last
    thing saved, so this spares it the block's last product, as torch's own linear does."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input)
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, notes: Any) -> Tensor:
        ctx.factors, ctx.holder, ctx.wants_input = notes
        return F.linear(input, weight, bias).detach()  # not a view, so that it may be changed in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input,) = ctx.holder.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            (rows @ ctx.factors.weight).view(input.shape) if ctx.wants_input else None,
            ctx.factors.receive(rows, input.detach().reshape(-1, input.shape[-1])),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, factors: Factors, padding: int | None) -> Tensor:
        ctx.tokens, ctx.factors, ctx.padding = tokens.flatten().long(), factors, padding
        return F.embedding(tokens, weight).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows = grad.reshape(-1, grad.shape[-1])
        if ctx.padding is not None:
            rows = rows * (ctx.tokens != ctx.padding)[:, None]
        return None, ctx.factors.receive(ctx.tokens, rows), None, None
