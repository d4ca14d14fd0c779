"""The setting `datasets`: each one's own flags, their mix, and what a run reports on each."""

import copy
import dataclasses
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rawloop.data.mixing import Mix, MixedRows, Tally, join, mix_of
from rawloop.data.prepare import hold_out
from rawloop.data.records import Source
from rawloop.errors import UsageError, say
from rawloop.run.flags import Flags, RecipeFlags, SourceFlags, data_sources, refuse_unused
from rawloop.run.settings import fill_settings, flag, values_of, yaml_entries

T = TypeVar("T")
Lines = Sequence[Mapping[str, Any]]
TALLY = "rows by dataset"


@dataclass
class MixFlags(Flags):
    """The flags that `Plan.rows_at` honours."""

    datasets: dict[str, dict[str, Any]] | None = flag(
        None, "Several to mix: {chats: {data_path: chats.jsonl, weight: 3}, ...}."
    )
    weight: float | None = flag(None, "Beside those, the share of the rows that --data_path gives.", low=1e-9)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.datasets:
            refuse_unused(self, "without --datasets", "weight")

    def has_data(self) -> bool:
        return bool(self.datasets) or super().has_data()  # type: ignore[misc]


@dataclass(frozen=True)
class Dataset:
    """One dataset of a run."""

    flags: Any  # the run's settings, with the dataset's own in their place
    sources: Sequence[Source | None]  # to train on, and to evaluate on


def datasets_of(args: RecipeFlags, own: Collection[str], *, sample: Callable[[], list[Any]]) -> dict[str, Dataset]:
    """Return a run's datasets by name. Without `datasets` there is one, whose name is empty.

    Each has its own `SourceFlags`, weight and `own` flags. As ordinary flags, those describe one named "data".
    """
    if not (entries := _entries(args)):
        return {"": Dataset(args, data_sources(args, sample=sample))}
    keys, kinds = {*SourceFlags.__annotations__, "weight", *own}, typing.get_type_hints(type(args))
    fields = [(field.name, kinds[field.name], copy.copy(field)) for field in dataclasses.fields(args)]
    entry_class = dataclasses.make_dataclass("Entry", [field for field in fields if field[0] in keys])
    found: dict[str, Any] = {}
    for name, entry in entries.items():
        if not str(name).strip():
            raise UsageError("datasets: each one needs a name.")
        with naming(str(name)):
            flags = dataclasses.replace(args, **values_of(entry_settings(entry_class, entry)))
            found[str(name)] = flags
            if not (flags.data_path or flags.eval_data_path):
                raise UsageError("it needs a data_path or an eval_data_path.")
    if not (args.data_path or args.eval_data_path):
        refuse_unused(args, "without --data_path (a named dataset has its own)", *keys - {"eval_fraction"})
    elif "data" in found:
        raise UsageError("--data_path makes a dataset named data, and datasets has one already.")
    else:
        found["data"] = args
    if idle := [name for name, flags in found.items() if flags.weight and not flags.data_path]:
        raise UsageError(f"datasets.{idle[0]}: a weight has no effect without a data_path. Leave it out.")
    check_weights({name: flags.weight for name, flags in found.items() if flags.data_path})
    if args.do_train and not any(flags.data_path for flags in found.values()):
        raise UsageError("No dataset has a data_path to train on.")
    return each(lambda flags: Dataset(flags, data_sources(flags)), found)


def _entries(args: Flags) -> dict[str, dict[str, Any]] | None:
    """Return the setting `datasets`, if the recipe mixes them."""
    return args.datasets if isinstance(args, MixFlags) else None


def entry_settings(entry_class: type, entry: Any) -> Any:
    """Return an entry of `datasets`, which is plain data, converted and checked as flags are."""
    if not isinstance(entry, dict):
        raise UsageError("it must be a section, such as {data_path: rows.jsonl, weight: 2}.")
    return fill_settings(entry_class, [yaml_entries((str(key), value) for key, value in entry.items())], of="dataset")


def check_weights(weights: Mapping[str, float | None]) -> None:
    if any(weights.values()) and (lacking := [name for name, weight in weights.items() if not weight]):
        raise UsageError(f"Give every dataset a weight, or none: {lacking[0]} has none.")


@contextmanager
def naming(dataset: str) -> Iterator[None]:
    """Have a mistake say which dataset it is in, because a flag that it names belongs in that entry."""
    try:
        yield
    except UsageError as error:
        if not dataset:
            raise
        raise UsageError(f"datasets.{dataset}: {error}") from None


