"""The backward pass that updates each weight as soon as its gradient is complete, and then forgets that gradient."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rawloop.distributed import any_rank, is_sharded, local_part, rank_and_world, sum_over_ranks
from rawloop.errors import UsageError
from rawloop.lomo.factors import Factors, factors_of
from rawloop.lomo.rules import AdaLomo, Lomo
from rawloop.loss import graph_of
from rawloop.optim import sum_of_squares

Gradient = Tensor | Factors
KEEP_BELOW = 0.5  # of the weights' size: up to here, keeping the gradient beats a second backward pass


def lomo_backward(
    loss: Tensor,
    optimizer: Lomo,
    *,
    max_norm: float = 0.0,
    clip_value: float = 0.0,
    measure: bool = True,
    beside: torch.optim.Optimizer | None = None,
) -> float | None:
    """Backpropagate and update in one go, and return the gradient's norm. Every rank must call it.

    Ranks' gradients are averaged, so do not wrap the model in DDP; FSDP2 is fine. A result that is not finite means
    that nothing was updated. Without `max_norm` (or fp16) there is a single pass, in which a non-finite gradient from
    a finite loss comes too late to skip: that raises `UsageError`, and the model must not be saved. A single pass
    that need not `measure` the norm is a little quicker, and returns None.

    The weights of the optimizer `beside`, such as LoRA's adapters, count in the norm but are not updated. They get
    their averaged and clipped gradient as `.grad`, for the caller to step with.
    """
    if not isinstance(optimizer, Lomo):
        raise UsageError(f"lomo_backward takes a Lomo or an AdaLomo, not {type(optimizer).__name__}.")
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad}
    groups |= {weight: {} for group in (beside.param_groups if beside else ()) for weight in group["params"]}
    if any(weight.grad is not None for weight in groups):
        raise UsageError("Some weights already have a gradient. LOMO cannot accumulate: call it once a step.")
    numbers = {weight: index for index, weight in enumerate(groups)}
    world, scale = rank_and_world()[1], optimizer.loss_scale
    if world > 1 and not optimizer.param_groups[0]["updates"]:
        _refuse_unequal_copies([weight for weight in groups if not is_sharded(weight)])
    backward = partial(_backward, loss.float() * scale if optimizer.scaled else loss, _ready_nodes(loss, numbers))
    one_product = world == 1 and not clip_value and not isinstance(optimizer, AdaLomo)
    squares: list[Tensor] = []
    left_over: dict[Tensor, Tensor] = {}

    def add_to_norm(weight: Tensor, gradient: Gradient) -> Gradient:
        square = gradient.squared_norm() if isinstance(gradient, Factors) else None
        if square is None:
            gradient = _whole(gradient)
            square = sum_of_squares([gradient])
        squares.append(square if is_sharded(weight) else square / world)  # the ranks' lists are added up
        return gradient

    def apply(weight: Tensor, gradient: Gradient, coefficient: float = 1.0) -> None:
        group = groups[weight]
        if group and isinstance(gradient, Factors) and one_product and gradient.dense is None:
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            gradient.add_to_weight(-group["lr"] * coefficient / scale)
            return
        grad = _whole(gradient)
        if clip_value:
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32)).clamp_(
                -clip_value * scale, clip_value * scale
            )
        if group:
            optimizer._update(weight, group, grad, coefficient / scale, numbers[weight])
        else:
            local_part(left_over.setdefault(weight, torch.empty_like(weight))).copy_(grad * (coefficient / scale))

    def finish(norm: float) -> None:
        optimizer._count_step(math.isfinite(norm))
        for weight, grad in left_over.items():
            weight.grad = grad

    def total_norm() -> float:
        return math.sqrt(sum_over_ranks(torch.stack(squares).sum() if squares else 0.0)[0]) / scale

    if max_norm or optimizer.scaled:
        kept: dict[Tensor, Gradient] = {}
        keep = world == 1 and _size_if_kept(groups) <= KEEP_BELOW * sum(weight.numel() for weight in groups)

        def first_pass(weight: Tensor, gradient: Gradient) -> None:
            gradient = add_to_norm(weight, gradient)
            if keep:
                kept[weight] = gradient

        # Both passes go through one graph, so they see the same dropout, and there is no second forward.
        backward(first_pass, retain_graph=not keep)
        norm = total_norm()
        if math.isfinite(norm):
            clipped = partial(apply, coefficient=min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0)
            with torch.no_grad():
                while kept:
                    clipped(*kept.popitem())
            if not keep:
                backward(clipped)
        finish(norm)
        return norm

    def only_pass(weight: Tensor, gradient: Gradient) -> None:
        if not measure and one_product and isinstance(gradient, Factors) and gradient.dense is None:
            squares.append(gradient.norm_bound())
        else:
            gradient = add_to_norm(weight, gradient)
        apply(weight, gradient)

    if any_rank(~loss.isfinite())[0]:
        backward(lambda weight, gradient: None)  # FSDP must still finish the pass that its forward began
        return math.nan
    backward(only_pass)
    if not math.isfinite(norm := total_norm()):
        raise UsageError(
            "A gradient was not finite, and part of the model was already updated with it. Do not save this model: "
            "resume from the last checkpoint. With max_norm (--max_grad_norm), such a step is skipped instead."
        )
    finish(norm)
    return norm if measure else None


def _refuse_unequal_copies(weights: list[Tensor]) -> None:
    """DDP would copy rank 0's weights to the others. Without it, ranks that were seeded apart would stay apart."""
    if weights:
        mine = torch.cat([weight.detach().flatten()[-64:].float() for weight in weights]).nan_to_num()
        dist.broadcast(first := mine.clone(), 0)
        if any_rank((first != mine).any())[0]:
            raise UsageError("The ranks start from different weights. Give them one seed before building the model.")


