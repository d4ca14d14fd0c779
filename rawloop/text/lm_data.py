"""Language-model examples to rows of `input_ids`, `labels` (-100 where untrained) and a count of `targets`."""

import copy
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np

from rawloop.data.cache import BRANCHES, Ragged, Rows, short_hash
from rawloop.data.fields import fields_of
from rawloop.data.mixing import MixedRows, for_each_source, map_sources
from rawloop.data.prepare import drop_rows, spread, spread_numbers, token_rows
from rawloop.errors import UsageError, say
from rawloop.loss import IGNORE
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.run.flags import RecipeFlags, refuse_unused
from rawloop.run.mixing import Dataset, datasets_of, each, leading, mix_splits
from rawloop.run.models import length_limit
from rawloop.run.settings import flag
from rawloop.run.tokenizer import config_and_tokenizer
from rawloop.samples import reviews
from rawloop.text.chat.encoding import encode_chats, encode_rows, encode_stream
from rawloop.text.chat.flags import stops_of
from rawloop.text.chat.forms import chat_field
from rawloop.text.chat.template import DEFAULT_DATE
from rawloop.text.lm_layouts import LayoutFlags, read_examples

DEFAULT_MAX_LENGTH, DEFAULT_SCRATCH_MAX_LENGTH = 1024, 256
METRICS = ["eval_loss", "eval_perplexity"]  # the metrics that `score` gives


@dataclass
class LanguageDataFlags(LayoutFlags, RecipeFlags):
    """The flags that say how a language model reads its rows."""

    add_bos: bool | None = flag(None, "Start each row with BOS. By default as the tokenizer does.", fixed=True)
    add_eos: bool = flag(True, "End each text, completion or reply with EOS, so that the model stops.", fixed=True)
    truncate: Literal["end", "prompt", "start"] = flag(
        "end", "What a long row loses: its end, its prompt's end, or its start.", fixed=True
    )

    def tokenizing(self, config: Any) -> dict[str, Any]:
        """Return the arguments of `tokenize` that the flags settle."""
        formats = (getattr(self, f"{name}_format", None) or "" for name in ("text", "prompt", "completion", "question"))
        return {
            "max_length": length_limit(self, config, usual_length(self.model_name_or_path or self.config_name)),
            "control": self.control_strings,
            "formats": "".join([*formats, *getattr(self, "choice_formats", ())]),
            "date": self.chat_date,
            "add_bos": self.add_bos,
            "add_eos": self.add_eos,
        }


def usual_length(model_name: str | None) -> int:
    return DEFAULT_MAX_LENGTH if model_name else DEFAULT_SCRATCH_MAX_LENGTH


