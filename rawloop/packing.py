"""A micro-batch as one flat sequence: its rows end to end, with no padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from rawloop.attention import RowLayout, Segments
from rawloop.errors import UsageError

IGNORE = -100  # the label of a token that is not trained
T = TypeVar("T")


@dataclass
class Packed:
    """Rows end to end. A target is what the model must predict at one position: the next token, or a class."""

    rows: list[int]  # their numbers in the data; empty for a filler
    lengths: list[int]  # the tokens in each; after `pack_continuations`, in each prompt with its continuations
    # One entry for each token:
    input_ids: Tensor
    position_ids: Tensor  # they start again from 0 in each row
    token_rows: Tensor  # the token's row, as an index into `lengths`
    # One entry for each target:
    targets: Tensor
    target_positions: Tensor  # where in `input_ids` it is predicted
    target_rows: Tensor  # its row, as an index into `rows`
    # Only if a row has branches. Each branch sees the tokens before the point where it leaves, and no other branch.
    branch_ends: Tensor | None = None  # for each token, the first later one that no longer sees it
    paths: Tensor | None = None  # `[branches, longest]`: each branch with all that it sees, as indices; then -1
    path_places: Tensor | None = None  # for each token, one of its places in the flattened `paths`
    # For each branch, the number of its own tokens and of all that it sees:
    branch_lengths: list[tuple[int, int]] | None = field(default=None, kw_only=True)
    path_tokens: Tensor | None = field(default=None, kw_only=True)  # `paths` end to end, without the -1
    # Only for some models:
    source: "Packed | None" = None  # what the encoder of an encoder-decoder reads
    token_type_ids: Tensor | None = None
    padded_inputs: dict[str, Any] = field(default_factory=dict)  # a processor's output, given to the model as it is

    def to(self, device: torch.device | str) -> "Packed":
        device = torch.device(device)
        return replace(self, **{part.name: to_device(getattr(self, part.name), device) for part in fields(self)})

    @cached_property
    def layout(self) -> RowLayout:
        """Which tokens may attend to which."""
        if self.branch_lengths is None or self.path_tokens is None or self.paths is None or self.path_places is None:
            return RowLayout(self, self)
        # Each branch attends as a row of its own, whose keys are gathered from all that it sees.
        own, seen = map(list, zip(*self.branch_lengths, strict=True))
        key_positions = self.position_ids[self.path_tokens]
        queries = Segments(own, self.path_places // self.paths.shape[1], self.position_ids)
        return RowLayout(queries, Segments(seen, (key_positions == 0).cumsum(0) - 1, key_positions), self.path_tokens)

    def padded_index(self) -> Tensor:
        """Return where each token would be in a padded `[rows, longest row]` tensor that is then flattened."""
        return self.token_rows * max(self.lengths) + self.position_ids if self.path_places is None else self.path_places

    def pad(self, values: Tensor, fill: int = 0) -> Tensor:
        """Turn `[tokens, ...]` into `[rows, longest row, ...]`, with `fill` after the end of each row.

        Each branch becomes a row of its own.
        """
        if self.paths is not None:
            return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])[self.paths]
        shape = len(self.lengths), max(self.lengths), *values.shape[1:]
        return values.new_full(shape, fill).flatten(0, 1).index_copy(0, self.padded_index(), values).view(shape)


def pack(data: Any, rows: Sequence[int]) -> Packed:
    """Return these rows, laid out so that each position predicts the next token.

    `data["input_ids"][row]` is a row's tokens, and `data["labels"][row]` is the same with -100 for each token that is
    not trained. Given no rows, it returns a filler: one token and no target, for a rank that has nothing else to run.

    A row may be a tree. `data["branches"][row]` then lists pairs of numbers: the index of a token that starts a branch,
    and the position that it has, which is how many tokens it sees before itself. That token is never a target.
    """
    inputs, targets, branches = [], [], []
    for row in rows:
        tokens, labels = data["input_ids"][row], np.asarray(data["labels"][row])
        if len(tokens) != len(labels) or not len(tokens):
            raise UsageError(f"Row {row} has {len(tokens)} input_ids and {len(labels)} labels. It needs one of each.")
        forks = np.reshape(data["branches"][row] if "branches" in getattr(data, "columns", data) else [], (-1, 2))
        if len(forks):
            labels = labels.copy()
            labels[forks[:, 0]] = IGNORE
        # Nothing is predicted from a row's last trained token or from what follows it, so those are left out.
        end = int(np.flatnonzero(labels != IGNORE).max(initial=1))
        inputs.append(tokens[:end])
        targets.append(labels[1 : end + 1])
        branches.append(forks[forks[:, 0] < end])
    batch = pack_aligned(inputs, targets, rows)
    return _with_branches(batch, branches) if any(map(len, branches)) else batch


def pack_continuations(
    prompts: Sequence[Any],
    continuations: Sequence[Sequence[Any]],
    rows: Sequence[int],
    *,
    scored: Sequence[Sequence[Any]] | None = None,
    forks: Sequence[Sequence[Any]] | None = None,
) -> Packed:
    """Return each prompt once, followed by its continuations. Each of those sees the prompt and itself, and no other.

    The targets are the continuations' tokens. Each continuation counts as a row of its own, so `sum_by_row` gives a
    value for each, in order, and `rows` repeats its prompt's number. Given no prompts, it returns a filler.

    For each continuation, `scored` may say which of its tokens are targets, and `forks` may give its branches as `pack`
    takes them, counted from its own first token. None of those may leave from within the prompt.
    """
    inputs, branches, places, numbers = [], [], [], []
    start = 0
    for number, (row, prompt, replies) in enumerate(zip(rows, prompts, continuations, strict=True)):
        if not len(prompt) or not all(map(len, replies)):
            raise UsageError(f"Row {row} has an empty prompt or an empty continuation. Each needs at least one token.")
        # The prompt's last token predicts every continuation's first. Nothing is predicted from a continuation's last.
        starts = len(prompt) + np.cumsum([0, *(len(reply) - 1 for reply in replies)])
        inputs.append(np.concatenate([prompt, *(reply[:-1] for reply in replies)]))
        leaving = [(at, len(prompt)) for at in np.unique(starts)[1:-1]]
        for first, own in zip(starts, forks[number] if forks else (), strict=False):
            leaving += [(first + at, position) for at, position in np.reshape(own, (-1, 2))]
        branches.append(np.array(sorted(leaving), int).reshape(-1, 2))
        places += [start + np.append(len(prompt) - 1, np.arange(*ends)) for ends in pairwise(starts)]
        numbers += [row] * len(replies)
        start += starts[-1]
    batch = pack_aligned(inputs, [[]] * len(inputs), numbers)
    if not places:
        return batch
    kept = np.concatenate([mask for masks in scored for mask in masks]).astype(bool) if scored else slice(None)
    targets = np.concatenate([reply for replies in continuations for reply in replies])
    batch.targets = torch.from_numpy(targets[kept]).long()
    batch.target_positions = torch.from_numpy(np.concatenate(places)[kept])
    batch.target_rows = torch.from_numpy(np.repeat(np.arange(len(places)), [*map(len, places)])[kept])
    return _with_branches(batch, branches) if any(map(len, branches)) else batch


def branch_positions(length: int, branches: Any) -> np.ndarray:
    """Return the position of each token in a row with these `branches`."""
    positions = np.arange(length)
    for index, position in np.reshape(branches, (-1, 2)):
        positions[index:] += position - positions[index]
    return positions


def _with_branches(batch: Packed, branches: list[np.ndarray]) -> Packed:
    positions = np.concatenate([branch_positions(*row) for row in zip(batch.lengths, branches, strict=True)])
    # The start of a row is just a branch that sees nothing before itself.
    starts = np.flatnonzero(np.diff(positions, prepend=0) != 1).tolist()
    ends, path, paths = np.full(len(positions), len(positions)), np.zeros(0, int), []
    for start, stop in zip(starts, [*starts[1:], len(positions)], strict=True):
        if positions[start] > len(path):
            raise UsageError(f"A branch has the position {positions[start]}, but only {len(path)} tokens precede it.")
        ends[path[positions[start] :]] = start
        paths.append(path := np.concatenate([path[: positions[start]], np.arange(start, stop)]))
    padded = np.full((len(paths), max(map(len, paths))), -1)
    for number, path in enumerate(paths):
        padded[number, : len(path)] = path
    places = (np.searchsorted(starts, np.arange(len(positions)), "right") - 1) * padded.shape[1] + positions
    arrays = {"position_ids": positions, "branch_ends": ends, "paths": padded, "path_places": places}
    arrays["path_tokens"] = np.concatenate(paths)
    tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    own = np.diff([*starts, len(positions)]).tolist()
    return replace(batch, **tensors, branch_lengths=list(zip(own, map(len, paths), strict=True)))


def pack_aligned(inputs: Sequence[Any], targets: Sequence[Any], rows: Sequence[int]) -> Packed:
    """As `pack`, but `targets[r][t]` is predicted at `inputs[r][t]`. A row's targets may end before its inputs do."""
    lengths = [len(tokens) for tokens in inputs] or [1]
    starts = np.cumsum([0, *lengths])
    input_ids, labels = np.zeros(starts[-1], np.int64), np.full(starts[-1], IGNORE)
    for start, tokens, wanted in zip(starts[: len(inputs)], inputs, targets, strict=True):
        input_ids[start : start + len(tokens)], labels[start : start + len(wanted)] = tokens, wanted
    token_rows = np.repeat(np.arange(len(lengths)), lengths)
    scored = np.flatnonzero(labels != IGNORE)  # found on the host, which would otherwise wait for the device
    return Packed(
        rows=list(rows),
        lengths=lengths,
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(np.arange(starts[-1]) - starts[token_rows]),
        token_rows=torch.from_numpy(token_rows),
        targets=torch.from_numpy(labels[scored]),
        target_positions=torch.from_numpy(scored),
        target_rows=torch.from_numpy(token_rows[scored]),
    )


def sum_by_row(values: Tensor, batch: Packed) -> Tensor:
    """Add up `[targets, ...]` within each row, and return `[rows, ...]`."""
    return values.new_zeros(len(batch.rows), *values.shape[1:]).index_add(0, batch.target_rows, values)


def to_device(batch: T, device: torch.device) -> T:
    """Move a tensor, a `Packed` or a dict of them; to a GPU, without waiting for the copy. All else stays as it is."""

    def move(value: Any) -> Any:
        if isinstance(value, Tensor) and device.type == "cuda" and value.is_cpu:
            return value.contiguous().pin_memory().to(device, non_blocking=True)
        return value.to(device) if isinstance(value, Tensor | Packed) else value

    return (
        move(batch) if not isinstance(batch, Mapping) else cast(T, {name: move(item) for name, item in batch.items()})
    )
