"""How a run ends: with its best weights, its predictions and its results."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from rawloop.checkpoint.folders import ADAPTER, EXPORT, RESULTS, best_checkpoint
from rawloop.checkpoint.loading import read_folder
from rawloop.checkpoint.writer import wait_for_save
from rawloop.distributed import on_rank_zero
from rawloop.errors import say
from rawloop.folders import write_atomically
from rawloop.run.card import add_metrics
from rawloop.run.lock import unlock_folder
from rawloop.run.log import Log, format_metrics, json_line
from rawloop.run.plan import Plan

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


def finish(plan: Plan, log: Log) -> None:
    """Close the log, and end the run with its last evaluation. Every rank must call it."""
    log.close()
    finish_run(plan, *log.latest)


def finish_run(plan: Plan, metrics: Mapping[str, float], predictions: Sequence[Mapping[str, Any]]) -> None:
    """Write the predictions, then the results, which mark the run as finished. Every rank must call it."""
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
