"""How a run ends: its export, its predictions and results, and its exit status."""

import errno
import gc
import io
import json
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
from torch import nn

from rawloop import adapters
from rawloop.checkpoint import read_folder, write_folder
from rawloop.distributed import on_rank_zero
from rawloop.errors import UsageError, printable, say
from rawloop.folders import ADAPTER, EXPORT, RESULTS, best_checkpoint, write_atomically
from rawloop.run.lock import unlock_folder
from rawloop.run.log import format_metrics, json_line
from rawloop.run.merging import merged_weights
from rawloop.run.plan import Plan
from rawloop.run.stored_names import as_stored
from rawloop.weights import unwrap, weights_to_store, write_config
from rawloop.writer import abandon_writer, wait_for_writer

STOPPED = 75  # EX_TEMPFAIL: the same command can be run again
SECONDS_TO_LET_RANK_ZERO_SPEAK = 10


def restore_best(plan: Plan, model: nn.Module, *, beside: Mapping[str, nn.Module] | None = None) -> bool:
    """Load the best checkpoint's weights, and return whether they differ from the last. Every rank must call it."""
    wait_for_writer()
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
    folder, model = plan.output_dir if isinstance(plan, Plan) else plan, unwrap(model)
    manifest = {"step": plan.total, "settings": plan.settings} if isinstance(plan, Plan) else {}
    write = partial(write_folder, beside=beside, tokenizer=tokenizer)
    weights, changes = weights_to_store(model), dict[str, Any]()
    if adapters.has_adapter(model):
        others = adapters.adapter_files(model).get(adapters.OTHER_WEIGHTS, {})
        is_prompt = any(config.is_prompt_learning for config in cast(Any, model).peft_config.values())
        if any(tensor.requires_grad for tensor in others.values()) and not is_prompt:
            say("The base was trained too, so the adapter alone would not work. Only the merged model is exported.")
        else:
            write(folder / ADAPTER, manifest, model)
            if is_prompt or (isinstance(plan, Plan) and not plan.merge_adapter):
                return
        model = adapters.stock_model(model)
        weights, changes = merged_weights(model)
    if converted := as_stored(model, weights):
        manifest["converted"] = True
    write(folder / EXPORT, manifest, model, instead=(converted or weights, partial(write_config, model, **changes)))


def finish_run(plan: Plan, metrics: Mapping[str, float], predictions: Sequence[Mapping[str, Any]]) -> None:
    """Write the predictions, then the results, which mark the run as finished. Every rank must call it."""

    def write() -> None:
        if predictions:
            write_atomically(plan.output_dir / "predictions.jsonl", map(json_line, predictions))
        write_atomically(plan.output_dir / RESULTS, json.dumps({"step": plan.total, **metrics}) + "\n")

    wait_for_writer()
    on_rank_zero(write)
    unlock_folder(plan.output_dir)
    if metrics:
        say(f"Final: {format_metrics(metrics)}")
    for name in (ADAPTER, EXPORT):
        if plan.total and (plan.output_dir / name).exists():
            say(f"The {name} is in {plan.output_dir / name}")


def stop_run(plan: Plan, done: int, *, signalled: bool) -> SystemExit:
    """Say where the run stopped, and return the exit to raise: an error status only if a signal asked for it.

    Every rank must call it.
    """
    wait_for_writer()
    say(f"Stopped after step {done} of {plan.total}, saved in {plan.output_dir}. Run it again to continue.")
    unlock_folder(plan.output_dir)
    return SystemExit(STOPPED if signalled else 0)


@contextmanager
def clean_exit() -> Iterator[None]:
    """Around a recipe's `main`: print a user's mistake once, without a traceback, and leave the process group."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not end the run
    try:
        try:
            yield
            wait_for_writer()
        finally:
            abandon_writer()
    except UsageError as error:
        raise _report(str(error)) from None
    except BrokenPipeError:  # as after `--help | head`
        _drop_output()
        raise SystemExit(128 + signal.SIGPIPE) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        _drop_output()
        raise _report(f"Could not write {error.filename or 'the output'}: {error.strerror}.") from None
    except RuntimeError as error:
        if not re.search("Connection (closed|reset) by peer", str(error)):
            raise
        print(f"Rank {os.environ.get('RANK')} stops, because another rank has ended.", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        say("Interrupted. The last checkpoint stands.")
        raise SystemExit(130) from None
    except SystemExit as stop:
        traceback.clear_frames(stop.__traceback__)
        _leave_group()
        raise
    _leave_group()


def _report(mistake: str) -> SystemExit:
    """Print the message, and leave it for torchrun, which then ends its own long report with it."""
    message, when = printable(f"error: {mistake}"), int(time.time())
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Usually every rank meets the same mistake, and the launcher ends this one once the first has spoken.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(SECONDS_TO_LET_RANK_ZERO_SPEAK)
    print(message, file=sys.stderr)
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # This is what torch.distributed.elastic.multiprocessing.errors writes, less the traceback. The earliest failure
        # is shown last, and the ranks that this one brings down may fail within the same second.
        record = {"message": {"message": f"(none)\n\n{message}\n", "extraInfo": {"timestamp": str(when - 1)}}}
        with suppress(UsageError):
            write_atomically(Path(file), json.dumps(record))
    return SystemExit(2)


def _drop_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again


def _leave_group() -> None:
    if dist.is_initialized():
        # DDP must go first. If it holds the last reference to a gloo group, it joins the group's threads without
        # releasing the GIL, and now and then one of them is waiting for just that.
        gc.collect()
        dist.destroy_process_group()