def load_data(
    args: LanguageDataFlags,
    read: Callable[..., tuple[str, Rows]] = read_examples,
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
    layouts = {split[0] for pair in splits.values() for split in pair if split}
    texts = chain.from_iterable(_texts(examples) for _, examples in leading(splits))
    config, tokenizer = config_and_tokenizer(args, texts, decoder=True)
    if not (args.model_name_or_path or args.tokenizer_name) and "input_ids" in layouts:
        raise UsageError("Rows of input_ids need --model_name_or_path: a new tokenizer would not know their numbers.")
    if not layouts & {"prompt_completion", "messages"}:
        refuse_unused(args, "unless rows have a prompt and a completion, or are chats", "truncate")
    if layouts <= {"messages", "input_ids"}:
        refuse_unused(args, "on chats or input_ids", "add_bos", "add_eos")
    if "choices" not in layouts:
        refuse_unused(args, "without --choice_formats or --choices_column", "length_normalization")
    undecided = [pair for name, pair in splits.items() if datasets[name].flags.apply_chat_template is None]
    has_prompts = any(split and split[0] == "prompt_completion" for pair in undecided for split in pair)
    args.set_template(tokenizer, config, has_chats="messages" in layouts, has_prompts=has_prompts)

    def with_tokens(dataset: Dataset, pair: list[Any]) -> list[Any]:
        options: dict[str, Any] = dataset.flags.tokenizing(config) | {"truncate": args.truncate}
        return [split and tokenize(split[0], split[1], tokenizer, config, **options) for split in pair]

    return *mix_splits(args, datasets, each(with_tokens, datasets, splits)), tokenizer, config


def language_datasets(args: LanguageDataFlags) -> dict[str, Dataset]:
    for_choices = ("question_format", "question_replacements", "choice_formats", "choices_column", "label_column")
    own = [*LayoutFlags.__annotations__, "apply_chat_template", *for_choices]
    return datasets_of(args, own, sample=reviews.prompts_and_completions)


def _read_splits(read: Callable[..., tuple[str, Rows]], dataset: Dataset) -> list[tuple[str, Rows] | None]:
    """Return the layout and the examples of a dataset's two sources."""
    splits = [read(source, dataset.flags) if source else None for source in dataset.sources]
    are_unlike = {split[0] for split in splits if split} == {"messages", "prompt_completion"}
    if are_unlike and not any(chat_field(fields_of(source)) for source in dataset.sources if source):
        # Only one of two files of the same form has system texts, say. Both must be read alike.
        (templated := copy.copy(dataset.flags)).apply_chat_template = True
        return [read(source, templated) for source in dataset.sources]
    return splits


def load_rows(data_path: str | None, model_name_or_path: str | None, **settings: Any) -> tuple[Rows, Any, Any]:
    """Return all the rows of a file, the tokenizer and the config. `settings` are any other `LanguageDataFlags`.

    Given no file it takes the embedded sample, and given no model it fits a tokenizer and a small config to the rows.
    """
    flags = LanguageDataFlags(data_path=data_path, model_name_or_path=model_name_or_path, eval_fraction=0, **settings)
    rows, _, tokenizer, config = load_data(flags)
    return rows, tokenizer, config


def tokenize(
    layout: str,
    examples: Rows,
    tokenizer: Any,
    config: Any,
    *,
    max_length: int,
    control: str,
    formats: str = "",
    date: str = DEFAULT_DATE,
    add_bos: bool | None = None,
    add_eos: bool = True,
    truncate: str = "end",
) -> Rows:
    """Return the rows that have something to train, with any other columns of `examples` kept."""
    first_token = tokenizer("a")["input_ids"][:1]
    add_bos = first_token == [tokenizer.bos_token_id] if add_bos is None else add_bos
    if (add_bos and tokenizer.bos_token_id is None) or (add_eos and tokenizer.eos_token_id is None):
        raise UsageError("--model_name_or_path: its tokenizer has no BOS or EOS to add. Is it a language model's?")
    bos, eos = [tokenizer.bos_token_id] * add_bos, [tokenizer.eos_token_id] * add_eos
    framing: dict[str, Any] = {"bos": bos, "eos": eos, "stops": stops_of(config)}
    framing |= {"as_text": control == "text", "formats": formats}
    if layout == "blocks":
        rows = _blocks(token_rows(examples, encode_stream, tokenizer, **framing), max_length)
    elif layout == "messages":
        options = {"template": str(tokenizer.chat_template), "date": date, "control": control, "truncate": truncate}
        rows = token_rows(examples, encode_chats, tokenizer, max_length=max_length, **options)
    else:
        rows = token_rows(
            examples, encode_rows, tokenizer, layout=layout, max_length=max_length, truncate=truncate, **framing
        )
    largest = max(int(rows[name].values.max(initial=0)) for name in ("input_ids", "labels"))
    ask_for_vocabulary(config, tokenizer, largest)
    return drop_rows(rows, rows["targets"].scalars() == 0, f"dropped with nothing to train within {max_length} tokens")


def train_on_everything(rows: Rows) -> Rows:
    """Make every token a target, the prompt's too."""
    if isinstance(rows, MixedRows):
        return map_sources(train_on_everything, rows)
    branches = rows[BRANCHES].lengths() // 2 if BRANCHES in rows.columns else 0  # nothing predicts the start of one
    targets = Ragged(rows["input_ids"].lengths() - 1 - branches, np.arange(len(rows) + 1))
    return replace(rows, columns=rows.columns | {"labels": rows["input_ids"], "targets": targets})


def score(sums: list[float], counts: list[int]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and each row's own loss, given each row's summed loss and number of targets."""
    loss = sum(sums) / sum(counts)
    predictions = [{"row": row, "targets": count, "loss": sums[row] / count} for row, count in enumerate(counts)]
    return {"eval_loss": loss, "eval_perplexity": math.inf if loss > 700 else math.exp(loss)}, predictions


@for_each_source
def preview(data: Rows, tokenizer: Any) -> None:
    """Print a few rows as the model will see them, with the trained tokens marked."""
    shown = spread(data, 5)
    for row, (tokens, labels) in enumerate(zip(shown["input_ids"], shown["labels"], strict=True)):
        trained = np.append(False, labels[1:] != IGNORE)
        text = marked(tokens, trained, shown[BRANCHES][row] if BRANCHES in shown else [], tokenizer)
        say(f"\n{len(tokens)} tokens, {trained.sum()} [[trained]]:\n{text}")
    say(f"\n{data.summary()}; {data['targets'].scalars().sum():,} trained tokens")


def marked(tokens: np.ndarray, trained: np.ndarray, branches: Any, tokenizer: Any) -> str:
    """Return the tokens' text, with those that are trained in double brackets."""
    forks = dict(np.reshape(branches, (-1, 2)).tolist())
    text, starts = "", sorted({0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), *forks})
    for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
        # Decoded alone, a run would lose the space before its first word.
        before, with_it = (tokenizer.decode(tokens[max(start - 1, 0) : end].tolist()) for end in (start, stop))
        run = with_it[len(before) :]
        if not with_it.startswith(before):  # a character is split between the two
            run = tokenizer.decode(tokens[start:stop].tolist())
        if start in forks:
            text += f"\n(what follows goes on from position {forks[start]}, and does not see the rest)\n"
        text += f"[[{run}]]" if trained[start] else run
    return text


def _texts(examples: Rows) -> Iterator[str]:
    for row in spread_numbers(examples, 100_000):
        parts = json.loads(examples["example"][row])
        for part in parts["messages"] if isinstance(parts, dict) else parts:
            yield str(part["content"] if isinstance(part, dict) else part[0])


def _blocks(documents: Rows, size: int) -> Rows:
    """See the documents, which lie end to end in the cache, as rows of `size` tokens. Nothing is copied."""
    stream = documents["input_ids"].values
    offsets = np.append(np.arange(0, len(stream) - 1, size), len(stream) - (len(stream) % size == 1))
    if len(offsets) < 2:
        raise UsageError("The text has fewer than two tokens, so there is nothing to train.")
    blocks, targets = Ragged(stream, offsets), Ragged(np.diff(offsets) - 1, np.arange(len(offsets)))
    columns = {"input_ids": blocks, "labels": blocks, "targets": targets}
    return Rows(columns, short_hash([documents.digest, size]), documents.counts)
