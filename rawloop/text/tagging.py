"""Rows and metrics for labelling tokens, from character spans or from one tag for each word."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column
from rawloop.data.fields import fields_of
from rawloop.data.long_texts import within_reach
from rawloop.data.mixing import for_each_source
from rawloop.data.prepare import as_list, as_text, converted_rows, drop_rows, spread, token_rows
from rawloop.data.records import Source
from rawloop.errors import UsageError, say
from rawloop.loss import IGNORE
from rawloop.run.datasets import Dataset, datasets_of, each
from rawloop.run.flags import refuse_unused
from rawloop.run.settings import flag
from rawloop.samples import reviews
from rawloop.text.classes import class_number, f1_scores
from rawloop.text.entities import ENTITY_TAG, entity_f1
from rawloop.text.inputs import encode_texts
from rawloop.text.labelled_rows import Classes, LabelFlags, Labelled, load_labelled
from rawloop.text.spans import Range, merge, parse_spans, span_f1

METRICS = ["eval_loss", "eval_accuracy", "eval_f1", "eval_macro_f1", "eval_span_f1"]
WORD_NAMES, TAG_NAMES = ("tokens", "words"), ("tags", "ner_tags", "labels", "pos_tags")
SPAN_CLASSES = ("O", "SPAN")


@dataclass
class TaggingFlags(LabelFlags):
    """The flags for a tagger's texts, spans and tags."""

    text_column: str | None = flag(None, "The text that the spans refer to. By default text.")
    spans_column: str | None = flag(None, "Character offsets, ranges or scored ranges. By default spans.")
    span_threshold: float = flag(0.5, "A scored range counts from this score up.", fixed=True)
    words_column: str | None = flag(None, "Instead of those, a list of words. By default tokens or words.")
    tags_column: str | None = flag(None, "One tag for each word. By default tags, ner_tags or labels.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.words_column or self.tags_column:
            refuse_unused(self, "on rows of words and tags", "text_column", "spans_column", "span_threshold")


def load_data(args: TaggingFlags) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation rows (either may be None), the tokenizer and the model's config."""
    own_flags = ("text_column", "spans_column", "span_threshold", "words_column", "tags_column")
    datasets = {
        name: replace(dataset, sources=[source and replace(source, tagged=True) for source in dataset.sources])
        for name, dataset in datasets_of(args, own_flags, sample=reviews.texts_with_spans).items()
    }
    if not any(each(_has_words, datasets).values()):
        refuse_unused(args, "on character spans", "drop_labels")
    return load_labelled(args, datasets, _tags_column, _read, _tokenize, unnamed=SPAN_CLASSES)


def _has_words(dataset: Dataset) -> bool:
    """Whether its rows are words with a tag each, and not texts with spans."""
    flags = dataset.flags
    if flags.words_column or flags.tags_column or flags.text_column or flags.spans_column:
        return bool(flags.words_column or flags.tags_column)
    fields = fields_of(next(filter(None, dataset.sources))).anywhere
    return "spans" not in fields and bool(fields & set(WORD_NAMES))


def _tags_column(flags: TaggingFlags) -> Column:
    return Column("tags_column", flags.tags_column, TAG_NAMES)


def metric_names(config: Any) -> list[str]:
    """Return the names of the metrics that `score` gives for this model."""
    has_entities = any(ENTITY_TAG.fullmatch(name) for name in config.id2label.values())
    return [*METRICS, *(["eval_entity_f1"] if has_entities else [])]


def score(valid: Rows, predicted: list[list[int]], config: Any) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics, and one prediction for each row, given the classes of each row's labelled tokens."""
    names = [name for _, name in sorted(config.id2label.items())]
    tags = names if ENTITY_TAG.fullmatch(names[0]) else ["O", *names[1:]]  # the first class is outside, by any name
    gold = [labels[labels != IGNORE].tolist() for labels in valid["labels"]]
    predictions, predicted_tags, gold_tags = [], [], []
    for row, classes in enumerate(predicted):
        text, ranges = valid["text"][row], valid["ranges"][row].reshape(-1, 2).tolist()
        marks = json.loads(valid["marks"][row])
        found = [(start, end) for (start, end), label in zip(ranges, classes, strict=True) if label]
        # The marks of the whole text count, so what was cut off is missed.
        by_word = any(len(mark) == 3 for mark in marks)
        right = [class_number(mark[2], names, "a row", any_case=True) if by_word else 1 for mark in marks]
        wanted = [(mark[0], mark[1]) for mark, label in zip(marks, right, strict=True) if label]
        prediction = {"text": text, "spans": merge(wanted, text if by_word else None), "prediction": merge(found, text)}
        if by_word:
            prediction["tags"] = [names[label] for label in classes]
            guesses = {start: tags[label] for (start, _), label in zip(ranges, classes, strict=True)}
            predicted_tags.append([guesses.get(start, "O") for start, _, _ in marks])
            gold_tags.append([tags[label] for label in right])
        predictions.append(prediction)
    metrics = f1_scores(chain.from_iterable(predicted), chain.from_iterable(gold))
    metrics["eval_span_f1"] = sum(span_f1(row["prediction"], row["spans"]) for row in predictions) / len(predictions)
    if "eval_entity_f1" in metric_names(config):
        metrics["eval_entity_f1"] = entity_f1(predicted_tags, gold_tags)
    return metrics, predictions


@for_each_source
def preview(data: Rows, tokenizer: Any, config: Any) -> None:
    """Print a few rows as the model will see them."""
    shown = spread(data, 5)
    for tokens, labels in zip(shown["input_ids"], shown["labels"], strict=True):
        pieces = zip(tokenizer.convert_ids_to_tokens(tokens.tolist()), labels, strict=True)
        marked = [piece if label == IGNORE else f"{piece}[[{config.id2label[label]}]]" for piece, label in pieces]
        say(f"{len(tokens):4} tokens: {' '.join(marked)}")
    say(f"\n{data.summary()}; {data['ranges'].lengths().sum() // 2:,} trained tokens")


def named_spans(
    text: str, offsets: list[Range], special: list[int], classes: list[int], names: Mapping[int, str]
) -> list[list[Any]]:
    """Return `[start, end, class name, text]` for each run of tokens in one class other than 0, in order."""
    tokens = list(zip(_token_ranges(text, offsets, special), classes, strict=True))
    return sorted(
        [start, end, names[label], text[start:end]]
        for label in set(classes) - {0}
        for start, end in merge([token for token, found in tokens if token and found == label], text)
    )


def _token_ranges(text: str, offsets: list[Range], special: list[int]) -> list[Range | None]:
    """Return the characters of each token, None for a special one. A leading space does not make it meet a span."""
    ranges: list[Range | None] = []
    for (start, end), is_special in zip(offsets, special, strict=True):
        if text[start:end].strip():
            start = end - len(text[start:end].lstrip())
        ranges.append(None if is_special or start == end else (start, end))
    return ranges


def _read(dataset: Dataset, source: Source, classes: Classes) -> Labelled:
    """The rows have a `text` and its `marks`, each `[start, end]` for a span or `[start, end, tag]` for a word."""
    if not _has_words(dataset):
        return _read_spans(dataset.flags, source), set()
    rows = _read_words(dataset.flags, source, classes)
    return rows, {tag for marks in rows["marks"] for _, _, tag in json.loads(marks)}


def _read_spans(flags: TaggingFlags, source: Source) -> Rows:
    def convert(record: dict[str, Any], where: str) -> dict[str, str] | str:
        text = as_text(record["text"], "text", where, strip=False)  # offsets count from the text as it stands
        if not text.strip():
            return "dropped for an empty text"
        return {"text": text, "marks": json.dumps(parse_spans(record["spans"], len(text), flags.span_threshold, where))}

    columns = {"text": Column("text_column", flags.text_column, ("text", "text_of_post"))}
    columns["spans"] = Column("spans_column", flags.spans_column, ("spans",))
    return converted_rows(source, columns, convert, ["spans", flags.span_threshold])


def _read_words(flags: TaggingFlags, source: Source, classes: Classes) -> Rows:
    def convert(record: dict[str, Any], where: str) -> dict[str, str] | str:
        words = [as_text(word, "word", where) for word in as_list(record["words"], "words", where)]
        tags = [classes.label(tag, where) for tag in as_list(record["tags"], "tags", where)]
        if len(words) != len(tags) or "" in tags:
            raise UsageError(f"{where}: {len(words)} words but {len(tags) - tags.count('')} tags.")
        marks, start = [], 0
        for word, tag in zip(words, tags, strict=True):
            if tag is not None:
                marks.append([start, start + len(word), tag])
                classes.check(tag, where)
            start += len(word) + 1
        return {"text": " ".join(words), "marks": json.dumps(marks)} if any(words) else "dropped for an empty text"

    columns = {"words": Column("words_column", flags.words_column, WORD_NAMES), "tags": _tags_column(flags)}
    return converted_rows(source, columns, convert, ["words", asdict(classes)])


def _tokenize(dataset: Dataset, texts: Rows, tokenizer: Any, *, names: list[str], **options: Any) -> Rows:
    if not tokenizer.is_fast:
        raise UsageError("--model_name_or_path: this tokenizer cannot say which characters each token covers.")
    by_word = _has_words(dataset)
    if len(names) != 2 and not by_word:
        raise UsageError(f"Spans have two classes, outside and inside, but --label_names or tags give {len(names)}.")
    rows = token_rows(texts, _encode, tokenizer, names=names, by_word=by_word, **options)
    return drop_rows(rows, rows["ranges"].lengths() == 0, "dropped with no token to label")


def _encode(
    batch: Columns, counts: Counter[str], tokenizer: Any, *, names: list[str], by_word: bool, **options: Any
) -> Columns:
    options |= {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    texts = within_reach(batch["text"], options["max_length"])
    encoded = encode_texts({"text": texts}, counts, tokenizer, **options)
    columns: dict[str, list[Any]] = {"input_ids": encoded["input_ids"], "labels": [], "ranges": []}
    for row, text in enumerate(texts):
        marks, labels, ranges = json.loads(batch["marks"][row]), [], []
        for token in _token_ranges(text, encoded["offset_mapping"][row], encoded["special_tokens_mask"][row]):
            met = [mark for mark in marks if token and mark[0] < token[1] and token[0] < mark[1]]
            if token is None or (by_word and not met):
                labels.append(IGNORE)
            elif by_word:  # a word's first token speaks for it
                marks.remove(met[0])
                labels.append(class_number(met[0][2], names, "the data", any_case=True))
                ranges += met[0][:2]
            else:
                labels.append(int(bool(met)))
                ranges += token
        columns["labels"].append(labels)
        columns["ranges"].append(ranges)
    return columns
