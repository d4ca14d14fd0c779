"""A run's micro-batches, cut as its flags ask."""

import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from rawloop.batches import step_batches
from rawloop.cutting import eval_rows
from rawloop.distributed import rank_and_world
from rawloop.run.datasets import MixFlags
from rawloop.run.flags import RecipeFlags, RunFlags, as_group
from rawloop.run.plan import Plan
from rawloop.run.settings import flag

T = TypeVar("T")


@dataclass
class BatchFlags(MixFlags):
    """The flags that `planned_batches` and `eval_batches` honour."""

    per_device_max_tokens: int | None = flag(None, "The most tokens in one forward. A longer row runs alone.", low=1)

    fills_up = False  # no flag of its own: whether the ceiling on tokens is the only one. Parsing settles it.

    def refuse_given(self, given: Collection[str]) -> None:
        super().refuse_given(given)
        # A ceiling on tokens takes the place of the default ceiling on rows, but not of one that the user gave.
        name = "per_device_train_batch_size"
        default = self.__dataclass_fields__[name].default
        is_default = as_group(self, RunFlags).per_device_train_batch_size == default  # nothing in run.yaml is `given`
        self.fills_up = self.per_device_max_tokens is not None and is_default and name not in given


def ceilings(args: RunFlags) -> dict[str, Any]:
    """Return the arguments of `cut_step` that bound one forward."""
    if not isinstance(args, BatchFlags):
        return {"max_rows": args.per_device_train_batch_size, "max_tokens": None}
    max_rows = sys.maxsize if args.fills_up else args.per_device_train_batch_size
    return {"max_rows": max_rows, "max_tokens": args.per_device_max_tokens}


def planned_batches(
    args: RecipeFlags,
    plan: Plan,
    lengths: np.ndarray,
    collate: Callable[[list[int]], T],
    device: torch.device,
    *,
    packed: bool,
    tokens: Any = None,
) -> Iterator[tuple[int, list[int], list[T]]]:
    """Return `step_batches` for the steps that are left, cut as the flags ask."""
    rank, world = rank_and_world()
    return step_batches(
        lengths,
        collate,
        range(plan.start, plan.total),
        batch_size=plan.batch_size,
        seed=args.seed,
        rank=rank,
        world=world,
        device=device,
        packed=packed,
        workers=args.dataloader_num_workers,
        rows_of=plan.rows_at,
        tokens=tokens,
        **ceilings(args),
    )


def eval_batches(args: RunFlags, lengths: np.ndarray) -> list[list[int]]:
    """Return `eval_rows` for this rank, cut as the flags ask."""
    rank, world = rank_and_world()
    max_tokens = ceilings(args)["max_tokens"]
    return eval_rows(lengths, max_rows=args.per_device_eval_batch_size, max_tokens=max_tokens, rank=rank, world=world)
