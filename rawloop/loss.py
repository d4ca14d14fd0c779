"""Any function of a vocabulary's logits, computed a slice of targets at a time so that they never fill memory."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from rawloop.compiler import call_compiled, compiles_on
from rawloop.errors import UsageError
from rawloop.packing import IGNORE as IGNORE

# Logits in one slice. Each slice reads the whole vocabulary matrix again, so smaller is not free.
CPU_LOGITS, ACCELERATOR_LOGITS = 2**25, 2**27
OfLogits = Callable[[Tensor, slice], Tensor]  # takes `[n, vocabulary]` logits, and which n targets they are for


@dataclass
class Head:
    """A model's output layer, and how the model then scales and caps that layer's result."""

    layer: Any
    scale: float = 1.0
    cap: float | None = None

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias

    def is_linear(self) -> bool:
        """Whether the logits are `finish(hidden @ layer.weight.T + bias)`."""
        return type(self.layer).forward is nn.Linear.forward

    def slice_size(self) -> int:
        return _slice_size(self.layer.weight)

    def finish(self, product: Tensor) -> Tensor:
        logits = _at_least_fp32(product) if self.scale == 1 else _at_least_fp32(product) * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def product(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.layer.weight, self.bias) if self.is_linear() else self.layer(hidden)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return all the logits of these hidden states, in fp32 or wider."""
        return self.finish(self.product(hidden))


def map_logits(function: OfLogits, hidden: Tensor, head: Head | nn.Linear) -> Tensor:
    """Return `function(logits, part)` for each slice of `hidden`, joined: one entry for each row of `hidden`.

    The result has a gradient. If there are several slices, the backward pass computes their logits a second time.
    """
    return _over_slices(function, hidden, head if isinstance(head, Head) else Head(head), summed=False)


def sum_over_logits(loss_of: OfLogits, hidden: Tensor, head: Head | nn.Linear) -> Tensor:
    """Return the sum of all that `loss_of(logits, part)` gives for each slice of `hidden`.

    It equals `map_logits(...).sum()` but is quicker, because each slice's gradient is taken at once and its logits are
    computed only once. `loss_of` may use other trained weights too; then it is called again, as in `map_logits`.
    """
    output = head if isinstance(head, Head) else Head(head)
    if output.is_linear():
        total = _with_gradients(loss_of, hidden, output.layer.weight, output.bias, output.finish)
        if total is not None:
            return total
    return _over_slices(loss_of, hidden, output, summed=True)


