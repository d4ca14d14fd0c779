"""From each dataset's examples to a run's rows of tokens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rawloop.data.cache import Ragged, Rows, short_hash
from rawloop.data.prepare import drop_rows, spread_numbers, token_rows
from rawloop.errors import UsageError
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.run.datasets import leading
from rawloop.run.flags import RecipeFlags
from rawloop.text.chat.encoding import Encoding, encode
from rawloop.text.chat.example import loads
from rawloop.text.chat.flags import stops_of

Split = tuple[str, Rows]  # a layout, and rows that have the column `example`
Splits = Mapping[str, Sequence[Split | None]]  # for each dataset, what to train on and what to evaluate on


def texts_in(examples: Rows) -> Iterator[str]:
    """Yield texts to fit a new tokenizer to."""
    for row in spread_numbers(examples, 100_000):
        yield from loads(examples["example"][row]).texts()


def training_texts(splits: Splits) -> Iterator[str]:
    for _, examples in leading(splits):
        yield from texts_in(examples)


def layouts_in(splits: Splits) -> set[str]:
    return {split[0] for pair in splits.values() for split in pair if split}


def encoding_for(
    args: RecipeFlags, tokenizer: Any, config: Any, *, add_bos: bool | None = None, add_eos: bool = True, **options: Any
) -> Encoding:
    """Return the `Encoding` for this model, with its other fields from `options`. Set the chat template first."""
    if add_bos is None:
        add_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    if (add_bos and tokenizer.bos_token_id is None) or (add_eos and tokenizer.eos_token_id is None):
        raise UsageError("--model_name_or_path: its tokenizer has no BOS or EOS to add. Is it a language model's?")
    return Encoding(
        bos=[tokenizer.bos_token_id] if add_bos else [],
        eos=[tokenizer.eos_token_id] if add_eos else [],
        stops=stops_of(config),
        empty_prompt=[tokenizer.bos_token_id or tokenizer.eos_token_id],
        template=str(tokenizer.chat_template),
        control=args.control_strings,
        **options,
    )


def tokenize(split: Split, tokenizer: Any, config: Any, encoding: Encoding) -> Rows:
    """Return the examples with their tokens and any other columns that they have. Those of no use are dropped."""
    layout, examples = split
    rows, limit = token_rows(examples, encode, tokenizer, layout=layout, encoding=encoding), encoding.max_length
    if layout == "blocks":
        rows = _blocks(rows, limit)
    largest = max(int(rows[name].values.max(initial=0)) for name in ("input_ids", "labels") if name in rows.columns)
    ask_for_vocabulary(config, tokenizer, largest)
    if "targets" in rows.columns:
        return drop_rows(rows, rows["targets"].scalars() == 0, f"dropped with nothing to train within {limit} tokens")
    reason = "answers do not differ within" if "parts" in rows.columns else "frame and question do not fit in"
    return drop_rows(rows, rows["input_ids"].lengths() == 0, f"dropped because their {reason} {limit} tokens")


def tokenize_both(tokenizer: Any, config: Any, encoding: Encoding, pair: Sequence[Split | None]) -> list[Rows | None]:
    return [tokenize(split, tokenizer, config, encoding) if split else None for split in pair]


def _blocks(documents: Rows, size: int) -> Rows:
    """See the documents, which lie end to end in the cache, as rows of `size` tokens. Nothing is copied."""
    stream = documents["input_ids"].values
    end = len(stream) - 1 if len(stream) % size == 1 else len(stream)  # a block of one token has nothing to train
    offsets = np.append(np.arange(0, len(stream) - 1, size), end)
    if len(offsets) < 2:
        raise UsageError("The text has fewer than two tokens, so there is nothing to train.")
    blocks, targets = Ragged(stream, offsets), Ragged(np.diff(offsets) - 1, np.arange(len(offsets)))
    columns = {"input_ids": blocks, "labels": blocks, "targets": targets}
    return Rows(columns, short_hash([documents.digest, size]), documents.counts)
