"""LoRA through PEFT: choose what gets an adapter and what is trained whole, and put the adapters into a model."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rawloop.errors import UsageError
from rawloop.models.adapter_folders import attach, stored_config
from rawloop.models.identity import describe_model
from rawloop.models.loading import absent_from_base

TASK_TYPES = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS"}


def lora_config(
    model: Any,
    folder: Path | None,
    *,
    revision: str | None = None,
    targets: Sequence[str] = (),
    whole: Sequence[str] = (),
    **options: Any,
) -> Any:
    """Return the `LoraConfig` of the adapter in `folder`, or else a new one with these `options`.

    By default every linear layer that is not frozen is one of the `targets`. Besides the modules named in `whole`, all
    that the base has no values for is trained whole: a new head, and the rows of added tokens.
    """
    from peft import LoraConfig

    names = [name for name, _ in model.named_modules()]
    for flag, given in (("lora_target_modules", targets), ("lora_modules_to_save", whole)):
        for wanted in set(given) - {"all-linear"}:  # PEFT would pass over a misspelt one among several
            if not any(f".{name}".endswith(f".{wanted}") for name in names):
                leaves = {name.rpartition(".")[2] for name, part in model.named_modules() if hasattr(part, "weight")}
                raise UsageError(f"--{flag}: the model has no {wanted}. It has {', '.join(sorted(leaves))}.")
    if folder:
        config = stored_config(folder)
    else:
        targets = [name for name in targets if name != "all-linear"]
        frozen = [name for name, layer in model.named_modules() if is_linear(layer) and not layer.weight.requires_grad]
        config = LoraConfig(target_modules=targets or "all-linear", exclude_modules=frozen or None, **options)

    new_tensors, new_rows = absent_from_base(model, config.revision if folder else revision)
    kind = type(model).__name__
    config.task_type = next((task for ending, task in TASK_TYPES.items() if kind.endswith(ending)), None)
    new = {name.rpartition(".")[0] for name in new_tensors}
    if config.task_type:
        heads = {name for name, part in model.named_children() if part is not model.base_model and [*part.parameters()]}
        new = heads | {name for name in new if name.partition(".")[0] not in heads}
    elif hasattr(model, "can_generate") and model.can_generate():
        config.task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config.modules_to_save = sorted({*(config.modules_to_save or ()), *whole, *new}) or None
    _train_new_tokens(model, config, new_rows)
    return config


def _train_new_tokens(model: Any, config: Any, new_rows: Sequence[int]) -> None:
    if not hasattr(model, "get_input_embeddings"):
        return
    layers = {model.get_input_embeddings(), model.get_output_embeddings()} - {None}
    names = [name for name, layer in model.named_modules() if layer in layers]
    is_tied = len({id(layer.weight) for layer in layers}) < len(layers)
    whole = [name for name in names if name.endswith(tuple(config.modules_to_save or ()))]
    if whole and is_tied:
        config.ensure_weight_tying = True
    elif new_rows:
        if config.trainable_token_indices is None:
            rows = [*new_rows]
            config.trainable_token_indices = rows if is_tied else {name: rows for name in names if name not in whole}
        elif not set(new_rows) <= set(_token_rows(config)):
            raise UsageError(
                "This adapter has new tokens already, and cannot take more. Name the merged model instead."
            )


def _token_rows(config: Any) -> list[int]:
    indices = config.trainable_token_indices
    return [row for rows in indices.values() for row in rows] if isinstance(indices, dict) else indices


def add_adapters(model: Any, config: Any, folder: Path | None, *, revision: str | None, seed: int) -> None:
    """Freeze the model, and put new adapters into it in place, or those in `folder`. The model keeps its class."""
    from peft import get_peft_model
    from peft.tuners.lora import LoraLayer

    name = getattr(getattr(model, "config", None), "_name_or_path", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to|Model has `tie_word_embeddings")
        if folder:
            attach(model, config, folder)
            return
        try:
            get_peft_model(model, config)
        except (ValueError, TypeError) as error:
            raise UsageError(f"--lora_target_modules or --lora_modules_to_save: {error}") from None
    if name:  # so that the adapter finds this very base again, from any folder
        is_folder = os.path.exists(name)
        model.peft_config["default"].base_model_name_or_path = os.path.abspath(name) if is_folder else name
        model.peft_config["default"].revision = None if is_folder else describe_model(name, revision).get("commit")
    # PEFT rounds new adapters to the base's type. Drawn again, they do not depend on how the base was loaded.
    torch.manual_seed(seed)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.reset_lora_parameters("default", True)


def is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"
