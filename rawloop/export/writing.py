"""Write a trained model, and its adapter if it has one, as folders that load without rawloop."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import nn

from rawloop.checkpoint import adapters
from rawloop.checkpoint.config_file import files_of
from rawloop.checkpoint.manifest import CARD
from rawloop.checkpoint.run_folder import ADAPTER, EXPORT
from rawloop.checkpoint.saving import write_folder
from rawloop.checkpoint.weights import unwrap, weights_file, weights_to_store, write_config
from rawloop.errors import say
from rawloop.export.card import card_text, metrics_text
from rawloop.export.privacy import drop_local_paths, name_base_as_typed
from rawloop.export.stored_names import DTYPES, as_stored, in_dtype, with_t5_head
from rawloop.export.tokenizer_files import text_part, write_tokenizer
from rawloop.models.adapter_folders import adapter_at, base_of
from rawloop.models.fingerprint import describe_model
from rawloop.models.merging import merged_weights
from rawloop.models.named_models import CONTENTS


def write_export(
    model: nn.Module,
    tokenizer: Any,
    folder: Path,
    settings: Mapping[str, Any],
    manifest: dict[str, Any],
    form: Mapping[str, Any],
    results: Mapping[str, float],
    *,
    merge_adapter: bool,
    beside: Mapping[str, nn.Module] | None,
    recipe: str | None,
) -> None:
    """Write `model/` and `adapter/` into a run's folder. Every rank must call it."""
    model = unwrap(model)
    stock = adapters.stock_model(model) if adapters.has_adapter(model) else model
    base, revision = _base(stock, settings)

    def write_extras(staging: Path, *, adapter: bool) -> None:
        if tokenizer is not None:
            name = getattr(text_part(tokenizer), "name_or_path", None)
            write_tokenizer(tokenizer, staging, files_of(name, revision if name == base else None))
        drop_local_paths(staging)
        name_base_as_typed(staging, settings)
        card = card_text(stock, base, revision, settings, adapter=adapter, recipe=recipe) + metrics_text(results)
        (staging / CARD).write_text(card, encoding="utf-8", errors="backslashreplace")

    weights, changes = weights_to_store(model), dict[str, Any]()
    if adapters.has_adapter(model):
        others = adapters.adapter_files(model).get(adapters.OTHER_WEIGHTS, {})
        is_prompt = any(config.is_prompt_learning for config in cast(Any, model).peft_config.values())
        if any(tensor.requires_grad for tensor in others.values()) and not is_prompt:
            say("The base was trained too, so the adapter alone would not work. Only the merged model is exported.")
        else:
            write_folder(folder / ADAPTER, manifest, model, beside=beside, extras=partial(write_extras, adapter=True))
            if is_prompt or not merge_adapter:
                return
        weights, changes = merged_weights(stock)
    weights = with_t5_head(stock, weights)
    if converted := as_stored(stock, weights):
        weights, manifest["converted"] = converted, True
    if dtype := DTYPES.get(form["dtype"]):
        weights, changes["dtype"] = in_dtype(stock, weights, dtype), dtype

    def write_settings(staging: Path) -> None:
        write_config(stock, staging, base=files_of(settings.get("config_name")) or files_of(base, revision), **changes)

    write_folder(
        folder / EXPORT,
        manifest | {"export": form},
        stock,
        beside=beside,
        instead=(weights, write_settings),
        extras=partial(write_extras, adapter=False),
        splittable=(weights_file(stock),),
        shard_bytes=form["shard_bytes"],
    )


def _base(model: Any, settings: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """Return the name and the revision of the whole model that training began from.

    A local one has no revision, and one from scratch has neither.
    """
    flag = "pretrained_transformer_path" if settings.get("pretrained_transformer_path") else "model_name_or_path"
    name = settings.get(flag, getattr(getattr(model, "config", None), "_name_or_path", None))
    commit = settings.get(CONTENTS, {}).get(flag, {}).get("commit")
    if adapter := adapter_at(name):
        name, commit = base_of(adapter)
    if not name or Path(name).expanduser().exists():
        return name or None, None
    return name, commit or describe_model(name).get("commit")
