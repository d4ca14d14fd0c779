"""What classifying texts and tagging tokens share: their flags, their class names and their batches."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from rawloop.data.columns import Column
from rawloop.data.mixing import sources_of
from rawloop.data.records import class_names
from rawloop.errors import say
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.packing import IGNORE, Packed, pack_aligned, with_tree
from rawloop.run.datasets import Dataset, each
from rawloop.run.flags import TrainingFlags
from rawloop.run.identity import continued_run
from rawloop.run.settings import flag
from rawloop.text.classes import as_label, report_classes


@dataclass
class LabelFlags(TrainingFlags):
    label_names: tuple[str, ...] = flag((), "The classes in order. By default found in the data.", fixed=True)
    class_weights: tuple[float, ...] = flag((), "Each class's weight in the loss, in that order.", fixed=True)
    drop_labels: tuple[str, ...] = flag(
        (), "Labels that mean none, such as -1. Such rows or words are not trained.", fixed=True
    )


@dataclass(frozen=True)
class Classes:
    """What is known of the classes before the rows are read."""

    given: list[str]  # in order; empty if the data is to decide
    by_number: list[str]  # the names that a hub dataset gives to its class numbers
    none: list[str]  # the labels that mean none

    def label(self, value: Any, where: str) -> str | None:
        """Return a label as text, or None if it means that there is none."""
        label = as_label(value, where)
        if label in self.none:
            return None
        return self.by_number[int(label)] if label.isdecimal() and int(label) < len(self.by_number) else label


def known_classes(
    args: LabelFlags, datasets: Mapping[str, Dataset], column: Callable[[Any], Column]
) -> dict[str, Classes]:
    """Return each dataset's classes, which all have the same `given`. `column(flags)` is where its labels are."""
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


def labels_in(found: Sequence[set[str]], *, given: Sequence[str]) -> set[str]:
    """Return the labels of all datasets together, given each one's."""
    if not given and len({all(label.isdecimal() for label in labels) for labels in found}) > 1:
        say("warning: some datasets' labels are numbers and others' names. --label_names says which number is which.")
    return set().union(*found)


def finish_loading(train: Any, valid: Any, tokenizer: Any, config: Any, *, from_data: bool) -> None:
    """List the classes, and make room for added tokens."""
    rows = train or valid
    report_classes([*config.id2label.values()], labels_of(rows, range(len(rows))), from_data=from_data)
    sources = [source for rows in (train, valid) if rows for source in sources_of(rows).values()]
    ask_for_vocabulary(config, tokenizer, max(int(rows["input_ids"].values.max()) for rows in sources))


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
