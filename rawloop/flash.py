"""torch's flash attention over rows of any lengths, which needs no mask. It runs only on CUDA, in 16 bits."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def varlen_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """Return `attend` if this device allows it."""
    return attend if _has_flash(device) else None


def suits_flash(query: Tensor, value: Tensor, dtype: torch.dtype, dropout: float) -> bool:
    size, largest = query.shape[-1], 192 if dropout else 256  # smaller GPUs lack the shared memory for more
    return dtype in (torch.bfloat16, torch.float16) and size == value.shape[-1] and size % 8 == 0 and size <= largest


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rows: Tensor | int,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Take `[tokens, heads, size]` tensors, the rows' starts and their greatest lengths, for queries and for keys.

    Where a row has more keys than queries, the kernel aligns their ends, which is just what follows a prefix.
    """
    sides = {"window_size_left": window - 1, "window_size_right": 0} if causal and window else {}
    tensors = query.contiguous(), key.contiguous(), value.contiguous()
    if sinks is not None:
        return _WithSinks.apply(*tensors, sinks, *rows, dropout, causal, {"scale": scale, **sides})
    # This is the operator behind `varlen_attn`. That wrapper has no dropout, and no grouped heads before torch 2.12.
    # From torch 2.14 on it also hands rows that are not causal to cuDNN, which plans anew for each shape.
    return torch.ops.aten._flash_attention_forward(*tensors, *rows, dropout, causal, False, scale=scale, **sides)[0]


class _WithSinks(torch.autograd.Function):
    """A sink is one more score in each softmax, with no value. So it only scales the output down.

    The kernel's log-sum-exp has no gradient, so that scaling cannot be left to autograd. But the backward kernel needs
    no more than the output and the log-sum-exp, and is exact when it is given those that include the sinks.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, *arguments: Any) -> Tensor:
        query_starts, key_starts, *ctx.numbers, ctx.options = arguments
        output, without_sinks, *random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, query_starts, key_starts, *ctx.numbers, False, **ctx.options
        )
        logsumexp = torch.logaddexp(without_sinks, sinks[:, None].float())  # `[heads, tokens]`
        output = (output * (without_sinks - logsumexp).exp().T[..., None]).to(query.dtype).contiguous()
        ctx.save_for_backward(sinks, query, key, value, output, logsumexp, query_starts, key_starts, *random_state)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, query, key, value, output, logsumexp, query_starts, key_starts, *random_state = ctx.saved_tensors
        tensors = grad.contiguous(), query, key, value, output, logsumexp, query_starts, key_starts
        grads = torch.ops.aten._flash_attention_backward(*tensors, *ctx.numbers, *random_state, **ctx.options)
        sink_weights = (sinks[:, None] - logsumexp).exp()
        sinks_grad = -(sink_weights * (grad.float() * output).sum(-1).T).sum(1)
        return *grads, sinks_grad.to(sinks.dtype), *[None] * (3 + len(ctx.numbers))


@cache
def _has_flash(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)
