"""Parameter groups, the learning-rate schedule and gradient clipping."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rawloop.distributed import is_sharded
from rawloop.errors import UsageError, suggest

SCHEDULES = ("linear", "cosine", "constant", "constant_with_warmup", "warmup_stable_decay")


def decay_param_groups(
    model: nn.Module, weight_decay: float, *, lr_scales: Mapping[str, float] | None = None
) -> list[dict[str, Any]]:
    """Return optimizer groups in which matrices decay and vectors (biases, norms of any make) do not.

    A tied tensor appears once and a frozen one not at all. `lr_scales` maps name patterns such as `"encoder.*"` to
    factors on the rate, which `set_lr` applies; the first matching pattern wins.
    """
    scales = lr_scales or {}
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)

    unmatched = set(scales)
    groups: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for parameter, aliases in names.items():
        patterns = [pattern for pattern in scales if any(fnmatchcase(name, pattern) for name in aliases)]
        unmatched -= set(patterns)
        if parameter.requires_grad:
            groups.setdefault((parameter.ndim < 2, scales[patterns[0]] if patterns else 1.0), []).append(parameter)
    if unmatched:
        raise UsageError(f"lr_scales: no parameter name matches {', '.join(sorted(unmatched))}.")
    return [
        {"params": groups[exempt, scale], "weight_decay": 0.0 if exempt else weight_decay, "lr_scale": scale}
        for exempt, scale in sorted(groups)
    ]


def freeze(model: nn.Module, patterns: Iterable[str], *, keep: Iterable[str] = ()) -> None:
    """Freeze the parameters whose names match one of `patterns`, such as `"encoder.*"`, but none of `keep`.

    A tied tensor matches by any of its names. A pattern that matches nothing is an error.
    """
    named = list(model.named_parameters(remove_duplicate=False))

    def matching(pattern: str) -> set[nn.Parameter]:
        if not (found := {parameter for name, parameter in named if fnmatchcase(name, pattern)}):
            starts = dict.fromkeys(".".join(name.split(".")[:2]) for name, _ in named)
            raise UsageError(f"No parameter name matches {pattern}. They begin with {', '.join(list(starts)[:12])}.")
        return found

    for parameter in set().union(*map(matching, patterns)) - set().union(*map(matching, keep)):
        parameter.requires_grad_(False)


def warmup_schedule(
    step: int,
    *,
    peak: float,
    warmup: int,
    total: int,
    kind: str = "linear",
    min_lr_ratio: float = 0.0,
    decay_ratio: float = 0.2,
) -> float:
    """Return the rate for `step`, counted from 0: a straight rise over `warmup` steps, then `kind` until `total`.

    A decay ends at `min_lr_ratio` times the peak. "warmup_stable_decay" holds the peak, and falls in a straight line
    over the last `decay_ratio` of the steps.
    """
    if kind not in SCHEDULES:
        raise UsageError(f"Unknown schedule {kind!r}; choose from {', '.join(SCHEDULES)}.{suggest(kind, SCHEDULES)}")
    if step < 0 or warmup < 0 or 0 < warmup < 1:
        raise UsageError(f"step and warmup are counts of steps, but got step={step} and warmup={warmup}.")
    if kind == "constant":
        return peak
    if step < warmup:
        return peak * step / warmup
    if kind == "constant_with_warmup":
        return peak
    start = max(warmup, total - round(decay_ratio * total)) if kind == "warmup_stable_decay" else warmup
    progress = 1.0 if step >= total else max(step - start, 0) / max(total - start, 1)
    left = (1 + math.cos(math.pi * progress)) / 2 if kind == "cosine" else 1 - progress
    return peak * (min_lr_ratio + (1 - min_lr_ratio) * left)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Set the optimizer's rate to `lr`, keeping the proportions between its groups: see `rate_factors`."""
    for group, factor in zip(optimizer.param_groups, rate_factors(optimizer), strict=True):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr * factor)
        else:
            group["lr"] = lr * factor


def rate_factors(optimizer: torch.optim.Optimizer) -> list[float]:
    """Return each group's factor on the rate: its `lr_scale`, or else the `lr` that it was given over the main one.

    The main rate is the optimizer's own `lr` if some group has it, and otherwise the largest that was given.
    """
    groups = optimizer.param_groups
    for group in groups:
        if "given_lr" not in group:  # `lr` is about to be overwritten. Kept in the group, this goes into checkpoints.
            group["given_lr"] = float(group["lr"])
    scales = [group.get("lr_scale", 1.0) for group in groups]
    given = {group["given_lr"] for group, scale in zip(groups, scales, strict=True) if scale == 1}
    if len(given) < 2:
        return scales
    main = default if (default := float(optimizer.defaults.get("lr", -1))) in given else max(given)
    if main == 0:
        raise UsageError(
            f"A group has the rate {max(given):g} but the optimizer's own is 0, so set_lr cannot keep their "
            "proportion. Build the optimizer with its peak rate, or give that group an lr_scale."
        )
    return [group["given_lr"] / main if scale == 1 else scale for group, scale in zip(groups, scales, strict=True)]


@torch.no_grad()
def clip_gradients(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients to a total norm of at most `max_norm` (0: only measure), and return the norm they had.

    The result is a plain tensor on the device. If the parameters are sharded, every rank must call it.
    """
    grads: list[Any] = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not grads:
        return torch.zeros(())
    whole = [grad for grad in grads if not is_sharded(grad)]
    pieces = [grad.to_local() for grad in grads if is_sharded(grad)]
    squares = sum_of_squares(whole) if whole else torch.zeros((), device=pieces[0].device)
    if pieces:
        shared = sum_of_squares(pieces)
        mesh = next(grad.device_mesh for grad in grads if is_sharded(grad))
        dist.all_reduce(shared := shared.to(mesh.device_type), group=mesh.get_group(mesh.ndim - 1))
        squares = squares + shared.to(squares.device)  # offloaded gradients are on the host
    norm = squares.sqrt()
    if max_norm > 0:
        torch._foreach_mul_(whole + pieces, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if tensors[0].device.type == "xla":
        return torch.stack([tensor.float().square().sum() for tensor in tensors]).sum()
    if tensors[0].device.type != "cpu":
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).square().sum()
    # The CPU kernel keeps one running fp32 sum, which is 0.2% short on a vocabulary matrix. Row by row it is exact
    # to rounding, and so the same however the matrix is sharded.
    rows = [torch.linalg.vector_norm(tensor, dim=-1, dtype=_wide(tensor)).flatten() for tensor in tensors]
    return torch.cat(rows).square().sum()


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
