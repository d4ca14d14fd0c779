"""Make stored weights fit a run: room for added tokens, and a classifier's head in the wanted order."""

import copy
from typing import Any

import torch
from torch import nn

from rawloop.checkpoint.config_file import quietly
from rawloop.errors import UsageError, say

TOKEN_SETTINGS = ("pad_token_id", "bos_token_id", "eos_token_id")


@torch.no_grad()
def redraw_new_weights(model: Any, new: list[str], known_tokens: int, stored: torch.dtype) -> None:
    """Give a model that is stored in 16 bits the same new head and new rows, whichever type it was loaded in."""
    weights = dict(model.named_parameters())
    for weight in (weights[name] for name in new if name in weights and weights[name].ndim == 2):
        weight.copy_((torch.randn(weight.shape) * getattr(model.config, "initializer_range", 0.02)).to(stored))
    if known_tokens < vocabulary_of(model.config):
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.weight[known_tokens:] = layer.weight[:known_tokens].mean(0, dtype=torch.float32).to(stored)


def vocabulary_of(config: Any) -> int:
    return getattr(config.get_text_config(), "vocab_size", 0)


def ask_for_vocabulary(config: Any, tokenizer: Any, largest: int) -> None:
    """Enlarge the config's vocabulary, and so the model's, if `largest` or a framing token is one that was added.

    Tokens that nothing uses are no reason: some tokenizers come with more than their model has.
    """
    largest = max([largest, *(token for name in TOKEN_SETTINGS if (token := getattr(tokenizer, name)) is not None)])
    if largest >= len(tokenizer) and largest >= config.get_text_config().vocab_size:
        raise UsageError(f"The data holds token {largest}, beyond the model's vocabulary. Is the tokenizer its own?")
    if largest >= config.get_text_config().vocab_size:
        config.get_text_config().vocab_size = len(tokenizer)


def grow_embeddings(model: Any, size: int) -> None:
    """Give the model rows for added tokens. They start near the mean of the others, so no prediction changes much."""
    before = len(model.get_input_embeddings().weight)
    if size > before:
        with quietly():
            model.resize_token_embeddings(size)
        say(
            f"The tokenizer has {size - before:,} added token(s): the embeddings grow from {before:,} to {size:,} rows."
        )


def config_to_load(wanted: Any, stored: Any, stored_classes: dict[int, str] | None) -> Any:
    """Return the `wanted` config, cut down to the `stored` weights. `adapt_to_config` then makes up the difference."""
    config = copy.deepcopy(wanted)
    if vocabulary_of(config) > vocabulary_of(stored):
        text = config.get_text_config()
        text.vocab_size = vocabulary_of(stored)
        if (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
            config.pad_token_id = text.pad_token_id = None
    if packing := getattr(stored, "quantization_config", None):  # a model that was unpacked no longer has it
        has_no_backward = packing.get("quant_method") == "mxfp4"
        config.quantization_config = packing | ({"dequantize": True} if has_no_backward else {})
    if stored_classes:
        config.id2label, config.label2id = stored_classes, {name: at for at, name in stored_classes.items()}
    return config


def adapt_to_config(model: Any, config: Any) -> None:
    if vocabulary_of(config) > vocabulary_of(model.config):
        grow_embeddings(model, vocabulary_of(config))
        pad = getattr(config.get_text_config(), "pad_token_id", None)
        model.config.pad_token_id = model.config.get_text_config().pad_token_id = pad
    if model.config.id2label != config.id2label:
        _reorder_head(model, [name for _, name in sorted(config.id2label.items())])


def classes_to_match(stored: dict[int, str], wanted: dict[int, str], may_be_new: bool) -> dict[int, str] | None:
    """Return the stored classes if the head's rows go by name, or None if it is kept by position or is all new.

    Position counts only where names say nothing else: `bad, good` need not be in the order of `POSITIVE, NEGATIVE`.
    """
    known = {name.casefold() for name in stored.values()}
    unknown = [name for name in wanted.values() if name.casefold() not in known]
    if stored[0] == "LABEL_0" or (len(unknown) == len(wanted) != len(stored)):
        return None
    if len(unknown) == len(wanted) and all(name == str(at) for at, name in wanted.items()):
        say(f"The classes are numbers, so they are the model's own: {', '.join(stored[at] for at in sorted(stored))}")
        return None
    if unknown and not may_be_new:
        raise UsageError(
            f"--model_name_or_path has not learnt the class {unknown[0]}, so it cannot be evaluated on it. Label the "
            f"rows with its own classes or their numbers: {', '.join(stored[at] for at in sorted(stored))}."
        )
    return stored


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
        values = [fresh[at] if row is None else old[row] for at, row in enumerate(found)]
        setattr(layer, kind, nn.Parameter(torch.stack(values)))
    layer.out_features = model.num_labels = len(names)
    model.config.id2label, model.config.label2id = dict(enumerate(names)), {name: at for at, name in enumerate(names)}
    new = [name for name, row in zip(names, found, strict=True) if row is None]
    ending = f"; {', '.join(new)} start(s) from random values." if new else "."
    say(f"The model's head is kept, matched by name{ending}")
