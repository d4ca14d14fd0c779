"""Cross-entropy over a vocabulary, a slice of rows at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rawloop.errors import UsageError
from rawloop.factors import factors_of

IGNORE = -100
# Logits held at once. Each slice reads the whole vocabulary matrix again, so smaller is not free.
CPU_LOGITS, ACCELERATOR_LOGITS = 2**25, 2**27


def vocab_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    cap: float | None = None,
    chunk_rows: int | None = None,
) -> Tensor:
    """Return the summed cross-entropy of `hidden @ weight.T + bias` against `targets`, never holding all the logits.

    Targets of -100 count for nothing, but still cost time: select the rows that matter first. Follows autocast. A
    token whose loss is above `cap` counts as `cap`, and so has no gradient.
    """
    if hidden.shape[:-1] != targets.shape:
        raise UsageError(f"hidden {tuple(hidden.shape)} needs one target a row, but got {tuple(targets.shape)}.")
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    chunk_rows = chunk_rows or rows_per_chunk(weight)
    factors = factors_of(weight) if dtype == weight.dtype and torch.is_grad_enabled() else None
    if factors is not None:
        factors.expected_size += targets.numel() * sum(weight.shape)
        if targets.numel() < weight.shape[1]:  # all the logits are smaller than the gradient that they stand for
            chunk_rows = weight.shape[1]
    options = (label_smoothing, cap, chunk_rows, dtype, torch.is_grad_enabled(), factors)
    with torch.autocast(device, enabled=False):
        return _VocabLoss.apply(hidden.reshape(-1, hidden.shape[-1]), weight, bias, targets.reshape(-1), options)


def rows_per_chunk(weight: Tensor) -> int:
    return max(1, (CPU_LOGITS if weight.device.type == "cpu" else ACCELERATOR_LOGITS) // len(weight))


@torch.no_grad()
def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """Return each row's own cross-entropy, for evaluation: no gradients, and again a slice at a time."""
    size = rows_per_chunk(weight)
    slices = zip(hidden.split(size), targets.split(size), strict=True)
    return torch.cat([F.cross_entropy(F.linear(rows, weight, bias).float(), t, reduction="none") for rows, t in slices])


class _VocabLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: Any) -> Tensor:
        smoothing, cap, chunk_rows, dtype, training, ctx.factors = options
        wants_hidden, wants_weight, wants_bias = (training and wanted for wanted in ctx.needs_input_grad[:3])
        as_factors = wants_weight and ctx.factors is not None and len(hidden) < min(weight.shape[1], chunk_rows + 1)
        wide = torch.promote_types(dtype, torch.float32)
        matrix, vocabulary = weight.to(dtype), len(weight)
        pieces = max(1, -(-len(hidden) // chunk_rows))
        buffer = hidden.new_empty((-(-len(hidden) // pieces), vocabulary), dtype=wide)
        total = hidden.new_zeros((), dtype=wide)
        hidden_grads: list[Tensor] = []
        weight_grad: Tensor | None = None
        bias_grad = hidden.new_zeros(vocabulary, dtype=wide) if wants_bias else None

        for rows, wanted in zip(hidden.to(dtype).tensor_split(pieces), targets.tensor_split(pieces), strict=True):
            counted = (wanted != IGNORE).unsqueeze(1)
            wanted = wanted.unsqueeze(1) * counted
            logits = buffer[: len(rows)]
            if dtype == wide:
                torch.mm(rows, matrix.T, out=logits)
            else:
                logits.copy_(rows @ matrix.T)
            if bias is not None:
                logits += bias

            # Everything from here on reuses the one buffer: logits, then their exponentials, then their gradient.
            logits -= logits.amax(1, keepdim=True)
            aimed = logits.gather(1, wanted)
            if smoothing:
                aimed = (1 - smoothing) * aimed + smoothing * logits.mean(1, keepdim=True)
            normaliser = logits.exp_().sum(1, keepdim=True)
            losses = normaliser.log() - aimed
            total += ((losses if cap is None else losses.clamp(max=cap)) * counted).sum()
            if cap is not None:
                counted = counted & (losses <= cap)
            if not (wants_hidden or wants_weight or wants_bias):
                continue

            grad = logits.mul_(counted / normaliser)
            if smoothing:
                grad -= counted.to(wide) * (smoothing / vocabulary)
            grad.scatter_add_(1, wanted, counted.to(wide) * (smoothing - 1))
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad = grad.to(dtype)
            if wants_hidden:
                hidden_grads.append(grad @ matrix)
            if as_factors:
                weight_grad = grad
            elif wants_weight and weight_grad is None:
                weight_grad = (grad.T @ rows).to(wide)
            elif weight_grad is not None and dtype == wide:
                weight_grad.addmm_(grad.T, rows)
            elif weight_grad is not None:
                weight_grad += grad.T @ rows

        ctx.grads = [torch.cat(hidden_grads).to(wide) if wants_hidden else None, weight_grad, bias_grad]
        ctx.rows = hidden.detach().to(dtype) if as_factors else None
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.grads is None:
            raise RuntimeError("Backward through vocab_loss a second time needs retain_graph=True the first time.")
        hidden_grad, weight_grad, bias_grad = ctx.grads
        multiply = torch.mul
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            # Letting go of them lets autograd keep these very tensors as `.grad` instead of copying them.
            ctx.grads, multiply = None, Tensor.mul_  # type: ignore[assignment]
        if ctx.rows is not None:
            weight_grad = ctx.factors.receive(weight_grad, ctx.rows * scale)
        elif weight_grad is not None:
            weight_grad = multiply(weight_grad, scale)
        hidden_grad, bias_grad = (grad if grad is None else multiply(grad, scale) for grad in (hidden_grad, bias_grad))
        return hidden_grad, weight_grad, bias_grad, None, None
