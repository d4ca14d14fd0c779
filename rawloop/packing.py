"""A micro-batch as one flat sequence: its rows end to end, with no padding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from rawloop.attention import RowLayout, Segments
from rawloop.errors import UsageError
from rawloop.trees import COST_OF_SHARING, branch_positions, merge_paths, paths_of

IGNORE = -100  # the label of a token that is not trained
T = TypeVar("T")


@dataclass
class Packed:
    """Rows end to end. A target is what the model must predict at one position: the next token, or a class."""

    rows: list[int]  # their numbers in the data; empty for a filler
    lengths: list[int]  # the tokens in each
    # One entry for each token:
    input_ids: Tensor
    position_ids: Tensor  # they start again from 0 in each row
    token_rows: Tensor  # the token's row, as an index into `rows`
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
    # Only if rows start alike:
    tree: "Tree | None" = field(default=None, kw_only=True)
    # Only for some models:
    source: "Packed | None" = None  # what the encoder of an encoder-decoder reads
    token_type_ids: Tensor | None = None
    padded_inputs: dict[str, Any] = field(default_factory=dict)  # a processor's output, given to the model as it is

    def to(self, device: torch.device | str) -> "Packed":
        device = torch.device(device)
        moved = replace(self, **{part.name: to_device(getattr(self, part.name), device) for part in fields(self)})
        if tree := self.fitting_tree():
            places = to_device(tree.places, device)
            moved.tree = Tree(tree.tokens.to(device), places, _inputs_of(moved), tree.host_places)
        return moved

    def fitting_tree(self) -> "Tree | None":
        """Return the prefix tree, unless the tokens or their positions were edited after it was made."""
        pairs = zip(self.tree.made_from, _inputs_of(self), strict=True) if self.tree else ()
        return self.tree if all(then[0] is now[0] and then[1] == now[1] for then, now in pairs) else None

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

    def path_lengths(self) -> list[int]:
        """Return the length of each row that `pad` makes: a row's own, or a branch's with all that it sees."""
        return self.lengths if self.branch_lengths is None else [seen for _, seen in self.branch_lengths]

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


@dataclass
class Tree:
    """A batch's tokens with every start that its rows have in common laid out once. A causal model runs on these."""

    tokens: Packed  # as one row with branches
    places: Tensor  # for each of the batch's tokens, where it is among those
    made_from: list[tuple[Tensor, int]]
    host_places: np.ndarray  # `places` again, which `tree_by_kind` can read without waiting for the device


def _inputs_of(batch: Packed) -> list[tuple[Tensor, int]]:
    """Each tensor comes with the count of its changes in place, which inference mode does not keep."""
    return [(one, 0 if one.is_inference() else one._version) for one in (batch.input_ids, batch.position_ids)]


def pack(data: Any, rows: Sequence[int]) -> Packed:
    """Return these rows, laid out so that each position predicts the next token.

    `data["input_ids"][row]` is a row's tokens, and `data["labels"][row]` is the same with -100 for each token that is
    not trained. Given no rows, it returns a filler: one token and no target, for a rank that has nothing else to run.

    A row may be a tree. `data["branches"][row]` then lists pairs of numbers: the index of a token that starts a branch,
    and the position that it has, which is how many tokens it sees before itself. That token is never a target.
    """
    return with_tree(_next_tokens(data, rows))


def _next_tokens(data: Any, rows: Sequence[int]) -> Packed:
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
    if not any(map(len, branches)):
        return batch
    return _with_branches(batch, np.concatenate([*map(branch_positions, batch.lengths, branches)]))


