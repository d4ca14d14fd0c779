"""What classifying texts and tagging tokens share: their flags, their classes, their loading and their batches."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from rawloop.data.cache import Rows
from rawloop.data.columns import Column
from rawloop.data.mixing import sources_of
from rawloop.data.prepare import spread
from rawloop.data.records import Source, class_names
from rawloop.errors import UsageError
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.packing import IGNORE, Packed, pack_aligned, with_tree
from rawloop.run.datasets import Dataset, each, mix_splits
from rawloop.run.flags import TrainingFlags
from rawloop.run.identity import continued_run
from rawloop.run.models import length_limit
from rawloop.run.settings import flag
from rawloop.run.tokenizer import config_and_tokenizer
from rawloop.text.classes import as_label, choose_names, class_number, own_names, report_classes

Labelled = tuple[Rows, set[str]]  # rows of texts, and the labels that occur in them


@dataclass
class LabelFlags(TrainingFlags):
    label_names: tuple[str, ...] = flag((), "The classes in order. By default found in the data.", fixed=True)
    class_weights: tuple[float, ...] = flag((), "Each class's weight in the loss, in that order.", fixed=True)
    drop_labels: tuple[str, ...] = flag(
        (), "Labels that mean none, such as -1. Such rows or words are not trained.", fixed=True
    )


@dataclass(frozen=True)
class Classes:
    """What is known of the classes when a dataset's rows are read."""

    names: list[str]  # in order; empty if the data is to decide
    by_number: list[str]  # the names that a hub dataset gives to its class numbers
    none: list[str]  # the labels that mean none
    any_case: bool = True  # whether a label may differ from its name in letter case

    def label(self, value: Any, where: str) -> str | None:
        """Return a label as text, or None if it means that there is none."""
        label = as_label(value, where)
        if label in self.none:
            return None
        return self.by_number[int(label)] if label.isdecimal() and int(label) < len(self.by_number) else label

    def check(self, label: str, where: str) -> None:
        """Once the names are known, any other label is an error at its line."""
        if self.names:
            class_number(label, self.names, where, any_case=self.any_case)


def load_labelled(
    args: LabelFlags,
    datasets: Mapping[str, Dataset],
    column: Callable[[Any], Column],
    read: Callable[[Dataset, Source, Classes], Labelled],
    tokenize: Callable[..., Rows],
    *,
    unnamed: Sequence[str] = (),
) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation rows (either may be None), the tokenizer, and a config with the classes.

    `column(flags)` is where a dataset's labels are. If no row has a label, as with spans, the classes are `unnamed`.
    """

    def read_side(side: int, dataset: Dataset, known: Classes) -> Labelled | None:
        return read(dataset, source, known) if (source := dataset.sources[side]) else None

    # The training rows decide the classes and a new tokenizer. If there are none, the evaluation rows do.
    trains, classes = any(one.sources[0] for one in datasets.values()), _known_classes(args, datasets, column)
    firsts = each(partial(read_side, 0 if trains else 1), datasets, classes)
    samples = (spread(rows, 100_000) for rows, _ in filter(None, firsts.values()))
    texts = (text for sample in samples for name in ("text", "text_pair") for text in sample.get(name, ()))
    config, tokenizer = config_and_tokenizer(args, texts, decoder=False)

    given = next(iter(classes.values())).names
    found = [labels for _, labels in filter(None, firsts.values()) if labels]
    names = choose_names(given, config, found) if found else [*(args.label_names or unnamed)]
    from_data = bool(found) and not given and names != own_names(config)
    if args.class_weights and (len(args.class_weights) != len(names) or min(args.class_weights) <= 0):
        raise UsageError(f"--class_weights needs one positive number for each of {', '.join(names)}, in that order.")
    name_classes(config, tokenizer, names)
    options: dict[str, Any] = {"names": names, "max_length": length_limit(args, config, 256)}
    options["as_text"] = args.control_strings != "tokens"

    def with_tokens(dataset: Dataset, known: Classes, first: Labelled | None) -> list[Rows | None]:
        pair = first if trains else None, read_side(1, dataset, replace(known, names=names, any_case=not from_data))
        return [tokenize(dataset, split[0], tokenizer, **options) if split else None for split in pair]

    train, valid = mix_splits(args, datasets, each(with_tokens, datasets, classes, firsts))
    report_classes(names, labels_of(train or valid, range(len(train or valid))), from_data=from_data)
    sources = [source for rows in (train, valid) if rows for source in sources_of(rows).values()]
    ask_for_vocabulary(config, tokenizer, max(int(rows["input_ids"].values.max()) for rows in sources))
    return train, valid, tokenizer, config


def _known_classes(
    args: LabelFlags, datasets: Mapping[str, Dataset], column: Callable[[Any], Column]
) -> dict[str, Classes]:
    """Return each dataset's classes, which all have the same `names`."""
    stated = each(lambda one: class_names(next(filter(None, one.sources)), column(one.flags)) or [], datasets)
    # A resumed run keeps the classes of its stored head, in that order, even if its rows are now read differently.
    continued = continued_run(args)
    configs = [json.loads(file.read_bytes()) for file in sorted(continued.glob("*config.json"))] if continued else []
    numbered: Any = next((config["id2label"] for config in configs if config.get("id2label")), {})
    chosen = [*args.label_names] or [numbered[number] for number in sorted(numbered, key=int)]
    given = chosen or [*dict.fromkeys(chain.from_iterable(stated.values()))]

    def classes(own: list[str]) -> Classes:
        # Datasets may number the same classes differently. A single one's names are only replaced by those given.
        is_unchanged = own == given and not args.label_names
        goes_by_name = set(own) <= set(given) if len(datasets) > 1 else is_unchanged
        return Classes(given, own if goes_by_name else [], ["-100", *args.drop_labels, *(["-1"] if own else [])])

    return {name: classes(own) for name, own in stated.items()}


def name_classes(config: Any, tokenizer: Any, names: Sequence[str]) -> None:
    """Put the class names, and a padding token, where the export keeps them."""
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # A decoder finds the end of its row by this token.
    config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id


def pack_labelled(data: Any, rows: Sequence[int]) -> Packed:
    """Return these rows. A row's `labels` are one class for its text, or one for each token with -100 for none."""
    batch = pack_aligned([data["input_ids"][row] for row in rows], [data["labels"][row] for row in rows], rows)
    if "token_type_ids" not in getattr(data, "columns", data):
        return with_tree(batch)  # for a decoder, which reads no token types
    types = np.concatenate([data["token_type_ids"][row] for row in rows] or [[0]])
    return replace(batch, token_type_ids=torch.from_numpy(types).long())


def labels_of(data: Any, rows: Sequence[int]) -> np.ndarray:
    """Return the classes that these rows are labelled with, as `pack_labelled` would give them in `targets`."""
    labels = np.concatenate([np.zeros(0, int), *(data["labels"][row] for row in rows)])
    return labels[labels != IGNORE]
