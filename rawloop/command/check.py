"""`rawloop check`: does a recipe, edited or not, still keep the guarantees?"""

import re
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rawloop.command.trials import (
    TrialFailed,
    flags_of,
    norm_difference,
    run_command,
    run_recipe,
    training_lines,
    unmoved_weights,
    weight_distance,
)
from rawloop.errors import UsageError, say
from rawloop.run.released import run_file_in

Trial = Callable[..., Path]
SAVE_EVERY, STOP, TOTAL = 2, 3, 6
NORM_TOLERANCE, WEIGHT_TOLERANCE = 1e-3, 0.05
NEEDED_FLAGS = ("output_dir", "max_steps", "save_steps")
CONTROLLED = {
    "mixed_precision": "no",
    "dtype": "fp32",
    "global_batch_size": 7,  # divides evenly among neither ranks nor micro-batches, which shows up wrong averages
    "gradient_accumulation_steps": 1,
    "max_steps": TOTAL,
    "num_train_epochs": None,
    "stop_after_step": "none",
    "warmup_steps": 0,  # in a long warmup the first updates would be lost in rounding
    "warmup_ratio": None,
    "weight_decay": 0,  # it would move weights that have no gradient
    "logging_steps": 1,
    "save_strategy": "steps",
    "save_steps": SAVE_EVERY,
    "save_total_limit": 2,
    "resume_from_checkpoint": "latest",
    "do_train": True,
    "do_eval": False,
    "eval_on_start": False,
    "merge_adapter": True,
    "export_dtype": "fp32",  # rounding would hide a difference, or look like one
    "preview": False,
    "metric_for_best_model": "none",
    "greater_is_better": "none",
    "report_to": "none",
    "project": "rawloop",
}
WITHOUT_DROPOUT = {"disable_dropout": True, "lora_dropout": None, "stop_after_step": STOP}
# A trial can do without these. Without any other flag that it sets, its check cannot apply.
OPTIONAL_FLAGS = {"stop_after_step", "lora_dropout"}


class CannotApply(Exception):
    """The check makes no sense for this script or machine."""


def check_gradients(trial: Trial) -> tuple[bool, str]:
    run = trial("unbroken")
    unmoved, count = unmoved_weights(run / f"checkpoint-{TOTAL - SAVE_EVERY}", run / f"checkpoint-{TOTAL}")
    examples = f", but not {', '.join(unmoved[:3])}{', ...' if len(unmoved) > 3 else ''}" if unmoved else ""
    return 2 * len(unmoved) < count, f"the loss moved {count - len(unmoved)} of {count} trained tensors{examples}"


def check_micro_batches(trial: Trial) -> tuple[bool, str]:
    whole = trial("whole", **WITHOUT_DROPOUT)
    if not (calls := _total(whole, "micro_batches")):  # the script does not count them
        return _compare(whole, trial("cut", per_device_train_batch_size=2, **WITHOUT_DROPOUT))
    size = run_file_in(whole).get("per_device_train_batch_size", 1)
    for other_size in [2, 1] if size > 2 else [3 - size]:
        cut = trial(f"cut-{other_size}", per_device_train_batch_size=other_size, **WITHOUT_DROPOUT)
        if (other_calls := _total(cut, "micro_batches")) != calls:
            passed, detail = _compare(whole, cut)
            return passed, f"{detail} ({calls} micro-batches against {other_calls})"
    return False, f"both runs made {calls} micro-batches: --per_device_train_batch_size is ignored"


def check_ranks(trial: Trial) -> tuple[bool, str]:
    if torch.cuda.device_count() == 1:
        raise CannotApply("there is one GPU; set CUDA_VISIBLE_DEVICES= to run this check on the CPU")
    one, two = trial("whole", **WITHOUT_DROPOUT), trial("ranks", ranks=2, **WITHOUT_DROPOUT)
    passed, detail = _compare(one, two)
    if not (one / "metrics.jsonl").exists():  # the script does not count its rows
        return passed, detail
    rows = _total(one, "rows"), _total(two, "rows")
    shared = _total(two, "micro_batches") >= 2 * STOP
    return passed and shared and rows[0] == rows[1], f"{detail} ({rows[0]} rows on one rank, {rows[1]} on two)"


def check_resume(trial: Trial) -> tuple[bool, str]:
    unbroken, broken = trial("unbroken"), trial("broken", stop_after_step=STOP)
    before, stop = training_lines(broken), STOP
    if len(before) == TOTAL:  # the script cannot stop early, so it is taken back to where a kill could have left it
        before, stop = [], TOTAL - SAVE_EVERY
        for path in set(broken.iterdir()) - {broken / f"checkpoint-{stop}"}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    trial("broken", again=True)
    # Starting over would end with the same weights, but its first lines would hold other timings.
    kept, added = training_lines(broken)[: len(before)], training_lines(broken)[len(before) :]
    if kept != before or [line["step"] for line in added] != [*range(stop + 1, TOTAL + 1)]:
        return False, f"the run did not stop after step {stop} and continue from there"
    exact = not torch.accelerator.is_available()
    passed, detail = _compare(unbroken, broken, after=stop - len(before), exact=exact)
    # The last checkpoints can agree although something that only the exported model shows was forgotten.
    if passed and (unbroken / "model").is_dir():
        apart = weight_distance(unbroken / "model", broken / "model") / _last_move(unbroken, TOTAL)
        if apart > (0 if exact else WEIGHT_TOLERANCE):
            return False, f"the checkpoints agree, but the weights in model/ differ by {apart:.2g} of the last move"
    return passed, detail


