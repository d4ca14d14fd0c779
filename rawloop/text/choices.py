"""Multiple choice for a language model: train on the right answer, and evaluate by ranking all of them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from rawloop.data.cache import Columns, Ragged, Rows, cached_rows
from rawloop.data.columns import Column
from rawloop.data.fields import fields_of
from rawloop.data.mixing import MixedRows, join, sources_of
from rawloop.data.prepare import as_list, as_text, converted_rows
from rawloop.data.records import Source
from rawloop.data.templates import fill, template_fields
from rawloop.errors import UsageError
from rawloop.packing import IGNORE, Packed, pack_continuations
from rawloop.run.flags import refuse_unused
from rawloop.run.settings import flag
from rawloop.run.tokenizer import early_tokenizer
from rawloop.text.chat.control import guard_beside, mended
from rawloop.text.chat.example import completing, from_json, to_json
from rawloop.text.classes import as_label
from rawloop.text.lm_data import LanguageDataFlags, language_datasets, language_encoding
from rawloop.text.lm_layouts import LayoutFlags, read_examples
from rawloop.text.tokenizing import tokenize


@dataclass
class ChoiceFlags(LayoutFlags):
    """The flags for multiple-choice rows."""

    question_format: str | None = flag(
        None, "Multiple choice: what precedes the answer. By default {prompt}.", fixed=True
    )
    question_replacements: tuple[str, ...] = flag((), "Edits to that text, each 'old=>new'.", fixed=True, commas=False)
    choice_formats: tuple[str, ...] = flag(
        (), "The answers in label order, such as '{choice1}'.", fixed=True, commas=False
    )
    choices_column: str | None = flag(None, "Or a column that lists them. By default choices.")
    label_column: str | None = flag(None, "The right answer: its number from 0, its text, or a list of right texts.")
    length_normalization: bool = flag(False, "Rank answers by likelihood per token, not in total.", fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.choice_formats:
            refuse_unused(self, "beside --choice_formats", "choices_column")
        if not all("=>" in edit for edit in self.question_replacements):
            raise UsageError("--question_replacements: write each as 'old=>new'.")

    def all_formats(self) -> list[str]:
        return [*super().all_formats(), self.question_format or "", *self.choice_formats]


def read_choices_or_examples(source: Source, args: ChoiceFlags) -> tuple[str, Rows]:
    """As `read_examples`. Multiple-choice rows get the right one as `example`, all `candidates`, and its `answer`."""
    if not (args.choice_formats or args.choices_column or "choices" in fields_of(source).anywhere):
        own = ChoiceFlags.__annotations__.keys() - {"length_normalization"}  # that one may be for another dataset
        refuse_unused(args, "without --choice_formats or --choices_column", *own)
        return read_examples(source, args)
    refuse_unused(args, "on multiple-choice rows", *LayoutFlags.__annotations__)
    if args.apply_chat_template:
        refuse_unused(args, "on multiple-choice rows", "apply_chat_template")
    question_format = args.question_format or "{prompt}"
    fields = [name for text in (question_format, *args.choice_formats) for name in template_fields(text)]
    columns = {f"{{{name}}}": Column("question_format", name) for name in fields}
    columns["label"] = Column("label_column", args.label_column, ("label", "answer"))
    if not args.choice_formats:
        columns["choices"] = Column("choices_column", args.choices_column, ("choices",))

    guard = None
    if (args.question_format or args.choice_formats) and args.control_strings != "tokens":
        guard = guard_beside("".join([question_format, *args.choice_formats]), early_tokenizer(args))
    protect = guard.protect if guard else str

    def convert(labels_are: str, record: dict[str, Any], where: str) -> dict[str, Any]:
        texts = {name: as_text(record[f"{{{name}}}"], name, where) for name in fields}
        texts = {name: protect(text) for name, text in texts.items()}
        question = fill(question_format, texts)
        for edit in args.question_replacements:
            old, new = edit.replace("\\n", "\n").split("=>", 1)
            question = question.replace(old, new)
        if args.choice_formats:
            choices = [fill(text, texts) for text in args.choice_formats]
        else:
            choices = [protect(as_text(one, "choice", where)) for one in as_list(record["choices"], "choices", where)]
        label = guard.protect(record["label"]) if guard else record["label"]
        choices, answer = _find_answer(label, choices, labels_are, where)
        # The space belongs to the answer's first token, as it does in running text.
        question, space = question.rstrip(" "), "" if question.endswith("\n") else " "
        candidates = [to_json(completing(question, space + choice)) for choice in choices]
        return {"example": json.dumps(candidates[answer]), "candidates": json.dumps(candidates), "answer": [answer]}

    # Where the choices are numbers, one row cannot show whether its label is a text or a position. The whole file can.
    key = ["choices", question_format, args.question_replacements, args.choice_formats, guard and guard.strings]
    for labels_are in ("texts", "positions"):
        with suppress(UsageError):
            return "choices", converted_rows(source, columns, partial(convert, labels_are), [key, labels_are])
    return "choices", converted_rows(source, columns, partial(convert, "either"), key)


def _find_answer(label: Any, choices: list[str], labels_are: str, where: str) -> tuple[list[str], int]:
    if isinstance(label, list) and label:  # several are right: the first is trained, and the others are not ranked
        right = [as_text(item, "answer", where) for item in label]
        choices = list(dict.fromkeys([*(choice for choice in choices if choice not in right[1:]), right[0]]))
        return choices, choices.index(right[0])
    text = as_label(label, where)
    number = {"false": "0", "true": "1"}.get(text, text)
    found = {choices.index(text)} if text in choices and labels_are != "positions" else set()
    if number.isdecimal() and int(number) < len(choices) and labels_are != "texts":
        found.add(int(number))
    if not found:
        raise UsageError(f"{where}: the label {text!r} is neither one of the {len(choices)} choices nor its number.")
    if len(found) > 1:
        raise UsageError(
            f"{where}: the label {text} may be a choice or a choice's number, and the file uses both ways."
        )
    return choices, found.pop()


def has_choices(rows: Rows | None) -> bool:
    """Whether these are multiple-choice rows."""
    return rows is not None and "candidates" in rows.columns


def with_choice_tokens(questions: Any, args: LanguageDataFlags, tokenizer: Any, config: Any) -> Any:
    """Return multiple-choice rows with the tokens of every answer, for `pack_choices`; other rows as they are."""
    if isinstance(questions, MixedRows) and has_choices(questions):
        sources, datasets = sources_of(questions), language_datasets(args)
        if others := [name for name, rows in sources.items() if not has_choices(rows)]:
            raise UsageError(f"datasets.{others[0]} cannot be scored beside multiple choice. Give it eval_fraction: 0.")
        return join({one: with_choice_tokens(sources[one], datasets[one].flags, tokenizer, config) for one in sources})
    if not has_choices(questions):
        return questions

    def produce(counts: Counter[str]) -> Iterator[Columns]:
        for listed in questions["candidates"]:
            yield {"example": [json.dumps(candidate) for candidate in json.loads(listed)]}

    examples = cached_rows(["candidates", questions.digest], produce)
    candidates = tokenize(("choices", examples), tokenizer, config, language_encoding(args, tokenizer, config))
    firsts = np.cumsum([0, *(len(json.loads(listed)) for listed in questions["candidates"])])
    # A question's candidates lie end to end in the cache, so these columns only see them with other offsets.
    tokens, labels = candidates["input_ids"], candidates["labels"]
    columns = {
        "choice_lengths": Ragged(tokens.lengths(), firsts),
        "choice_tokens": Ragged(tokens.values, tokens.offsets[firsts]),
        "choice_labels": Ragged(labels.values, labels.offsets[firsts]),
    }
    return replace(questions, columns=questions.columns | columns)


def pack_choices(questions: Rows, rows: Sequence[int]) -> Packed:
    """Return every answer to these questions as a row of its own, with the question computed once.

    Where a long question had to be cut differently for each answer, the answers share nothing.
    """
    prompts, answers, numbers = [], [], []
    for row in rows:
        ends = np.cumsum(questions["choice_lengths"][row])[:-1]
        tokens, labels = (np.split(questions[name][row], ends) for name in ("choice_tokens", "choice_labels"))
        starts = [1 + int((one[1:] != IGNORE).argmax()) for one in labels]
        parted = [(one[:start].tolist(), one[start:]) for one, start in zip(tokens, starts, strict=True)]
        for question, group in groupby(parted, itemgetter(0)):
            prompts.append(question)
            answers.append([answer for _, answer in group])
            numbers.append(row)
    return pack_continuations(prompts, answers, numbers)


def score(
    questions: Rows, sums: Sequence[float], counts: Sequence[int], *, per_token: bool
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and predictions, given each candidate's summed loss and number of targets."""
    predictions, right_rows, start = [], [], 0
    for listed, answer in zip(questions["candidates"], questions["answer"].scalars().tolist(), strict=True):
        candidates = [from_json(candidate).texts() for candidate in json.loads(listed)]
        losses = [sums[row] / (counts[row] if per_token else 1) for row in range(start, start + len(candidates))]
        texts = {"question": mended(candidates[0][0]), "choices": [mended(choice).strip() for _, choice in candidates]}
        right = {"targets": counts[start + answer], "loss": sums[start + answer] / counts[start + answer]}
        predictions.append(texts | {"losses": losses, "label": answer, "prediction": losses.index(min(losses))} | right)
        right_rows.append(start + answer)
        start += len(candidates)
    return {
        "eval_loss": sum(sums[row] for row in right_rows) / sum(counts[row] for row in right_rows),
        "eval_accuracy": sum(row["label"] == row["prediction"] for row in predictions) / len(predictions),
    }, predictions
