"""Load a model's weights: whole, with room for added tokens, and with a classifier's head in the wanted order."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn

from rawloop.errors import UsageError, say

TOKEN_SETTINGS = ("pad_token_id", "bos_token_id", "eos_token_id")


@contextmanager
def without_load_report() -> Iterator[None]:
    """transformers prints a long table about new weights, which are the normal case here."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@torch.no_grad()
def redraw_new_weights(model: Any, stored: torch.dtype) -> None:
    """Give a model that is stored in 16 bits the same new head and new rows, whichever type it was loaded in."""
    weights = dict(model.named_parameters())
    for weight in (weights[name] for name in model.new_tensors if name in weights and weights[name].ndim == 2):
        weight.copy_((torch.randn(weight.shape) * getattr(model.config, "initializer_range", 0.02)).to(stored))
    if hasattr(model, "vocabulary_growth"):
        known = model.vocabulary_growth[0]
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.weight[known:] = layer.weight[:known].mean(0, dtype=torch.float32).to(stored)


def ask_for_vocabulary(config: Any, tokenizer: Any, largest: int) -> None:
    """Note in the config that the embeddings must grow, if `largest` or a framing token is one that was added.

    Tokens that nothing uses are no reason: some tokenizers come with more than their model has.
    """
    largest = max([largest, *(token for name in TOKEN_SETTINGS if (token := getattr(tokenizer, name)) is not None)])
    if largest >= len(tokenizer) and largest >= config.get_text_config().vocab_size:
        raise UsageError(f"The data holds token {largest}, beyond the model's vocabulary. Is the tokenizer its own?")
    if largest >= config.get_text_config().vocab_size:
        config.wanted_vocab_size = len(tokenizer)


def grow_embeddings(model: Any, size: int) -> None:
    """Give the model rows for added tokens. They start near the mean of the others, so no prediction changes much."""
    before = len(model.get_input_embeddings().weight)
    if size > before:
        with without_load_report():
            model.resize_token_embeddings(size)
        model.vocabulary_growth = before, size  # lets a checkpoint that 0.1 saved without those rows still load
        say(
            f"The tokenizer has {size - before:,} added token(s): the embeddings grow from {before:,} to {size:,} rows."
        )


def config_to_load(config: Any, stored_classes: dict[int, str] | None) -> Any:
    """Return a config that fits the stored weights. `adapt_to_config` then makes the model what `config` says."""
    stored = copy.deepcopy(config)
    vars(stored).pop("wanted_vocab_size", None)
    text = stored.get_text_config()
    if hasattr(config, "wanted_vocab_size") and (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
        stored.pad_token_id = text.pad_token_id = None
    if stored_classes:
        stored.id2label, stored.label2id = stored_classes, {name: at for at, name in stored_classes.items()}
    return stored


def adapt_to_config(model: Any, config: Any) -> None:
    if hasattr(config, "wanted_vocab_size"):
        grow_embeddings(model, config.wanted_vocab_size)
        pad = getattr(config.get_text_config(), "pad_token_id", None)
        model.config.pad_token_id = model.config.get_text_config().pad_token_id = pad
    if model.config.id2label != config.id2label:
        _reorder_head(model, [name for _, name in sorted(config.id2label.items())])


def shares_a_class(stored: dict[int, str], wanted: dict[int, str]) -> bool:
    return bool({name.casefold() for name in stored.values()} & {name.casefold() for name in wanted.values()})


@torch.no_grad()
def _reorder_head(model: Any, names: list[str]) -> None:
    """Each class keeps the row that was trained for its name. A class that the model did not know gets a new one."""
    known = [name for _, name in sorted(model.config.id2label.items())]
    rows = {name.casefold(): at for at, name in enumerate(known)} | {name: at for at, name in enumerate(known)}
    layer = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    if layer.out_features != len(known):
        raise UsageError(f"Cannot find the head of {type(model).__name__}. Give --label_names {','.join(known)}.")
    found = [rows.get(name, rows.get(name.casefold())) for name in names]
    for kind, old in list(layer.named_parameters()):
        fresh = torch.randn(len(names), *old.shape[1:]).to(old) * (0.02 if old.ndim > 1 else 0)
        setattr(
            layer,
            kind,
            nn.Parameter(torch.stack([fresh[at] if row is None else old[row] for at, row in enumerate(found)])),
        )
    layer.out_features = model.num_labels = len(names)
    model.config.id2label, model.config.label2id = dict(enumerate(names)), {name: at for at, name in enumerate(names)}
    new = [name for name, row in zip(names, found, strict=True) if row is None]
    say(
        "The model's head is kept, matched by name"
        + (f"; {', '.join(new)} start(s) from random values." if new else ".")
    )