def check_export(trial: Trial) -> tuple[bool, str]:
    run = trial("unbroken")
    if not (run / "model").is_dir():
        return False, "the finished run has no model folder"
    script = Path(__file__).with_name("reload_export.py")
    output = run_command([sys.executable, str(script), str(run / "model"), str(run / f"checkpoint-{TOTAL}")])
    swapped, difference = map(float, output.split()[-2:])
    if swapped and not difference:
        return True, f"{swapped:.0f} tensors are not the trained ones, but others that the last checkpoint holds"
    return difference == 0, f"weights differ from the last checkpoint's by {difference:.2g}"


CHECKS = {
    "gradients": (
        check_gradients,
        "The loss is cut off from the model: part of it is computed under torch.no_grad(), detached, or turned into a "
        "number and back. Or the learning rate is too small to change a weight.",
    ),
    "micro-batches": (
        check_micro_batches,
        "Each micro-batch's loss is a mean, or is divided by its own count. Sum it, and divide once by the targets of "
        "the whole step. Rows that see each other or padding, and batch norm, also cause this.",
    ),
    "ranks": (
        check_ranks,
        "Every rank trains on the same rows; or the loss is not multiplied by the number of ranks, whose gradients "
        "are averaged; or a weight is used outside the forward that DDP or FSDP wraps.",
    ),
    "resume": (
        check_resume,
        "Something that changes during training is not in the checkpoint (the optimizer, a moving average, a "
        "counter), or random numbers are drawn without seed_step.",
    ),
    "export": (
        check_export,
        "The wrapper was saved instead of the model in it, a layer was added that the model's class does not have, "
        "the tokenizer was left out, or the exported weights (a moving average, say) are not in the checkpoint.",
    ),
}


def check_script(script: Path, user_flags: list[str], names: list[str]) -> bool:
    """Run the named checks, print a line for each, and return whether none failed."""
    known = flags_of(script)
    if lacking := [f"--{name}" for name in NEEDED_FLAGS if name not in known]:
        raise UsageError(f"{script.name} cannot be checked, because its --help does not list {', '.join(lacking)}.")
    xla = bool(re.search(rb"^\s*(import|from) torch_xla", script.read_bytes(), re.MULTILINE))
    can_cut = "global_batch_size" in known and b"lomo_backward" not in script.read_bytes()
    accumulates = "gradient_accumulation_steps" in known
    one_batch = {} if accumulates else {"per_device_train_batch_size": CONTROLLED["global_batch_size"]}
    failures = 0
    with tempfile.TemporaryDirectory(prefix="rawloop-check-") as scratch:
        done: set[str] = set()

        def trial(name: str, *, ranks: int = 1, again: bool = False, **settings: Any) -> Path:
            if lacking := sorted(settings.keys() - known - OPTIONAL_FLAGS):
                raise CannotApply(f"the script has no --{lacking[0]}")
            if again or name not in done:
                settings = CONTROLLED | one_batch | settings | {"output_dir": Path(scratch, name)}
                run_recipe(script, user_flags, {key: settings[key] for key in settings if key in known}, ranks, xla=xla)
                done.add(name)
            return Path(scratch, name)

        for name in names:
            check, usual_cause = CHECKS[name]
            try:
                if check is check_micro_batches and not (accumulates or can_cut):
                    raise CannotApply("the script has no --gradient_accumulation_steps, so a step is one forward")
                passed, detail = check(trial)
            except CannotApply as reason:
                print(f"skip  {name}: {reason}", flush=True)
                continue
            except TrialFailed as failure:
                if not done:
                    raise UsageError(f"{script.name} does not run with these flags:\n{failure}") from None
                passed, detail = False, "\n" + textwrap.indent(str(failure), " " * 8)
            say(f"{'pass' if passed else 'FAIL'}  {name}: {detail}")
            if not passed:
                failures += 1
                print(textwrap.indent(textwrap.fill(f"Usual cause: {usual_cause}", 100), " " * 6), flush=True)
            for finished in done - {"whole", "unbroken"}:  # a large model's checkpoints would soon fill the disk
                shutil.rmtree(Path(scratch, finished), ignore_errors=True)
    return failures == 0


def _total(run: Path, name: str) -> int:
    return sum(line.get(name, 0) for line in training_lines(run))


def _last_move(run: Path, step: int) -> float:
    earlier = (step - 1) // SAVE_EVERY * SAVE_EVERY
    return weight_distance(run / f"checkpoint-{step}", run / f"checkpoint-{earlier}")


def _compare(first: Path, second: Path, *, after: int = 0, exact: bool = False) -> tuple[bool, str]:
    """Adam hides a gradient that is wrong by a factor, so the norm is compared as well as the weights."""
    norms, step = norm_difference(first, second, after=after), training_lines(first)[-1]["step"]
    last, moved = first / f"checkpoint-{step}", _last_move(first, step)
    if not moved > 0:
        return False, "the weights did not change in training, so there is nothing to compare"
    weights = weight_distance(last, second / last.name) / moved
    norm_tolerance, weight_tolerance = (0, 0) if exact else (NORM_TOLERANCE, WEIGHT_TOLERANCE)
    passed = norms <= norm_tolerance and weights <= weight_tolerance
    return passed, f"grad_norm differs by {norms:.2g} of its size, the weights by {weights:.2g} of their last move"
