"""How a run ends: its export, its predictions and its results."""

import json
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from rawloop.checkpoint.loading import read_folder
from rawloop.checkpoint.manifest import read_manifest
from rawloop.checkpoint.run_folder import ADAPTER, EXPORT, RESULTS, best_checkpoint
from rawloop.checkpoint.writer import wait_for_save
from rawloop.distributed import on_rank_zero
from rawloop.errors import say
from rawloop.export.card import add_metrics
from rawloop.export.privacy import hashed_settings
from rawloop.export.writing import write_export
from rawloop.folders import write_atomically
from rawloop.run.flags import USUAL_EXPORT
from rawloop.run.lock import unlock_folder
from rawloop.run.log import Log, format_metrics, json_line
from rawloop.run.plan import Plan
from rawloop.run.released import newest_saved
from rawloop.run.settings import RECIPES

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
    script = Path(sys.argv[0]).name
    write = partial(
        write_export, model, tokenizer, beside=beside, recipe=script if (RECIPES / script).is_file() else None
    )
    if isinstance(plan, Plan):
        manifest = {"step": plan.total, "settings": hashed_settings(plan.settings)}
        write(plan.output_dir, plan.settings, manifest, plan.export, plan.results, merge_adapter=plan.merge_adapter)
    else:
        settings = (read_manifest(newest_saved(plan) or plan) or {}).get("settings") or {}
        write(plan, settings, {}, USUAL_EXPORT, {}, merge_adapter=True)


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