def pack_continuations(
    prompts: Sequence[Any],
    continuations: Sequence[Sequence[Any]],
    rows: Sequence[int],
    *,
    scored: Sequence[Sequence[Any]] | None = None,
    forks: Sequence[Sequence[Any]] | None = None,
) -> Packed:
    """Return a row for each continuation of each prompt. A causal model then computes each prompt only once.

    The targets are the continuations' tokens. `sum_by_row` gives a value for each continuation, in order, and `rows`
    repeats its prompt's number. Given no prompts, it returns a filler.

    For each continuation, `scored` may say which of its tokens are targets, and `forks` may give its branches as `pack`
    takes them, counted from its own first token.
    """
    data: dict[str, list[Any]] = {"input_ids": [], "labels": [], "branches": []}
    numbers = []
    for number, (row, prompt, replies) in enumerate(zip(rows, prompts, continuations, strict=True)):
        if not len(prompt) or not all(map(len, replies)):
            raise UsageError(f"Row {row} has an empty prompt or an empty continuation. Each needs at least one token.")
        for at, reply in enumerate(replies):
            labels = np.where(scored[number][at] if scored else True, np.asarray(reply, np.int64), IGNORE)
            data["input_ids"].append(np.concatenate([prompt, reply]))
            data["labels"].append(np.concatenate([np.full(len(prompt), IGNORE), labels]))
            branches = np.array(forks[number][at] if forks else [], int).reshape(-1, 2)
            data["branches"].append(np.add(branches, [len(prompt), 0]))
            numbers.append(row)
    # Always share the prompt. --per_device_max_tokens counted it once, so separate copies could exceed that limit.
    return with_tree(replace(_next_tokens(data, range(len(numbers))), rows=numbers), 0)


def with_tree(batch: Packed, least_saving: float = COST_OF_SHARING) -> Packed:
    """Give the batch its prefix tree, if that has fewer tokens by more than this share."""
    tokens = batch.input_ids.numpy()
    kept, places = merge_paths(tokens, _paths(batch))
    if len(kept) < (1 - least_saving) * len(tokens):
        merged = _with_branches(pack_aligned([tokens[kept]], [[]], []), batch.position_ids.numpy()[kept])
        batch.tree = Tree(merged, torch.from_numpy(places), _inputs_of(batch), places)
    return batch


def tree_by_kind(batch: Packed, kind_of: Callable[[int], int]) -> Tree | None:
    """As `fitting_tree`, but rows and branches share their start only if `kind_of` their lengths is the same."""
    tree, kinds = batch.fitting_tree(), [*map(kind_of, batch.path_lengths())]
    if len(set(kinds)) == 1 or (tree is None and batch.branch_lengths is None):
        return tree
    # Each branch is written out whole. Its tokens are known here only by their nodes, and each kind gets its own nodes.
    paths = _paths(batch)
    lengths, sources = [*map(len, paths)], np.concatenate(paths)
    nodes = tree.host_places[sources] if tree else sources
    nodes = nodes + len(sources) * np.repeat(np.unique(kinds, return_inverse=True)[1], lengths)
    written = np.split(np.arange(len(sources)), np.cumsum(lengths)[:-1])
    kept, places = merge_paths(nodes, written)
    # A token that several branches see is predicted from in the first of them, which is the one that it belongs to.
    places = places[np.unique(sources, return_index=True)[1]]
    positions = np.concatenate([*map(np.arange, lengths)])[kept]
    device = batch.input_ids.device
    merged = _with_branches(pack_aligned([sources[kept]], [[]], []), positions).to(device)
    merged.input_ids = batch.input_ids[merged.input_ids]
    return Tree(merged, to_device(torch.from_numpy(places), device), _inputs_of(batch), places)


def _paths(batch: Packed) -> list[np.ndarray]:
    """Return the indices of each row's tokens, or of each branch's with all that it sees, without reading a tensor."""
    return paths_of(batch.branch_lengths or zip(batch.lengths, batch.lengths, strict=True))


def _with_branches(batch: Packed, positions: np.ndarray) -> Packed:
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
    """As `pack`, but with no tree, and `targets[r][t]` is predicted at `inputs[r][t]`. The targets may end early."""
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
