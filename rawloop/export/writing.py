"""Write a trained model, and its adapter if it has one, as folders that load without rawloop."""

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import nn

from rawloop.checkpoint import adapters
from rawloop.checkpoint.config_file import files_of
from rawloop.checkpoint.manifest import CARD
from rawloop.checkpoint.run_folder import ADAPTER, EXPORT
from rawloop.checkpoint.saving import fixed_tensors, modules_by_file
from rawloop.checkpoint.weights import unwrap, weights_file, weights_to_store, write_config
from rawloop.checkpoint.writer import Files, write_files
from rawloop.distributed import on_rank_zero
from rawloop.errors import say
from rawloop.export.base import Base, find_base
from rawloop.export.card import card_text, loading_text, metrics_text
from rawloop.export.privacy import drop_local_paths, name_base_as_typed
from rawloop.export.stored_names import DTYPES, as_stored, in_dtype, with_t5_head
from rawloop.export.tokenizer_files import text_part, write_tokenizer
from rawloop.models.merging import merged_weights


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
    modules, model = modules_by_file(model, beside), unwrap(model)
    stock = adapters.stock_model(model) if adapters.has_adapter(model) else model
    base = on_rank_zero(lambda: find_base(stock, settings))
    files = {name: weights_to_store(module) for name, module in modules.items()}
    weights, changes = files.pop(weights_file(model)), dict[str, Any]()
    fixed = fixed_tensors(modules)
    fixed |= {*map(base.spelt, fixed), *(base.unread or ())}

    def write(name: str, own: Files, record: dict[str, Any], write_settings: Callable[[Path], None]) -> None:
        def write_small_files(staging: Path) -> None:
            write_settings(staging)
            _write_from_base(staging, base, tokenizer)
            name_base_as_typed(staging, settings)
            card = card_text(stock, base.name, base.revision, settings, adapter=name == ADAPTER, recipe=recipe)
            card += loading_text(staging, stock, base.folder) + metrics_text(results)
            (staging / CARD).write_text(card, encoding="utf-8", errors="backslashreplace")

        shard_bytes = form["shard_bytes"] if name == EXPORT else None
        write_files(
            folder / name, {**own, **files}, manifest | record, write_small_files, fixed, shard_bytes=shard_bytes
        )

    if adapters.has_adapter(model):
        own = adapters.adapter_files(model, base.places)
        is_prompt = any(config.is_prompt_learning for config in cast(Any, model).peft_config.values())
        if any(tensor.requires_grad for tensor in own.get(adapters.OTHER_WEIGHTS, {}).values()) and not is_prompt:
            say("The base was trained too, so the adapter alone would not work. Only the merged model is exported.")
        else:
            write_settings = partial(adapters.write_adapter_config, model, whole=base.whole, places=base.places)
            write(ADAPTER, own, {"base": adapters.base_sample(model), "places": base.places}, write_settings)
            if is_prompt or not merge_adapter:
                return
        weights, changes = merged_weights(stock)
    stored = as_stored(stock, weights := with_t5_head(stock, weights))
    record = {"export": form, "converted": stored is not weights}
    if base.unread is not None:
        stored = base.unread | {base.spelt(name): tensor for name, tensor in stored.items()}
        changes["whole"] = base.whole
    if dtype := DTYPES.get(form["dtype"]):
        stored, changes["dtype"] = in_dtype(stock, stored, dtype), dtype
    wording = files_of(settings.get("config_name")) or base.folder
    write(EXPORT, {weights_file(stock): stored}, record, partial(write_config, stock, base=wording, **changes))


def _write_from_base(folder: Path, base: Base, tokenizer: Any) -> None:
    for file in base.files:
        (copy := folder / file.relative_to(str(base.folder))).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    if tokenizer is not None:
        name = getattr(text_part(tokenizer), "name_or_path", None)
        write_tokenizer(tokenizer, folder, files_of(name, base.revision if name == base.name else None))
    drop_local_paths(folder)
