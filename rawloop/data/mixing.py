"""Several datasets as one. Their rows are numbered end to end, and stay where they are in the cache."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from itertools import accumulate
from typing import Any, TypeVar, cast

import numpy as np

from rawloop.data.cache import Ragged, Rows, short_hash
from rawloop.errors import say

Preview = TypeVar("Preview", bound=Callable[..., None])


class Mix:
    """Named sources laid end to end. `sizes` and `weights` are what `mixed_rows` draws a step's rows from."""

    def __init__(self, sources: Mapping[str, Any], weights: Sequence[float] | None = None) -> None:
        self.names, self.sources, self.weights = list(sources), list(sources.values()), weights
        self.sizes = [len(source) for source in self.sources]
        self.starts = [0, *accumulate(self.sizes)]
        self.digest = short_hash([self.names, [source.digest for source in self.sources], weights])
        self.source_of = np.repeat(np.arange(len(sources)), self.sizes)
        # A language model's rows say how many of their tokens are trained. Of other rows, those that are read count.
        has_targets = all("targets" in source.columns for source in self.sources if isinstance(source, Rows))
        self.unit = "targets" if has_targets else "tokens"

    def __len__(self) -> int:
        return self.starts[-1]

    @cached_property
    def tokens(self) -> np.ndarray:
        """Each row's tokens, in the sense of `unit`; 0 for a source that is read only when a step needs it."""

        def of(source: Any) -> np.ndarray:
            if not isinstance(source, Rows):
                return np.zeros(len(source), int)
            return source["targets"].scalars() if self.unit == "targets" else source["input_ids"].lengths()

        return np.concatenate([*map(of, self.sources)])

    def locate(self, row: int) -> tuple[Any, int]:
        """Return a row's source, and its number there."""
        return self.sources[self.source_of[row]], row - self.starts[self.source_of[row]]

    def totals(self, values: Any) -> np.ndarray:
        """Add up one value for each row within each source."""
        return np.add.reduceat(np.asarray(values), self.starts[:-1], dtype=float)

    def means(self, sums: Any, counts: Any) -> dict[str, float]:
        """Return each source's total of `sums` over its total of `counts`. Both have one number for each row."""
        totals = zip(self.names, self.totals(sums).tolist(), self.totals(counts).tolist(), strict=True)
        return {name: total / (count or 1) for name, total, count in totals}

    def summary(self) -> str:
        lines = [f"{len(self):,} rows"]
        for name, source, tokens in zip(self.names, self.sources, self.totals(self.tokens), strict=True):
            lines.append(f"  {name}: {source.summary()}" + (f"; {self._in_words(tokens)}" if tokens else ""))
        return "\n".join(lines)

    def forecast(self, rows: int) -> str:
        """Return a line for each source on what it gives to a run of so many rows."""
        shares = np.array(self.weights or self.sizes) / sum(self.weights or self.sizes)
        passes = shares * rows / self.sizes
        tokens = passes * self.totals(self.tokens)
        return "\n".join(
            f"  {name}: {shares[at]:.1%} of the rows, about {shares[at] * rows:,.0f} in {passes[at]:.3g} passes"
            + (f", with {self._in_words(tokens[at])} ({tokens[at] / tokens.sum():.1%})" if tokens.all() else "")
            for at, name in enumerate(self.names)
        )

    def _in_words(self, tokens: float) -> str:
        return f"{tokens:,.0f} {'trained tokens' if self.unit == 'targets' else 'tokens'}"


class Tally:
    """The rows and tokens that each source has given so far. It goes into checkpoints."""

    def __init__(self, mix: Mix) -> None:
        self.mix, self.counts = mix, np.zeros((2, len(mix.sizes)), np.int64)

    def add(self, rows: Sequence[int], targets: Sequence[float] | None = None) -> None:
        """Count a step's rows. `targets` replaces the mix's own count of their tokens, with one for each source."""
        sources, size = self.mix.source_of[rows], len(self.mix.sizes)
        tokens = np.bincount(sources, self.mix.tokens[rows], size) if targets is None else targets
        self.counts += np.array([np.bincount(sources, minlength=size), tokens], np.int64)

    def report(self) -> dict[str, float]:
        return {
            f"{name}/{what}": value
            for name, size, rows, tokens in zip(self.mix.names, self.mix.sizes, *self.counts.tolist(), strict=True)
            for what, value in (("rows", rows), (self.mix.unit, tokens), ("passes", rows / size))
        }

    def state_dict(self) -> list[list[int]]:
        return self.counts.tolist()

    def load_state_dict(self, counts: list[list[int]]) -> None:
        self.counts = np.array(counts, np.int64)