def _whole(gradient: Gradient) -> Tensor:
    return gradient.build() if isinstance(gradient, Factors) else gradient


def _size_if_kept(weights: Any) -> int:
    sizes = ((getattr(factors_of(weight), "expected_size", 0), weight.numel()) for weight in weights)
    return sum(min(as_factors or whole, whole) for as_factors, whole in sizes)


def _ready_nodes(loss: Tensor, numbers: dict[Tensor, int]) -> dict[Tensor, Any]:
    """Return, for each weight that the loss uses, the graph node that runs once all its uses have run backward."""
    nodes: dict[Tensor, Any] = {weight: None for weight in numbers if is_sharded(weight)}
    for node in graph_of(loss):
        if node.name() == "CheckpointFunctionBackward":
            raise UsageError("Re-entrant checkpointing hides weights' uses from LOMO. Pass use_reentrant=False.")
        if node.name() == "torch::autograd::AccumulateGrad" and node.variable in numbers:
            nodes[node.variable] = node
    if rank_and_world()[1] > 1:
        mine = float(hash(tuple(sorted(numbers[weight] for weight in nodes))) % 2**20)
        total, total_squares = sum_over_ranks(mine, mine**2)
        if total_squares * rank_and_world()[1] != total**2:
            raise UsageError("The ranks' losses use different weights, so their gradients cannot be averaged in turn.")
    if not nodes:
        raise UsageError("The loss does not depend on any of the optimizer's weights.")
    return nodes


def _backward(
    loss: Tensor, nodes: dict[Tensor, Any], use: Callable[[Tensor, Gradient], None], retain_graph: bool = False
) -> None:
    """Run backward, giving `use` each weight's complete gradient, averaged over the ranks and free to overwrite."""
    world = rank_and_world()[1]

    @torch.no_grad()
    def on_ready(weight: Tensor, *_: Any) -> None:
        grad, weight.grad = weight.grad, None
        gradient: Gradient | None = None if grad is None else local_part(grad)
        if grad is not None and not is_sharded(weight) and (grad.is_sparse or _shares_memory(grad)):
            gradient = grad.to_dense() if grad.is_sparse else grad.clone()
        if (factors := factors_of(weight)) and (factors.pairs or factors.dense is not None):
            taken = Factors(weight)
            taken.pairs, taken.dense, factors.pairs, factors.dense = factors.pairs, factors.dense, [], None
            if gradient is not None:  # a tied weight: its factors can be added into the gradient that exists
                taken.dense = _whole(gradient) if taken.dense is None else taken.dense.add_(_whole(gradient))
            gradient = taken
        if gradient is None:
            return
        if world > 1 and not is_sharded(weight):
            gradient = _whole(gradient).contiguous().div_(world)
            dist.all_reduce(gradient)
        use(weight, gradient)

    with ExitStack() as cleanup:
        for weight, node in nodes.items():
            # A node's hook also runs when no dense gradient arrived. FSDP calls only the tensor's own hook.
            hook = (
                node.register_hook(partial(on_ready, weight))
                if node
                else weight.register_post_accumulate_grad_hook(on_ready)
            )
            cleanup.callback(hook.remove)
            cleanup.callback(setattr, weight, "grad", None)
            if factors := factors_of(weight):
                factors.collecting = True
                cleanup.callback(vars(factors).update, collecting=False, expected_size=0, pairs=[], dense=None)
        loss.backward(retain_graph=retain_graph)


def _shares_memory(grad: Tensor) -> bool:
    """Autograd may hand over a view of a gradient that other nodes have yet to read."""
    # What a lone tensor counts differs between torch's versions. The one that the node received adds one more.
    alone = _users(torch.empty(1))
    return _users(grad) > alone + 1


def _users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
