"""The starts that rows have in common, as arithmetic on arrays. A prefix tree lays each of them out only once."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# In a tree every branch gets a copy of the keys that it sees. That costs about this share of computing its tokens.
COST_OF_SHARING = 0.03


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of what two texts, or two lists of tokens, begin with alike."""
    size = min(len(first), len(second))
    if first[:size] == second[:size]:
        return size
    return bisect_left(range(size), True, key=lambda at: first[: at + 1] != second[: at + 1])


def common_starts(rows: Sequence[Any]) -> tuple[list[int], np.ndarray]:
    """Sort rows of tokens as words are sorted. Return that order, and how much each shares with the one before it.

    No earlier row shares more with it, and two rows share the least of the figures between them.
    """
    words = [np.asarray(row, "<u4").tobytes() for row in rows]
    order = sorted(range(len(words)), key=words.__getitem__)
    ordered = [words[row] for row in order]
    return order, np.fromiter(map(_shared, [b"", *ordered], ordered), int)


def _shared(one: bytes, other: bytes) -> int:
    """Count the tokens, of four bytes each, that come before the first difference."""
    return bisect_left(range(4, len(one) + 1, 4), True, key=lambda end: not other.startswith(one[:end]))


def paths_of(branch_lengths: Iterable[Sequence[int]]) -> list[np.ndarray]:
    """Return the indices of all that each branch sees, given the number of its own tokens and of all those."""
    paths, path, start = [], np.zeros(0, int), 0
    for own, seen in branch_lengths:
        path = np.concatenate([path[: seen - own], np.arange(start, start + own)])
        paths.append(path)
        start += own
    return paths


def merge_paths(tokens: np.ndarray, paths: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return which of the tokens make up their prefix tree, in its order, and where each token is in that tree.

    A path lists the indices of a row's tokens, or of a branch's with all that it sees.
    """
    order, shared = common_starts([tokens[path] for path in paths])
    kept, places, nodes, size = [], np.zeros(len(tokens), np.int64), np.zeros(0, np.int64), 0
    for number, common in zip(order, shared, strict=True):
        kept.append(paths[number][common:])
        nodes = np.concatenate([nodes[:common], np.arange(size, size := size + len(kept[-1]))])
        places[paths[number]] = nodes
    return np.concatenate(kept), places


def branch_positions(length: int, branches: Any) -> np.ndarray:
    """Return the position of each token in a row with these `branches`."""
    positions = np.arange(length)
    for index, position in np.reshape(branches, (-1, 2)):
        positions[index:] += position - positions[index]
    return positions