def each(work: Callable[..., T], *by_name: Mapping[str, Any]) -> dict[str, T]:
    """Return, by name, the result of `work` on what these mappings hold for each dataset."""
    results = {}
    for name in by_name[0]:
        with naming(name):
            results[name] = work(*(values[name] for values in by_name))
    return results


def leading(splits: Mapping[str, Sequence[T | None]]) -> list[T]:
    """Return the datasets' training parts or, if there are none, their evaluation parts."""
    return [train for train, _ in splits.values() if train] or [valid for _, valid in splits.values() if valid]


def mix_splits(
    args: RecipeFlags,
    datasets: Mapping[str, Dataset],
    splits: Mapping[str, Sequence[Any]],
    mix: Callable[..., Any] = join,
) -> tuple[Any, Any]:
    """Return the training and evaluation rows (either may be None), given each dataset's own two.

    A dataset that has no evaluation rows gives its `eval_fraction`, or else the run's.
    """
    flags, trains, valids = {name: dataset.flags for name, dataset in datasets.items()}, {}, {}
    for name, (train, valid) in splits.items():
        if train and valid is None and hasattr(train, "select"):
            fraction = args.eval_fraction if flags[name].eval_fraction is None else flags[name].eval_fraction
            with naming(name):
                train, valid = hold_out(train, fraction)
            if name and valid is None and fraction != 0 and args.do_eval:
                say(f"datasets.{name}: {len(train)} row(s) are too few to hold any out, so it is not evaluated.")
        if not name:
            return train, valid
        trains[name], valids[name] = train, valid
    trains, valids = ({name: rows for name, rows in split.items() if rows} for split in (trains, valids))
    weights = [weight for name in trains if (weight := flags[name].weight)] or None
    return mix(trains, weights) if trains else None, mix(valids) if valids else None


def with_dataset_metrics(args: Flags, metrics: Collection[str], train: Any, valid: Any) -> list[str]:
    """Return the names of all that a run's evaluation reports. Refuse `datasets` if the rows did not come from them."""
    if _entries(args) and not mix_of(train or valid):
        raise UsageError("--datasets has no effect here, as the rows come from the script or a dataset of your own.")
    names = valid.mix.names if isinstance(valid, MixedRows) else ()
    figures = [figure for figure in ("loss", "reward") if f"eval_{figure}" in metrics]
    return [*metrics, *(f"eval_{name}/{figure}" for name in names for figure in figures)]


def mean_losses(valid: Any, sums: Sequence[float], counts: Sequence[float]) -> dict[str, float]:
    """Return `eval_loss` and, of a mix, each dataset's, given each row's summed loss and its share of the divisor."""
    by_name = mix.means(sums, counts) if (mix := mix_of(valid)) else {}
    return {"eval_loss": sum(sums) / sum(counts)} | {f"eval_{name}/loss": mean for name, mean in by_name.items()}


class DatasetFigures:
    """What a `Log` adds to its lines for each dataset of a mix. Without a mix, that is nothing."""

    def __init__(self, plan: Any) -> None:
        train, valid = plan.mixes
        self.plan, self.tally = plan, Tally(train) if train else None
        self.valid: Mix | None = valid

    def training(self, done: int) -> dict[str, float]:
        """Return the rows, tokens and passes of the first `done` steps."""
        if not self.tally:
            return {}
        for step in range(self.tally.counts[0].sum() // self.plan.batch_size, done):
            self.tally.add(self.plan.rows_at(step))
        return self.tally.report()

    def evaluation(self, metrics: Mapping[str, float], predictions: Lines) -> tuple[Mapping[str, float], Lines]:
        """Return both with the datasets added. A metric that each prediction has a part in gets a mean for each."""
        if not self.valid or len(predictions) != len(self.valid):
            return metrics, predictions
        counts, added = np.array([row.get("targets", 1) for row in predictions]), dict[str, float]()
        for figure in (name.removeprefix("eval_") for name in metrics):
            if all(isinstance(row.get(figure), int | float) for row in predictions):
                means = self.valid.means(counts * [row[figure] for row in predictions], counts)
                added |= {f"eval_{name}/{figure}": mean for name, mean in means.items()}
        named = zip(self.valid.source_of, predictions, strict=True)
        return {**metrics, **added}, [{"dataset": self.valid.names[at], **row} for at, row in named]

    def state_dict(self) -> dict[str, Any]:
        return {TALLY: self.tally.state_dict()} if self.tally else {}

    def take_state(self, state: dict[str, Any]) -> None:
        """Remove what `state_dict` added to a log's state, and go on from it."""
        if (counts := state.pop(TALLY, None)) and self.tally:
            self.tally.load_state_dict(counts)
