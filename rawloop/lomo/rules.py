"""What LOMO (Lv et al., 2023) and AdaLomo (Lv et al., 2024) do to one weight, given its gradient.

They are torch optimizers only so that groups, `set_lr` and checkpoints work as usual; `lomo_backward` applies them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rawloop.distributed import is_sharded, local_part
from rawloop.errors import UsageError

# 16-bit weights are widened this many at a time: few enough for a CPU's cache, or enough to keep a GPU busy.
CPU_SLAB, ACCELERATOR_SLAB = 2**18, 2**24
FIRST_LOSS_SCALE, CLEAN_STEPS_TO_DOUBLE = 2.0**16, 1000


class Lomo(torch.optim.Optimizer):
    """Plain SGD with no state. 16-bit weights are rounded stochastically, from `seed`; fp16 gets a loss scale."""

    def __init__(self, params: Any, lr: float = 0.0, *, weight_decay: float = 0.0, seed: int = 0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.scaled = any(p.dtype == torch.float16 for group in self.param_groups for p in group["params"])
        # The first group carries the counters, which puts them in every state dict.
        scale = FIRST_LOSS_SCALE if self.scaled else 1.0
        self.param_groups[0].update(seed=seed, updates=0, clean_steps=0, loss_scale=scale)

    @property
    def loss_scale(self) -> float:
        return self.param_groups[0]["loss_scale"]

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        raise UsageError("Call lomo_backward(loss, optimizer) instead of loss.backward() and optimizer.step().")

    def _count_step(self, applied: bool) -> None:
        counters = self.param_groups[0]
        counters["updates"] += applied
        counters["clean_steps"] = (counters["clean_steps"] + 1) * applied
        if self.scaled and counters["clean_steps"] % CLEAN_STEPS_TO_DOUBLE == 0:
            counters["loss_scale"] = max(1.0, self.loss_scale * (2 if applied else 0.5))

    def _update(self, weight: Tensor, group: dict[str, Any], grad: Tensor, factor: float, index: int) -> None:
        """Apply `factor * grad`, this rank's part of the gradient of the `index`-th weight."""
        self._move(weight, grad, 1 - group["lr"] * group["weight_decay"], -group["lr"] * factor, index)

    def _move(self, weight: Tensor, direction: Tensor, shrink: Tensor | float, alpha: float, index: int) -> None:
        """weight = shrink * weight + alpha * direction."""
        local = local_part(weight)
        if local.element_size() >= 4:
            if isinstance(shrink, Tensor) or shrink != 1:
                local.mul_(shrink)
            local.add_(direction, alpha=alpha)
            return
        counters = self.param_groups[0]
        # Replicas must round alike, and shards must not.
        key = [counters["seed"], counters["updates"], index, dist.get_rank() if is_sharded(weight) else 0]
        generator = torch.Generator(local.device).manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
        local, direction = torch.atleast_1d(local, direction)
        rate = local.new_full((1,), alpha, dtype=torch.float32)  # having a dimension, it makes the sum below fp32
        for slab, step in zip(_slabs(local), _slabs(direction), strict=True):
            exact = torch.addcmul(slab, step, rate)
            if isinstance(shrink, Tensor):
                exact.addcmul_(slab, (shrink - 1)[None])
            elif shrink != 1:
                exact.add_(slab, alpha=shrink - 1)
            _round_into(slab, exact, generator)


def _slabs(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.split(max(1, (CPU_SLAB if tensor.is_cpu else ACCELERATOR_SLAB) // max(1, tensor.shape[1:].numel())))


def _round_into(weight: Tensor, exact: Tensor, generator: torch.Generator) -> None:
    """Pick one of the two neighbours, the nearer more often, so that small updates add up instead of vanishing.

    Read as integers, floats of one sign count outward from zero. So a random number is added to the bits that the
    weight has no room for, and then they are cut off. `exact` is overwritten.
    """
    bits = exact.view(torch.int32)
    if weight.dtype == torch.bfloat16:  # the upper half of an fp32
        bits += torch.empty_like(bits).random_(2**16, generator=generator)
        torch.bitwise_right_shift(bits, 16, out=weight.view(torch.int16))
        return
    # Scaled so, fp16's subnormal numbers become fp32's, and lack 13 bits like the rest. Apple's GPUs would zero them.
    scale = 1.0 if weight.is_mps else 2.0**-112
    exact *= scale
    bits += torch.empty_like(bits).random_(2**13, generator=generator)
    bits &= -(2**13)
    torch.mul(exact, 1 / scale, out=weight)


class AdaLomo(Lomo):
    """LOMO with a step size for each weight, from running means of the squared gradient by row and by column.

    A tensor of rank 3 or more counts as a matrix of its first dimension by the rest.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 0.0,
        *,
        weight_decay: float = 0.0,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        seed: int = 0,
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, seed=seed)
        options = {"eps": eps, "clip_threshold": clip_threshold, "decay_rate": decay_rate}
        self.defaults |= options
        for group in self.param_groups:
            group.update(options | group)

    def _update(self, weight: Tensor, group: dict[str, Any], grad: Tensor, factor: float, index: int) -> None:
        wide = torch.promote_types(weight.dtype, torch.float32)
        grad, state = grad.to(wide).mul_(factor), self.state[weight]
        new_share = (self.param_groups[0]["updates"] + 1) ** group["decay_rate"]

        def running_mean(name: str, mean_square: Tensor) -> Tensor:
            if name not in state:
                state[name] = torch.zeros_like(weight if name == "square" else mean_square, dtype=wide)
            return local_part(state[name]).mul_(1 - new_share).add_(mean_square + group["eps"][0], alpha=new_share)

        if weight.ndim < 2:
            grad.mul_(running_mean("square", grad.square()).rsqrt())
        else:
            matrix, height = grad.flatten(1), len(weight)
            # Both statistics are kept whole on every rank, so that a checkpoint fits any number of them.
            first = _first_row(weight)
            by_row = matrix.new_zeros(height)
            by_row[first : first + len(matrix)] = _row_squares(matrix)
            by_column = sum(slab.square().sum(0) for slab in _slabs(matrix))
            sums = _total(torch.cat([by_row, torch.as_tensor(by_column)]), weight)
            rows = running_mean("rows", sums[:height] / matrix.shape[1])
            columns = running_mean("columns", sums[height:] / height)
            matrix.mul_((rows.mean().sqrt() * rows.rsqrt())[first : first + len(matrix), None]).mul_(columns.rsqrt())
            grad = matrix.view(grad.shape)

        squares = torch.stack([_row_squares(tensor).sum() for tensor in (grad, local_part(weight))])
        update_rms, weight_rms = (_total(squares, weight) / weight.numel()).sqrt()
        rate = group["lr"] * weight_rms.clamp(min=group["eps"][1])
        grad.mul_(rate / (update_rms / group["clip_threshold"]).clamp(min=1))
        self._move(weight, grad, 1 - rate * group["weight_decay"] if group["weight_decay"] else 1.0, -1.0, index)


def _row_squares(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.promote_types(tensor.dtype, torch.float32)).square()


def _first_row(weight: Any) -> int:
    if not is_sharded(weight):
        return 0
    mesh = weight.device_mesh
    return min(len(weight), math.ceil(len(weight) / mesh.size(mesh.ndim - 1)) * mesh.get_local_rank(mesh.ndim - 1))


def _total(sums: Tensor, weight: Any) -> Tensor:
    if is_sharded(weight):
        dist.all_reduce(sums, group=weight.device_mesh.get_group(weight.device_mesh.ndim - 1))
    return sums