def token_logprobs(hidden: Tensor, head: Head | nn.Linear, targets: Tensor, *, temperature: float = 1.0) -> Tensor:
    """Return the log-probability of each target, with a gradient. The logits are divided by `temperature` first."""
    output = head if isinstance(head, Head) else Head(head)

    def logprobs_of(logits: Tensor, part: slice) -> Tensor:
        return -F.cross_entropy(logits if temperature == 1 else logits / temperature, targets[part], reduction="none")

    is_frozen = not any(weight.requires_grad for weight in output.layer.parameters())
    if not (is_frozen and output.is_linear() and hidden.requires_grad and torch.is_grad_enabled()):
        return map_logits(logprobs_of, hidden, output)
    values = _with_gradients(logprobs_of, hidden, output.layer.weight, output.bias, output.finish, summed=False)
    assert values is not None
    return values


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
    targets = targets.reshape(-1)

    def loss_of(logits: Tensor, part: slice) -> Tensor:
        losses = F.cross_entropy(logits, targets[part], reduction="none", label_smoothing=label_smoothing)
        return losses if cap is None else losses.clamp(max=cap)

    total = _with_gradients(loss_of, hidden.reshape(-1, hidden.shape[-1]), weight, bias, _at_least_fp32, chunk_rows)
    assert total is not None
    return total


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _slice_size(weight: Tensor) -> int:
    return max(1, (CPU_LOGITS if weight.is_cpu else ACCELERATOR_LOGITS) // len(weight))


def _slices(count: int, size: int) -> list[slice]:
    """Return equal slices of at most `size`. No rows still give one, so that a filler reaches the head's weight."""
    pieces = max(1, -(-count // size))
    return [slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces)]


def _of_product(
    function: OfLogits, finish: Any, product: Tensor, part: slice, *, summed: bool, spare: int = 0
) -> Tensor:
    """Apply `function` to one slice's logits, given the head's product. Its last `spare` columns are only padding."""
    arguments = function, finish, product, part.start, part.stop, summed, spare
    if len(product) < 2 or not compiles_on(product.device) or torch.compiler.is_compiling():
        return _of_logits(*arguments)
    torch._dynamo.mark_static(product, 1)
    kind = getattr(function, "__code__", type(function)), product.requires_grad  # each step brings a new closure
    name = f"the loss {'with' if product.requires_grad else 'without'} gradients"
    return call_compiled(name, kind, _of_logits, *arguments)


def _of_logits(
    function: OfLogits, finish: Any, product: Tensor, start: int, stop: int, summed: bool, spare: int
) -> Tensor:
    logits = finish(product[:, : -index(spare)] if spare else product)  # `index` makes it a constant of the graph
    # A copy costs nothing in a graph, and keeps a function that works in place from changing the graph's input.
    values = function(logits.clone() if torch.compiler.is_compiling() else logits, slice(start, stop))
    return values.sum() if summed else values


def _over_slices(function: OfLogits, hidden: Tensor, output: Head, *, summed: bool) -> Tensor:
    parts = _slices(len(hidden), output.slice_size())

    def one_slice(rows: Tensor, part: slice) -> Tensor:
        if output.is_linear():
            return _of_product(function, output.finish, output.product(rows), part, summed=summed)
        values = function(output(rows), part)
        return values.sum() if summed else values

    if len(parts) == 1 or not torch.is_grad_enabled():
        results = [one_slice(hidden[part], part) for part in parts]
    else:
        pieces = zip(hidden.split([part.stop - part.start for part in parts]), parts, strict=True)
        results = [checkpoint(one_slice, rows, part, use_reentrant=False) for rows, part in pieces]
    if summed:
        return torch.stack(results).sum()
    if results[0].ndim == 0:
        raise UsageError('The function of the logits must give a value for each target, as reduction="none" does.')
    return torch.cat(results)


def _with_gradients(
    loss_of: OfLogits,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    finish: Callable[[Tensor], Tensor],
    size: int | None = None,
    *,
    summed: bool = True,
) -> Tensor | None:
    """Return the loss with its gradients already worked out, or None if `loss_of` uses other trained weights.

    Unless it is `summed`, each value must depend only on its own row of `hidden`, and the head must be frozen.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    wants_hidden, wants_weight, wants_bias = (
        torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)
    )
    wants_any = wants_hidden or wants_weight or wants_bias
    # The one hook for LOMO, which may offer to take the weight's gradient as two small factors instead.
    factors = getattr(weight, "gradient_factors", None) if wants_weight and dtype == weight.dtype else None
    receive = factors.offer(len(hidden)) if factors else None
    # cuBLAS's quickest kernels need a vocabulary that is a multiple of 8, which mBART's and GPT-2's are not.
    spare = -len(weight) % 8 if _has_cublas(weight) and not receive else 0
    matrix, shift = _padded(weight, spare, dtype), None if bias is None else _padded(bias, spare, dtype)
    losses, hidden_grads, bias_grads = [], [], []
    weight_grad: Any = None

    for part in [slice(0, len(hidden))] if receive else _slices(len(hidden), size or _slice_size(weight)):
        rows = hidden[part].detach().to(dtype).requires_grad_(wants_any)
        product = F.linear(rows, matrix, shift)
        edge: Any = get_gradient_edge(product) if wants_any else None  # taken now: `loss_of` may work in place
        loss = _of_product(loss_of, finish, product, part, summed=summed, spare=spare)
        del product
        if leaves_of(loss) - {rows}:
            return None
        losses.append(loss.detach())
        if not wants_any:
            continue
        if not loss.requires_grad:
            raise UsageError("The loss has no gradient with respect to the logits. Was something in it detached?")
        (grad,), rows = torch.autograd.grad(loss, [edge], torch.ones_like(loss)), rows.detach()
        if wants_hidden:
            hidden_grads.append(grad @ matrix)
        if wants_bias:
            bias_grads.append(grad.sum(0, dtype=torch.promote_types(dtype, torch.float32))[: len(weight)])
        if receive:
            weight_grad = grad, rows
        elif wants_weight:
            with torch.autocast(device, enabled=False):
                weight_grad = _add_product_in_fp32(weight_grad, grad.T, rows)
        del grad

    # The gradients are kept in fp32, where multiplying them by an fp16 loss scale cannot overflow.
    hidden_grad = _at_least_fp32(torch.cat(hidden_grads)) if wants_hidden else None
    weight_grad = weight_grad[: len(weight)] if spare and wants_weight else weight_grad
    grads = hidden_grad, weight_grad, torch.stack(bias_grads).sum(0) if wants_bias else None
    result = torch.stack(losses).sum() if summed else torch.cat(losses)
    return _KnownGradients.apply(hidden, weight, bias, (result, grads, receive))


def _has_cublas(tensor: Tensor) -> bool:
    return tensor.is_cuda and not torch.version.hip


def _padded(tensor: Tensor, spare: int, dtype: torch.dtype) -> Tensor:
    """Return the tensor's values in `dtype`, followed by `spare` rows of zeros."""
    if not spare:
        return tensor.detach().to(dtype)
    padded = tensor.new_empty((len(tensor) + spare, *tensor.shape[1:]), dtype=dtype)
    padded[:-spare], padded[-spare:] = tensor.detach(), 0
    return padded


def _add_product_in_fp32(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Return `total + left @ right`, in `total` itself if there is one."""
    if _has_cublas(left) and left.itemsize == 2:  # it multiplies in 16 bits, and adds in fp32
        if total is not None and torch.__version__ >= "2.11":  # older versions refuse a sum of another type
            return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
        product = torch.mm(left, right, out_dtype=torch.float32)
        return product if total is None else total.add_(product)
    if left.dtype == torch.float16:  # a sum over many targets can pass fp16's largest number
        left, right = left.float(), right.float()
    if total is None:
        return _at_least_fp32(left @ right)
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)


def graph_of(result: Tensor) -> set[Any]:
    """Return the nodes that a backward pass from `result` would run."""
    waiting: list[Any] = [result.grad_fn]
    seen = set(waiting)
    while waiting:
        following = {node for node, _ in getattr(waiting.pop(), "next_functions", ())} - seen
        seen |= following
        waiting += following
    return seen - {None}


def leaves_of(result: Tensor) -> set[Tensor]:
    """Return the tensors that a backward pass from `result` would give a gradient."""
    return {node.variable for node in graph_of(result) if hasattr(node, "variable")}


class _KnownGradients(torch.autograd.Function):
    """Puts a value into the graph of `hidden`, `weight` and `bias`, given its gradient with respect to each."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, known: Any) -> Tensor:
        total, ctx.grads, ctx.receive = known
        return total.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.grads is None:
            raise RuntimeError("Backward through this loss a second time needs retain_graph=True the first time.")
        hidden_grad, weight_grad, bias_grad = ctx.grads
        multiply = torch.mul
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            # Letting go of them lets autograd keep these very tensors as `.grad` instead of copying them.
            ctx.grads, multiply = None, Tensor.mul_  # type: ignore[assignment]
        if ctx.receive:
            weight_grad = ctx.receive(weight_grad[0], weight_grad[1] * scale)
        elif weight_grad is not None:
            weight_grad = multiply(weight_grad, scale)
        # `scale` is one number for a summed loss, and otherwise one for each row of `hidden`.
        hidden_grad = None if hidden_grad is None else multiply(hidden_grad, scale[..., None])
        bias_grad = None if bias_grad is None else multiply(bias_grad, scale)
        return hidden_grad, weight_grad, bias_grad, None
