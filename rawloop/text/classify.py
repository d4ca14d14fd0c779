"""Rows and metrics for classifying a text or a pair of texts."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column
from rawloop.data.prepare import as_text, converted_rows, hold_out, spread, token_rows
from rawloop.data.records import Source, field_names
from rawloop.data.templates import fill, template_fields
from rawloop.errors import say
from rawloop.run.flags import data_sources, refuse_unused
from rawloop.run.models import length_limit
from rawloop.run.settings import flag
from rawloop.samples import reviews
from rawloop.text.labelling import LabelFlags, name_classes
from rawloop.text.labels import as_label, check_class_weights, choose_names, class_number, f1_scores
from rawloop.text.scratch_text import config_and_tokenizer

TEXT_NAMES = ("text", "sentence", "document", "content", "review", "title", "sentence1", "premise")
LABEL_NAMES = ("label", "labels", "class", "category", "target")
USUAL_PAIRS = {"sentence1": "sentence2", "premise": "hypothesis"}


@dataclass
class ClassifyFlags(LabelFlags):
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
    sources = data_sources(args, sample=reviews.labelled_texts)
    first = _read(next(filter(None, sources)), args, args.label_names)
    texts = (text for name, column in spread(first, 100_000).items() if name != "label" for text in column)
    config, tokenizer = config_and_tokenizer(args, texts, decoder=False)
    names = choose_names(args.label_names, config, set(first["label"]))
    check_class_weights(args.class_weights, names)
    name_classes(config, tokenizer, names)
    config.problem_type = "single_label_classification"

    tokenize = partial(token_rows, encode=_encode, tokenizer=tokenizer, names=names)
    tokenize = partial(tokenize, max_length=length_limit(args, config, 256))
    train = sources[0] and tokenize(first)
    valid = sources[1] and tokenize(_read(sources[1], args, names))
    if train and valid is None:
        train, valid = hold_out(train, args.eval_fraction)
    return train, valid, tokenizer, config


def metric_names(config: Any) -> list[str]:
    return ["eval_loss", "eval_accuracy", *(["eval_f1"] if config.num_labels == 2 else []), "eval_macro_f1"]


def score(valid: Rows, probabilities: list[list[float]], config: Any) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics, and one prediction for each row."""
    gold = valid["labels"].scalars().tolist()
    predicted = [row.index(max(row)) for row in probabilities]
    metrics = {name: value for name, value in f1_scores(predicted, gold).items() if name in metric_names(config)}
    return metrics, [
        {name: valid[name][row] for name in ("text", "text_pair") if name in valid.columns}
        | {"label": config.id2label[gold[row]], "prediction": config.id2label[guess]}
        | {"probability": probabilities[row][guess]}
        for row, guess in enumerate(predicted)
    ]


def preview(data: Rows, tokenizer: Any, config: Any) -> None:
    shown = spread(data, 5)
    for tokens, (label,) in zip(shown["input_ids"], shown["labels"], strict=True):
        say(f"{len(tokens):4} tokens: {tokenizer.decode(tokens.tolist())} [[{config.id2label[label]}]]")
    counts = Counter(data["labels"].scalars().tolist())
    say(f"\n{data.summary()}; " + ", ".join(f"{counts[index]:,} {name}" for index, name in config.id2label.items()))


def _read(source: Source, args: ClassifyFlags, names: Any) -> Rows:
    """Return `text`, perhaps `text_pair`, and `label`. With `names`, any other label is an error at its line."""
    if args.text_format:
        columns = {f"{{{name}}}": Column("text_format", name) for name in template_fields(args.text_format)}
    else:
        columns = {"text": Column("text_column", args.text_column, TEXT_NAMES)}
        pair = args.text_pair_column
        if pair is None and args.text_column is None:  # half of a usual pair must not be trained on in silence
            fields = field_names(source)
            for first, second in USUAL_PAIRS.items():
                if {first, second} <= set(fields):
                    columns["text"], pair = Column("text_column", first), second
        if pair is not None:
            columns["text_pair"] = Column("text_pair_column", pair)

    def convert(record: dict[str, Any], where: str) -> dict[str, str] | str:
        label = as_label(record.pop("label"), where)
        texts = {name.strip("{}"): as_text(value, name, where) for name, value in record.items()}
        if not label or not (any if args.text_format else all)(texts.values()):
            return "dropped for an empty text or label"
        if names:
            class_number(label, names, where)
        return ({"text": fill(args.text_format, texts)} if args.text_format else texts) | {"label": label}

    columns["label"] = Column("label_column", args.label_column, LABEL_NAMES)
    return converted_rows(source, columns, convert, ["classify", args.text_format, names])


def _encode(batch: Columns, counts: Counter[str], tokenizer: Any, *, names: list[str], max_length: int) -> Columns:
    texts = [list(batch[name]) for name in ("text", "text_pair") if name in batch]
    tokenize = partial(tokenizer, return_attention_mask=False, verbose=False)
    encoded = dict(tokenize(*texts))
    for row, tokens in enumerate(encoded["input_ids"]):
        if len(tokens) > max_length:
            counts[f"cut to {max_length} tokens"] += 1
            for name, cut in tokenize(*(text[row] for text in texts), truncation=True, max_length=max_length).items():
                encoded[name][row] = cut
    # A text of nothing but characters that the tokenizer removes still needs a position to be classified at.
    encoded["input_ids"] = [tokens or [tokenizer.pad_token_id] for tokens in encoded["input_ids"]]
    return encoded | {"labels": [[class_number(label, names, "the data")] for label in batch["label"]]}