class Joined(Ragged):
    """One column of several sources. It has no `offsets`, as its rows do not lie in one array."""

    def __init__(self, parts: Sequence[Ragged], kept: np.ndarray | None = None) -> None:
        self.parts, self.kept, self.starts = parts, kept, [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1] if self.kept is None else len(self.kept)

    def __getitem__(self, row: int) -> Any:
        row = range(len(self))[row] if self.kept is None else self.kept[row]
        at = bisect_right(self.starts, row) - 1
        return self.parts[at][row - self.starts[at]]

    def __repr__(self) -> str:
        return f"Joined({self.parts}, {self.kept})"

    @cached_property
    def values(self) -> np.ndarray:
        """A copy in memory, unlike those of a single source."""
        return np.concatenate([part.values for part in self.parts])

    def scalars(self) -> np.ndarray:
        return self._of_kept([part.scalars() for part in self.parts])

    def lengths(self) -> np.ndarray:
        return self._of_kept([part.lengths() for part in self.parts])

    def select(self, rows: np.ndarray) -> "Joined":
        return Joined(self.parts, rows if self.kept is None else self.kept[rows])

    def _of_kept(self, arrays: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(arrays)
        return joined if self.kept is None else joined[self.kept]


@dataclass(frozen=True)
class MixedRows(Rows):
    """A mix that reads as one `Rows`."""

    mix: Mix

    def summary(self) -> str:
        return self.mix.summary()

    def shares(self) -> str:
        """Return what a refusal to resume should show of the mix, besides its hash."""
        weights = [f" at weight {weight:g}" for weight in self.mix.weights or ()] or [""] * len(self.mix.names)
        return ", ".join(map("{} of {}{}".format, self.mix.sizes, self.mix.names, weights))


def join(sources: Mapping[str, Rows], weights: Sequence[float] | None = None) -> MixedRows:
    """Return the sources' rows as one. A column that a source lacks, such as a chat's branches, is empty there."""
    types = {name: column.values.dtype for rows in sources.values() for name, column in rows.columns.items()}

    def part(rows: Rows, name: str) -> Ragged:
        return rows.columns.get(name) or Ragged(np.empty(0, types[name]), np.broadcast_to(0, len(rows) + 1))

    columns: dict[str, Ragged] = {name: Joined([part(rows, name) for rows in sources.values()]) for name in types}
    mix = Mix(sources, weights)
    return MixedRows(columns, mix.digest, {}, mix)


def mix_of(rows: Any) -> Mix | None:
    return rows.mix if isinstance(rows, MixedRows) else rows if isinstance(rows, Mix) else None


def sources_of(rows: Any) -> dict[str, Any]:
    """Return a mix's sources by name. Other rows are a single source, whose name is empty."""
    return dict(zip(mix.names, mix.sources, strict=True)) if (mix := mix_of(rows)) else {"": rows}


def map_sources(change: Callable[[Rows], Rows], rows: Rows) -> Rows:
    """Return `change(rows)`; of a mix, the mix of its changed sources."""
    if not isinstance(rows, MixedRows):
        return change(rows)
    return join({name: change(source) for name, source in sources_of(rows).items()}, rows.mix.weights)


def for_each_source(preview: Preview) -> Preview:
    """Make a function that prints a few rows do so for each source of a mix, however small."""

    @wraps(preview)
    def each(data: Any, *others: Any, **options: Any) -> None:
        for name, source in sources_of(data).items():
            if name:
                say(f"\n=== {name} ===")
            preview(source, *others, **options)

    return cast(Preview, each)
