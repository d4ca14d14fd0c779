"""How a run ends: its export, its predictions and its results."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import nn

from rawloop.checkpoint import adapters
from rawloop.checkpoint.config_file import files_of
from rawloop.checkpoint.folders import ADAPTER, EXPORT, RESULTS, best_checkpoint
from rawloop.checkpoint.loading import read_folder
from rawloop.checkpoint.manifest import CARD, read_manifest
from rawloop.checkpoint.saving import write_folder
from rawloop.checkpoint.weights import unwrap, weights_file, weights_to_store, write_config
from rawloop.checkpoint.writer import wait_for_save
from rawloop.distributed import on_rank_zero
from rawloop.errors import say
from rawloop.folders import write_atomically
from rawloop.models.adapter_folders import adapter_at, base_of
from rawloop.models.identity import describe_model
from rawloop.models.merging import merged_weights
from rawloop.models.stored_names import DTYPES, as_stored, in_dtype, with_t5_head
from rawloop.models.tokenizer_files import text_part, write_tokenizer
from rawloop.run.card import add_metrics, card_text, metrics_text
from rawloop.run.flags import USUAL_EXPORT
from rawloop.run.lock import unlock_folder
from rawloop.run.log import Log, format_metrics, json_line
from rawloop.run.model_identity import CONTENTS
from rawloop.run.plan import Plan
from rawloop.run.privacy import drop_local_paths, hashed_settings, name_base_as_typed
from rawloop.run.released import newest_saved

STOPPED = 75  # EX_TEMPFAIL: the same command can be run again


def restore_best(plan: Plan, model: nn.Module, *, beside: Mapping[str, nn.Module] | None = None) -> bool:
    """Load the best checkpoint's weights, and return whether they differ from the last. Every rank must call it."""
    wait_for_save()
    best = on_rank_zero(lambda: best_checkpoint(plan.output_dir, plan.total))
    if best is None or best.name == f"checkpoint-{plan.total}":
        return False
    say(f"Taking the best weights, from {best}")
    read_folder(best, model, beside=beside)
    return True


def export_model(
    plan: Plan | Path, model: nn.Module, tokenizer: Any = None, *, beside: Mapping[str, nn.Module] | None = None
) -> None:
    """Write the weights, without optimizer state, to `model/` in a run's folder. Every rank must call it.

    A PEFT model's adapter goes to `adapter/`, and `model/` gets the base with that adapter merged in.
    """
    if isinstance(plan, Plan) and not plan.total:  # a run that only evaluates has nothing new to write
        return
    model = unwrap(model)
    if isinstance(plan, Plan):
        folder, settings, form, results = plan.output_dir, plan.settings, plan.export, plan.results
        manifest: dict[str, Any] = {"step": plan.total, "settings": hashed_settings(settings)}
    else:
        folder, manifest, form, results = plan, {}, USUAL_EXPORT, {}
        settings = (read_manifest(newest_saved(folder) or folder) or {}).get("settings") or {}
    stock = adapters.stock_model(model) if adapters.has_adapter(model) else model
    base, revision = _base(stock, settings)

    def write_extras(staging: Path, *, adapter: bool) -> None:
        if tokenizer is not None:
            name = getattr(text_part(tokenizer), "name_or_path", None)
            write_tokenizer(tokenizer, staging, files_of(name, revision if name == base else None))
        drop_local_paths(staging)
        name_base_as_typed(staging, settings)
        card = card_text(stock, base, revision, settings, adapter=adapter) + metrics_text(results)
        (staging / CARD).write_text(card, encoding="utf-8", errors="backslashreplace")

    weights, changes = weights_to_store(model), dict[str, Any]()
    if adapters.has_adapter(model):
        others = adapters.adapter_files(model).get(adapters.OTHER_WEIGHTS, {})
        is_prompt = any(config.is_prompt_learning for config in cast(Any, model).peft_config.values())
        if any(tensor.requires_grad for tensor in others.values()) and not is_prompt:
            say("The base was trained too, so the adapter alone would not work. Only the merged model is exported.")
        else:
            write_folder(folder / ADAPTER, manifest, model, beside=beside, extras=partial(write_extras, adapter=True))
            if is_prompt or (isinstance(plan, Plan) and not plan.merge_adapter):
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


def finish(plan: Plan, log: Log) -> None:
    """Close the log, and end the run with its last evaluation. Every rank must call it.

    The results are written last, because they mark the run as finished.
    """
    log.close()
    metrics, predictions = log.latest
    metrics = metrics or plan.results

    def write() -> None:
        if predictions:
            write_atomically(plan.output_dir / "predictions.jsonl", map(json_line, predictions))
        for name in (ADAPTER, EXPORT) if plan.total and metrics else ():
            add_metrics(plan.output_dir / name, metrics)
        write_atomically(plan.output_dir / RESULTS, json.dumps({"step": plan.total, **metrics}) + "\n")

    wait_for_save()
    on_rank_zero(write)
    unlock_folder(plan.output_dir)
    if metrics:
        say(f"Final: {format_metrics(metrics)}")
    for name in (ADAPTER, EXPORT):
        if plan.total and (plan.output_dir / name).exists():
            say(f"The {name} is in {plan.output_dir / name}")


def stop_run(plan: Plan, done: int, *, signalled: bool, log: Log | None = None) -> SystemExit:
    """Say where the run stopped, and return the exit to raise: an error status only if a signal asked for it.

    Every rank must call it.
    """
    if log:
        log.close()
    wait_for_save()
    say(f"Stopped after step {done} of {plan.total}, saved in {plan.output_dir}. Run it again to continue.")
    unlock_folder(plan.output_dir)
    return SystemExit(STOPPED if signalled else 0)
