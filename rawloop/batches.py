"""Rows and random numbers as functions of the seed and the step, so that the only progress to save is one integer."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import torch

from rawloop.cutting import cut_step
from rawloop.errors import UsageError
from rawloop.packing import to_device

T = TypeVar("T")
Batch = dict[str, Any]  # a micro-batch as tensors by name


def seed_step(seed: int, step: int, rank: int = 0) -> None:
    """Seed torch, NumPy and Python for one step on one rank, so that a resumed run draws the same dropout."""
    mixed = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    torch.manual_seed(mixed)
    np.random.seed(mixed)
    random.seed(mixed)


@cache
def _shuffles(source: int) -> Callable[[int, int, int], np.ndarray]:
    """Return a source's order of rows by size, seed and epoch. Each source remembers its own last two."""

    @lru_cache(maxsize=2)
    def order(size: int, seed: int, epoch: int) -> np.ndarray:
        # NumPy promises never to change RandomState's stream, so a run resumed after an upgrade sees the same rows.
        return np.random.RandomState([seed, epoch, source] if source else [seed, epoch]).permutation(size)

    return order


def step_rows(step: int, *, size: int, batch_size: int, seed: int) -> list[int]:
    """Return the row numbers of `step`, for all ranks together: a slice of an endless run of seeded shuffles."""
    if size < 1 or batch_size < 1 or step < 0:
        raise UsageError(f"Cannot take step {step} of {batch_size} rows from {size} rows.")
    positions = range(step * batch_size, (step + 1) * batch_size)
    return [int(_shuffles(0)(size, seed, position // size)[position % size]) for position in positions]


def mixed_rows(
    step: int, *, sizes: Sequence[int], weights: Sequence[float] | None = None, batch_size: int, seed: int
) -> list[int]:
    """As `step_rows`, for sources of these `sizes`, whose rows are numbered as if they lay end to end.

    Without `weights` they are shuffled as one. With them, each source gives its share of the rows, evenly spread and
    not by chance, and goes through its own shuffles at its own pace.
    """
    if not sizes or min(sizes) < 1:
        raise UsageError(f"Every source needs at least one row, but their sizes are {list(sizes)}.")
    if weights is None or batch_size < 1 or step < 0:
        return step_rows(step, size=sum(sizes), batch_size=batch_size, seed=seed)
    if len(weights) != len(sizes) or not all(0 < weight < math.inf for weight in weights):
        raise UsageError(f"{len(sizes)} sources need as many positive weights, but got {list(weights)}.")
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact[source:]) for source, weight in enumerate(exact)]
    rows = []
    for position in range(step * batch_size, (step + 1) * batch_size):
        # Each source takes its share of the positions that those before it have left.
        for source, (share, size) in enumerate(zip(shares, sizes, strict=True)):
            taken = _nearest(position * share)
            if _nearest((position + 1) * share) > taken:
                rows.append(sum(sizes[:source]) + int(_shuffles(source)(size, seed, taken // size)[taken % size]))
                break
            position -= taken
    return rows


def _nearest(value: Fraction) -> int:
    return math.floor(value + Fraction(1, 2))


def step_batches(
    lengths: np.ndarray,
    collate: Callable[[list[int]], T],
    steps: Iterable[int],
    *,
    batch_size: int,
    max_rows: int,
    seed: int,
    rank: int,
    world: int,
    device: torch.device,
    packed: bool = False,
    workers: int = 0,
    rows_of: Callable[[int], list[int]] | None = None,
    max_tokens: int | None = None,
    tokens: Any = None,
) -> Iterator[tuple[int, list[int], list[T]]]:
    """Yield `(step, the step's row numbers on all ranks, this rank's micro-batches on the device)`.

    `lengths` has one entry for each row of the data. `collate` turns at most `max_rows` row numbers into a `Packed` or
    a dict of tensors; given none, it must return a filler of zero weight. Say `packed` if the model needs no
    padding. `workers` threads collate the coming steps. `rows_of(step)`, such as `mixed_rows`, replaces `step_rows`.
    `max_tokens` and `tokens` are those of `cut_step`.
    """
    lengths, cut = np.asarray(lengths), partial(cut_step, max_rows=max_rows, max_tokens=max_tokens, tokens=tokens)

    def prepare(step: int) -> tuple[int, list[int], list[T]]:
        rows = rows_of(step) if rows_of else step_rows(step, size=len(lengths), batch_size=batch_size, seed=seed)
        pieces = cut(rows, lengths, rank=rank, world=world, packed=packed, device=device)
        return step, rows, [collate(piece) for piece in pieces]

    for step, rows, micro_batches in prefetch(prepare, steps, workers):
        yield step, rows, [to_device(batch, device) for batch in micro_batches]


def prefetch(prepare: Callable[[int], T], steps: Iterable[int], workers: int) -> Iterator[T]:
    """Yield `prepare(step)` for each step, while `workers` threads prepare the coming ones."""
    # Threads, because loader processes die of the very signal that asks the run to finish its step and save.
    if workers == 0:
        yield from map(prepare, steps)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[T]] = deque()
        for step in steps:
            pending.append(pool.submit(prepare, step))
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
