"""Rows and metrics for DIRECTOR (Arora et al., 2022), whose second head rates each next token for class 1."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rawloop.data.columns import Column
from rawloop.data.prepare import as_text, converted_rows
from rawloop.data.records import Source
from rawloop.models.loading import load_named, positions_of
from rawloop.run.datasets import datasets_of, each, mix_splits
from rawloop.run.flags import SampleFlags, TrainingFlags
from rawloop.run.settings import flag
from rawloop.run.tokenizer import config_and_tokenizer
from rawloop.samples import reviews
from rawloop.text.chat.example import completing, dumps
from rawloop.text.classes import as_label, class_number
from rawloop.text.lm_data import longest_row, means_per_target
from rawloop.text.tokenizing import Split, encoding_for, tokenize_both, training_texts

TERMS = ("lm_loss", "class_loss", "norm_loss")  # the terms of the loss, in order
METRICS = [f"eval_{name}" for name in ("loss", *TERMS)]  # the metrics that `score` gives


@dataclass
class DirectorFlags(SampleFlags, TrainingFlags):
    """The flags for training a DIRECTOR head, and for sampling with it."""

    text_column: str | None = flag(None, "A name, a dotted name or a number counted from 0. By default text.")
    label_column: str | None = flag(None, "The class, 0 or 1. By default label or class.")
    label_names: tuple[str, ...] = flag((), "The two classes in order, if the data has names.", fixed=True)
    director_gamma_train: float = flag(0.2, "The weight of the class loss.", fixed=True, low=0)
    director_frozen: bool = flag(False, "Train only the new head.", fixed=True)
    director_gamma_generate: float = flag(5.0, "How hard the logged samples are steered.", low=0)
    director_eval_classifier: str | None = flag(None, "A classifier that gives each sample's probability of class 1.")


def load_data(args: DirectorFlags) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation rows (either may be None), the tokenizer and the model's config."""
    datasets = datasets_of(args, ("text_column", "label_column"), sample=reviews.numbered_texts)
    splits = each(lambda one: [source and _read(source, one.flags) for source in one.sources], datasets)
    config, tokenizer = config_and_tokenizer(args, training_texts(splits), decoder=True)
    encoding = encoding_for(args, tokenizer, config, max_length=longest_row(args, config))
    tokens = each(partial(tokenize_both, tokenizer, config, encoding), splits)
    return *mix_splits(args, datasets, tokens), tokenizer, config


def _read(source: Source, flags: DirectorFlags) -> Split:
    def convert(record: dict[str, Any], where: str) -> dict[str, Any] | str:
        text, label = as_text(record["text"], "text", where), as_label(record["label"], where)
        if not text or not label:
            return "dropped for an empty text or label"
        number = class_number(label, flags.label_names or ("0", "1"), where)
        return {"example": dumps(completing(text)), "class": [number]}

    columns = {"text": Column("text_column", flags.text_column, ("text", "document", "sentence"))}
    columns["label"] = Column("label_column", flags.label_column, ("label", "class"))
    return "text", converted_rows(source, columns, convert, ["director", flags.label_names])


def load_judge(name: str) -> Callable[[str], float]:
    """Return a function that gives a text's probability of class 1 under the named classifier, on the CPU."""
    model = load_named(AutoModelForSequenceClassification, name, "director_eval_classifier")
    tokenizer = load_named(AutoTokenizer, name, "director_eval_classifier")

    def judge(text: str) -> float:
        inputs = tokenizer(text or " ", truncation=True, max_length=positions_of(model.config), return_tensors="pt")
        return float(model(**inputs).logits.softmax(-1)[0, 1])

    return judge


def score(sums: list[list[float]], counts: list[int]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and each row's own, given each row's targets and its summed loss and `TERMS`."""
    return means_per_target(METRICS, sums, counts)
