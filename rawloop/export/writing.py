"""Write a trained model, and its adapter if it has one, as folders that load without rawloop."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from rawloop.checkpoint import adapters
from rawloop.checkpoint.config_file import files_of
from rawloop.checkpoint.manifest import CARD
from rawloop.checkpoint.run_folder import ADAPTER, EXPORT
from rawloop.checkpoint.saving import fixed_tensors, modules_by_file
from rawloop.checkpoint.tensorfile import computed_later, gathered
from rawloop.checkpoint.weights import unwrap, weights_file, weights_to_store, write_config
from rawloop.checkpoint.writer import write_files
from rawloop.distributed import on_rank_zero
from rawloop.errors import say
from rawloop.export.base import find_base, respelt
from rawloop.export.base_files import copy_files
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

    def write(name: str, own: dict[str, Any], record: dict[str, Any], write_settings: Callable[[Path], None]) -> None:
        def write_small_files(staging: Path) -> None:
            write_settings(staging)
            if base.folder:
                is_whole = base.config is None or name == ADAPTER or base.unread is not None
                is_embedder = base.is_same_task or stock.base_model is stock
                copy_files(base.folder, staging, processor=is_whole, sentences=is_embedder)
            if tokenizer is not None:
                source = getattr(text_part(tokenizer), "name_or_path", None)
                write_tokenizer(tokenizer, staging, files_of(source, base.revision if source == base.name else None))
            drop_local_paths(staging)
            name_base_as_typed(staging, settings)
            card = card_text(stock, base.name, base.revision, settings, adapter=name == ADAPTER, recipe=recipe)
            card += loading_text(staging, stock, base.folder) + metrics_text(results)
            (staging / CARD).write_text(card, encoding="utf-8", errors="backslashreplace")

        layouts, fixed = own | files, fixed_tensors(modules)
        fixed |= {*(respelt(key, base.prefixes) for key in fixed), *(base.unread or ())}
        checked = {key for layout in layouts.values() for key in layout} - fixed
        shard_bytes = form["shard_bytes"] if name == EXPORT else None
        write_files(folder / name, layouts, manifest | record, write_small_files, checked, shard_bytes=shard_bytes)

    if adapters.has_adapter(model):
        own = adapters.adapter_files(model, base.places)
        is_prompt = any(config.is_prompt_learning for config in cast(Any, model).peft_config.values())
        if any(tensor.requires_grad for tensor in own.get(adapters.OTHER_WEIGHTS, {}).values()) and not is_prompt:
            say("The base was trained too, so the adapter alone would not work. Only the merged model is exported.")
        else:
            record = {"base": adapters.base_sample(model), "places": base.places}
            write(
                ADAPTER,
                own,
                record,
                partial(adapters.write_adapter_config, model, whole=base.config, places=base.places),
            )
            if is_prompt or not merge_adapter:
                return
        weights, changes = merged_weights(stock)
    weights = with_t5_head(stock, weights)
    weights = (converted := as_stored(stock, weights)) or weights
    if base.unread is not None:
        dtype = changes.get("dtype") or stock.dtype
        weights = {respelt(name, base.prefixes): tensor for name, tensor in weights.items()}
        weights = weights | {
            name: _at_least(dtype, tensor) for name, tensor in base.unread.items() if name not in weights
        }
        changes["whole"] = base.config
    if dtype := DTYPES.get(form["dtype"]):
        weights, changes["dtype"] = in_dtype(stock, weights, dtype), dtype
    wording = files_of(settings.get("config_name")) or base.folder
    record = {"export": form, "converted": bool(converted)}
    write(EXPORT, {weights_file(stock): weights}, record, partial(write_config, stock, base=wording, **changes))


def _at_least(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """A loader may take the type of a file's first tensor for all, and would then round the trained ones."""
    wide = torch.promote_types(tensor.dtype, dtype) if tensor.is_floating_point() else tensor.dtype
    return computed_later(tensor.shape, wide, partial(gathered, tensor))
