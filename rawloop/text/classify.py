"""Rows and metrics for classifying a text or a pair of texts."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column
from rawloop.data.fields import fields_of
from rawloop.data.long_texts import within_reach
from rawloop.data.mixing import for_each_source
from rawloop.data.prepare import as_text, converted_rows, spread, token_rows
from rawloop.data.records import Source
from rawloop.data.templates import fill, template_fields
from rawloop.errors import say
from rawloop.run.datasets import Dataset, datasets_of
from rawloop.run.flags import refuse_unused
from rawloop.run.settings import flag
from rawloop.run.tokenizer import early_tokenizer
from rawloop.samples import reviews
from rawloop.text.chat.control import guard_beside, mended
from rawloop.text.classes import class_number, f1_scores
from rawloop.text.inputs import encode_texts
from rawloop.text.labelled_rows import Classes, LabelFlags, Labelled, load_labelled

TEXT_NAMES = ("text", "sentence", "document", "content", "review", "title", "sentence1", "premise")
LABEL_NAMES = ("label", "labels", "class", "category", "target")
USUAL_PAIRS = {"sentence1": "sentence2", "premise": "hypothesis"}


@dataclass
class ClassifyFlags(LabelFlags):
    """The flags for a classifier's texts and labels."""

    text_column: str | None = flag(None, "A name, a dotted name or a number counted from 0. By default a usual name.")
    text_pair_column: str | None = flag(None, "A second text, which the tokenizer joins to the first.")
    text_format: str | None = flag(None, r"Instead of those, one text such as '1: {a}\n2: {b}'.", fixed=True)
    label_column: str | None = flag(None, "The class, as a name or a number.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_format:
            refuse_unused(self, "beside --text_format", "text_column", "text_pair_column")


def load_data(args: ClassifyFlags) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation rows (either may be None), the tokenizer and the model's config."""
    own_flags = ("text_column", "text_pair_column", "text_format", "label_column")
    datasets = datasets_of(args, own_flags, sample=reviews.labelled_texts)
    train, valid, tokenizer, config = load_labelled(args, datasets, _label_column, _read, _tokenize)
    config.problem_type = "single_label_classification"
    return train, valid, tokenizer, config


def metric_names(config: Any) -> list[str]:
    """Return the names of the metrics that `score` gives for this model."""
    return ["eval_loss", "eval_accuracy", *(["eval_f1"] if config.num_labels == 2 else []), "eval_macro_f1"]


def score(valid: Rows, probabilities: list[list[float]], config: Any) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics, and one prediction for each row."""
    gold = valid["labels"].scalars().tolist()
    predicted = [row.index(max(row)) for row in probabilities]
    metrics = {name: value for name, value in f1_scores(predicted, gold).items() if name in metric_names(config)}
    return metrics, [
        {name: mended(valid[name][row]) for name in ("text", "text_pair") if name in valid.columns}
        | {"label": config.id2label[gold[row]], "prediction": config.id2label[guess]}
        | {"probability": probabilities[row][guess]}
        for row, guess in enumerate(predicted)
    ]


@for_each_source
def preview(data: Rows, tokenizer: Any, config: Any) -> None:
    """Print a few rows as the model will see them."""
    shown = spread(data, 5)
    for tokens, (label,) in zip(shown["input_ids"], shown["labels"], strict=True):
        say(f"{len(tokens):4} tokens: {tokenizer.decode(tokens.tolist())} [[{config.id2label[label]}]]")
    say(f"\n{data.summary()}")


def _label_column(flags: ClassifyFlags) -> Column:
    return Column("label_column", flags.label_column, LABEL_NAMES)


def _read(dataset: Dataset, source: Source, classes: Classes) -> Labelled:
    """The rows have `text`, perhaps `text_pair`, and `label`."""
    flags: ClassifyFlags = dataset.flags
    text_column, pair, text_format, guard = flags.text_column, flags.text_pair_column, flags.text_format, None
    if text_format and flags.control_strings != "tokens":
        guard = guard_beside(text_format, early_tokenizer(flags))
    if text_format:
        columns = {f"{{{name}}}": Column("text_format", name) for name in template_fields(text_format)}
    else:
        columns = {"text": Column("text_column", text_column, TEXT_NAMES)}
        if pair is None and text_column is None:  # half of a usual pair must not be trained on in silence
            fields = fields_of(source).names
            for first, second in USUAL_PAIRS.items():
                if {first, second} <= set(fields):
                    columns["text"], pair = Column("text_column", first), second
        if pair is not None:
            columns["text_pair"] = Column("text_pair_column", pair)

    def convert(record: dict[str, Any], where: str) -> dict[str, str] | str:
        if (label := classes.label(record.pop("label"), where)) is None:
            return "dropped for a label that means none"
        texts = {name.strip("{}"): as_text(value, name, where) for name, value in record.items()}
        if not label or not (any if text_format else all)(texts.values()):
            return "dropped for an empty text or label"
        classes.check(label, where)
        texts = guard.protect(texts) if guard else texts
        return ({"text": fill(text_format, texts)} if text_format else texts) | {"label": label}

    key = ["classify", text_format, asdict(classes), guard and guard.strings]
    rows = converted_rows(source, columns | {"label": _label_column(flags)}, convert, key)
    return rows, set(rows["label"])


def _tokenize(dataset: Dataset, texts: Rows, tokenizer: Any, **options: Any) -> Rows:
    return token_rows(texts, _encode, tokenizer, format=dataset.flags.text_format or "", **options)


def _encode(
    batch: Columns, counts: Counter[str], tokenizer: Any, *, names: list[str], max_length: int, **reading: Any
) -> Columns:
    sides = [side for side in ("text", "text_pair") if side in batch]
    texts = {side: within_reach(batch[side], max_length, tokenizer.truncation_side) for side in sides}
    encoded = encode_texts(texts, counts, tokenizer, max_length=max_length, **reading)
    # A text of nothing but characters that the tokenizer removes still needs a position to be classified at.
    encoded["input_ids"] = [tokens or [tokenizer.pad_token_id] for tokens in encoded["input_ids"]]
    return encoded | {"labels": [[class_number(label, names, "the data", any_case=True)] for label in batch["label"]]}
