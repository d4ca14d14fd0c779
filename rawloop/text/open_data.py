"""From the flags to rows of tokens, for pairs and for prompts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column
from rawloop.run.mixing import Dataset, each, leading, mix_splits
from rawloop.run.tokenizer import config_and_tokenizer
from rawloop.text.chat import open_rows

OWN_FLAGS = ("prompt_column", "chosen_column", "rejected_column", "apply_chat_template")  # of each dataset
Splits = Mapping[str, Sequence[Rows | None]]


def read_splits(dataset: Dataset, answers: Sequence[Column], read: Callable[..., Rows]) -> list[Rows | None]:
    """Return `read(source, form, columns, is_chat=...)` for a dataset's two sources, which must be read alike."""
    flags, sources = dataset.flags, dataset.sources
    found = {at: open_rows.form_and_columns(one, flags.prompt_column, answers) for at, one in enumerate(sources) if one}
    is_chat = flags.makes_chats([form for form, _ in found.values()])
    return [read(one, *found[at], is_chat=is_chat) if one else None for at, one in enumerate(sources)]


def tokenizer_for(args: Any, splits: Splits) -> tuple[Any, Any, dict[str, Any]]:
    """Return the tokenizer, the model's config, and the options for `with_tokens` that the flags settle."""
    texts = chain.from_iterable(map(open_rows.texts_in, leading(splits)))
    config, tokenizer = config_and_tokenizer(args, texts, decoder=True)
    return tokenizer, config, args.encoding_options(tokenizer, config, is_chat=any(map(_is_chat, splits.values())))


def with_tokens(
    args: Any,
    datasets: Mapping[str, Dataset],
    splits: Splits,
    encode: Callable[..., Columns],
    tokenizer: Any,
    config: Any,
    **options: Any,
) -> tuple[Any, Any]:
    """As `open_rows.with_tokens`, for all datasets. The template is only for those that are chats."""

    def tokenize(pair: Sequence[Rows | None]) -> tuple[Any, Any]:
        own: dict[str, Any] = {"eval_fraction": 0, "template": options["template"] if _is_chat(pair) else None}
        return open_rows.with_tokens(pair, encode, tokenizer, config, **options | own)

    return mix_splits(args, datasets, each(tokenize, splits))


def _is_chat(pair: Sequence[Rows | None]) -> bool:
    return bool(next(filter(None, pair))["is_chat"][0][0])
