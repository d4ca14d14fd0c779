"""Language-model examples to rows of `input_ids`, `labels` (-100 where untrained) and a count of `targets`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from rawloop.data.cache import BRANCHES, Ragged, Rows
from rawloop.data.fields import fields_of
from rawloop.data.mixing import MixedRows, map_sources
from rawloop.errors import UsageError
from rawloop.run.datasets import Dataset, datasets_of, each, mix_splits
from rawloop.run.flags import RecipeFlags, SampleFlags, refuse_unused
from rawloop.run.models import length_limit
from rawloop.run.settings import flag
from rawloop.run.tokenizer import config_and_tokenizer
from rawloop.samples import reviews
from rawloop.text.chat.encoding import Encoding
from rawloop.text.chat.flags import set_template
from rawloop.text.chat.recognition import chat_field
from rawloop.text.lm_layouts import LayoutFlags, read_examples
from rawloop.text.preview import preview as preview
from rawloop.text.row_fields import with_fields
from rawloop.text.tokenizing import Split, encoding_for, layouts_in, tokenize_both, training_texts

DEFAULT_MAX_LENGTH, DEFAULT_SCRATCH_MAX_LENGTH = 1024, 256
METRICS = ["eval_loss", "eval_perplexity"]  # the metrics that `score` gives


@dataclass
class LanguageDataFlags(LayoutFlags):
    """The flags that say how a language model reads its rows."""

    add_bos: bool | None = flag(None, "Start each row with BOS. By default as the tokenizer does.", fixed=True)
    add_eos: bool = flag(True, "End each text, completion or reply with EOS, so that the model stops.", fixed=True)
    truncate: Literal["end", "prompt", "start"] = flag(
        "end", "What a long row loses: its end, its prompt's end, or its start.", fixed=True
    )


def load_data(
    args: LanguageDataFlags,
    read: Callable[..., Split] = read_examples,
    sources: Any = None,
    *,
    numbers: Sequence[str] = (),
) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation rows (either may be None), the tokenizer and the model's config.

    Each field named in `numbers` is kept as a column of floats. `sources` replaces the two that the flags name.
    """
    read = partial(read, numbers=numbers) if numbers else read
    datasets = {"": Dataset(args, sources)} if sources else language_datasets(args)
    splits = each(partial(_read_splits, read), datasets)
    layouts = layouts_in(splits)
    config, tokenizer = config_and_tokenizer(args, training_texts(splits), decoder=True)
    if not (args.model_name_or_path or args.tokenizer_name) and "input_ids" in layouts:
        raise UsageError("Rows of input_ids need --model_name_or_path: a new tokenizer would not know their numbers.")
    if not layouts & {"prompt_completion", "messages"}:
        refuse_unused(args, "unless rows have a prompt and a completion, or are chats", "truncate")
    if layouts <= {"messages", "input_ids"}:
        refuse_unused(args, "on chats or input_ids", "add_bos", "add_eos")
    if "choices" not in layouts:
        refuse_unused(args, "without --choice_formats or --choices_column", "length_normalization")
    undecided = {name: pair for name, pair in splits.items() if datasets[name].flags.apply_chat_template is None}
    has_prompts = "prompt_completion" in layouts_in(undecided)
    set_template(args, tokenizer, config, has_chats="messages" in layouts, has_prompts=has_prompts)
    encodings = each(lambda dataset: language_encoding(dataset.flags, tokenizer, config), datasets)
    tokens = each(partial(tokenize_both, tokenizer, config), encodings, splits)
    train, valid = mix_splits(args, datasets, tokens)
    if valid and args.do_eval and isinstance(args, SampleFlags):
        valid = with_fields(valid, datasets)
    return train, valid, tokenizer, config


def language_encoding(args: LanguageDataFlags, tokenizer: Any, config: Any) -> Encoding:
    return encoding_for(
        args,
        tokenizer,
        config,
        max_length=longest_row(args, config),
        add_bos=args.add_bos,
        add_eos=args.add_eos,
        truncate=args.truncate,
        formats="".join(args.all_formats()),
        date=args.chat_date,
    )


def longest_row(args: RecipeFlags, config: Any) -> int:
    is_from_scratch = not (args.model_name_or_path or args.config_name)
    return length_limit(args, config, DEFAULT_SCRATCH_MAX_LENGTH if is_from_scratch else DEFAULT_MAX_LENGTH)


def language_datasets(args: LanguageDataFlags) -> dict[str, Dataset]:
    for_choices = ("question_format", "question_replacements", "choice_formats", "choices_column", "label_column")
    own = [*LayoutFlags.__annotations__, "apply_chat_template", *for_choices]
    return datasets_of(args, own, sample=reviews.prompts_and_completions)


def _read_splits(read: Callable[..., Split], dataset: Dataset) -> list[Split | None]:
    """Return the layout and the examples of a dataset's two sources."""
    splits = [read(source, dataset.flags) if source else None for source in dataset.sources]
    are_unlike = {split[0] for split in splits if split} == {"messages", "prompt_completion"}
    if are_unlike and not any(chat_field(fields_of(source)) for source in dataset.sources if source):
        # Only one of two files of the same form has system texts, say. Both must be read alike.
        templated = replace(dataset.flags, apply_chat_template=True)
        return [read(source, templated) for source in dataset.sources]
    return splits


def load_rows(data_path: str | None, model_name_or_path: str | None, **settings: Any) -> tuple[Rows, Any, Any]:
    """Return all the rows of a file, the tokenizer and the config. `settings` are any other `LanguageDataFlags`.

    Given no file it takes the embedded sample, and given no model it fits a tokenizer and a small config to the rows.
    """
    flags = LanguageDataFlags(data_path=data_path, model_name_or_path=model_name_or_path, eval_fraction=0, **settings)
    rows, _, tokenizer, config = load_data(flags)
    return rows, tokenizer, config


def train_on_everything(rows: Rows) -> Rows:
    """Make every token a target, the prompt's too."""
    if isinstance(rows, MixedRows):
        return map_sources(train_on_everything, rows)
    branches = rows[BRANCHES].lengths() // 2 if BRANCHES in rows.columns else 0  # their first tokens are no targets
    targets = Ragged(rows["input_ids"].lengths() - 1 - branches, np.arange(len(rows) + 1))
    return replace(rows, columns=rows.columns | {"labels": rows["input_ids"], "targets": targets})


def score(sums: list[float], counts: list[int]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and each row's own loss, given each row's summed loss and number of targets."""
    metrics, predictions = means_per_target(["eval_loss"], [[loss] for loss in sums], counts)
    loss = metrics["eval_loss"]
    return metrics | {"eval_perplexity": math.inf if loss > 700 else math.exp(loss)}, predictions


def means_per_target(
    names: Sequence[str], sums: list[list[float]], counts: list[int]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the named metrics and each row's own, given each row's sum of each and its number of targets."""
    metrics = {name: sum(row[at] for row in sums) / sum(counts) for at, name in enumerate(names)}
    predictions = []
    for row, count in enumerate(counts):
        means = {name.removeprefix("eval_"): total / count for name, total in zip(names, sums[row], strict=True)}
        predictions.append({"row": row, "targets": count, **means})
    return metrics, predictions
