"""LoRA through PEFT: choose what gets an adapter and what is trained whole, and put the adapters into a model."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rawloop.errors import UsageError, say
from rawloop.models.adapter_folders import attach, stored_config
from rawloop.models.fingerprint import describe_model
from rawloop.models.loading import absent_from_base
from rawloop.models.lora_targets import choose_targets, is_named, refuse_unknown, unlearnt_stops

TASK_TYPES = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS"}
WHAT_IS_ADAPTED = (
    *("target_modules", "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern"),
    "trainable_token_indices",
)


def lora_config(
    model: Any,
    folder: Path | None,
    *,
    r: int,
    lora_alpha: Any,  # a float, though PEFT declares an int
    revision: str | None = None,
    targets: Sequence[str] = (),
    whole: Sequence[str] = (),
    resumed: Path | None = None,
    **options: Any,
) -> Any:
    """Return the `LoraConfig` of the adapter in `folder`, or else a new one with these `options`.

    By default every linear layer and every expert that is not frozen is one of the `targets`. Besides the modules named
    in `whole`, all that the base has not learnt is trained whole: a new head, and the rows of added tokens and of
    unused stop tokens. A run that continues the checkpoint `resumed` adapts what it did there.
    """
    from peft import LoraConfig

    refuse_unknown(model, whole, "lora_modules_to_save")
    config = stored_config(folder) if folder else LoraConfig(r=r, lora_alpha=lora_alpha, **options)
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
    if not folder:
        chosen = choose_targets(model, targets, whole=config.modules_to_save or (), r=r, alpha=lora_alpha)
        config = dataclasses.replace(config, **chosen)
    _train_token_rows(model, config, new_rows, [] if resumed else unlearnt_stops(model))
    if resumed:
        earlier = stored_config(resumed)
        for name in WHAT_IS_ADAPTED:
            setattr(config, name, getattr(earlier, name))
    return config


def _train_token_rows(model: Any, config: Any, new_rows: Sequence[int], stops: Sequence[int]) -> None:
    if not hasattr(model, "get_input_embeddings"):
        return
    layers = {model.get_input_embeddings(), model.get_output_embeddings()} - {None}
    names = [name for name, layer in model.named_modules() if layer in layers]
    is_tied = len({id(layer.weight) for layer in layers}) < len(layers)
    whole = [name for name in names if name.endswith(tuple(config.modules_to_save or ()))]
    # PEFT cannot train single rows of a layer that has an adapter, and the head's adapter can learn to stop.
    adapted = [name for name in names if is_named(name, [*(config.target_modules or ())])]
    if whole and is_tied:
        config.ensure_weight_tying = True
    elif config.trainable_token_indices is not None:
        if not set(new_rows) <= set(_token_rows(config)):
            raise UsageError(
                "This adapter has new tokens already, and cannot take more. Name the merged model instead."
            )
    elif rows := sorted({*new_rows, *([] if adapted and is_tied else stops)}):
        by_layer = {name: rows for name in names if name not in whole and (new_rows or name not in adapted)}
        config.trainable_token_indices = rows if is_tied else by_layer or None
        if config.trainable_token_indices and (unlearnt := sorted(set(rows) - set(new_rows))):
            say(f"The base has not learnt the stop token(s) {unlearnt}, so their embeddings are trained too.")


def _token_rows(config: Any) -> list[int]:
    indices = config.trainable_token_indices
    return [row for rows in indices.values() for row in rows] if isinstance(indices, dict) else indices


def add_adapters(model: Any, config: Any, folder: Path | None, *, revision: str | None, seed: int) -> None:
    """Freeze the model, and put new adapters into it in place, or those in `folder`. The model keeps its class."""
    from peft import get_peft_model
    from peft.tuners.lora import LoraLayer, ParamWrapper

    name = getattr(getattr(model, "config", None), "_name_or_path", None)
    # PEFT adds an expert's adapter to the weight, which leaves no input to drop, and it refuses a config that has both.
    dropout = 0.0
    if config.target_parameters:
        dropout, config.lora_dropout = config.lora_dropout, 0.0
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
            if dropout and not isinstance(layer, ParamWrapper):
                layer.lora_dropout["default"] = nn.Dropout(dropout)
