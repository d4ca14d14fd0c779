"""Settle a run's numbers before the model loads: its folder, where it resumes, its batch, length and cadence."""

import dataclasses
import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import yaml

from rawloop.batches import mixed_rows
from rawloop.checkpoint.manifest import changes, damage, read_manifest
from rawloop.checkpoint.run_folder import (
    ADAPTER,
    EXPORT,
    LOCK,
    MARK,
    RESULTS,
    RUN_FILE,
    find_checkpoint,
    list_checkpoints,
)
from rawloop.checkpoint.saving import as_json
from rawloop.data.cache import short_hash
from rawloop.data.mixing import MixedRows, mix_of
from rawloop.data.prepare import DEFAULT_EVAL_FRACTION
from rawloop.distributed import on_rank_zero, rank_and_world
from rawloop.errors import UsageError, say, suggest
from rawloop.folders import write_atomically
from rawloop.run.compiling import choose_compiling
from rawloop.run.datasets import with_dataset_metrics
from rawloop.run.flags import (
    USUAL_EXPORT,
    Flags,
    LoopFlags,
    ModelFlags,
    RunFlags,
    ScheduleFlags,
    SourceFlags,
    export_form,
)
from rawloop.run.identity import FIRST_READING, asked_batch, choose_folder, continue_run, identify, summarise_data
from rawloop.run.lock import lock_folder, unlock_folder
from rawloop.run.lora_flags import LoraFlags, trains_adapters
from rawloop.run.released import newest_saved, run_file_in

DEFAULT_EPOCHS = 3


@dataclass(frozen=True)
class Plan:
    """A run's folder, length, batch size and cadences, which are the same on every rank."""

    output_dir: Path
    checkpoint: Path | None  # to load before the first step
    start: int  # steps already done
    total: int  # 0 if the run only evaluates
    warmup: int
    batch_size: int
    eval_every: Fraction | None  # in steps; an epoch need not be a whole number of them
    save_every: Fraction | None
    settings: dict[str, Any]  # goes into each checkpoint, to be compared on resuming
    merge_adapter: bool = True
    eval_first: bool = False  # whether to evaluate before this start's first step
    eval_last: bool = False  # whether to evaluate after the loop, because no step of it will
    log_every: int = 1
    stop_after: int | None = None
    keep: int | None = None  # how many checkpoints, besides the best
    is_ranked: bool = False  # whether the best checkpoint is exported, so that every evaluated step must be saved
    saves_in_background: bool = False
    seed: int = 0
    sizes: tuple[int, ...] = ()  # the rows in each source of training data
    weights: tuple[float, ...] | None = None  # their shares of a step, if they are mixed by weight
    mixes: tuple[Any, Any] = (None, None)  # of the training and the evaluation rows, if the log reports on each source
    export: dict[str, Any] = dataclasses.field(default_factory=USUAL_EXPORT.copy)  # the form of model/
    results: dict[str, float] = dataclasses.field(default_factory=dict)  # of a finished run that only exports again

    def rows_at(self, step: int) -> list[int]:
        """Return the row numbers of a step, for all ranks together."""
        return mixed_rows(step, sizes=self.sizes, weights=self.weights, batch_size=self.batch_size, seed=self.seed)

    def logs_at(self, done: int) -> bool:
        return _is_due(done, self.log_every, self.total)

    def evaluates_at(self, done: int) -> bool:
        return _is_due(done, self.eval_every, self.total)

    def saves_at(self, done: int) -> bool:
        return _is_due(done, self.save_every, self.total) or (self.is_ranked and self.evaluates_at(done))

    def stops_at(self, done: int) -> bool:
        return done == self.stop_after and done < self.total


def _is_due(done: int, every: Fraction | int | None, total: int) -> bool:
    """Whether something that happens `every` so many steps, and at step `total`, is due after `done` steps."""
    return every is not None and (done == total or done // every > (done - 1) // every)


_latest: tuple[Flags, Plan] | None = None


def plan_of(args: Flags) -> Plan | None:
    """Return the plan that `plan_run` last made, if it was for these very settings."""
    return _latest[1] if _latest and _latest[0] is args else None


def plan_run(
    args: RunFlags, recipe: str, *, train: Any, valid: Any, metrics: Collection[str], world: int | None = None
) -> Plan:
    """Claim the run's folder and return its plan; exit if the run is already finished. Every rank must call it.

    `recipe` is the script's path. `train` and `valid` are anything with a length, or None; `Rows`, lists and tensors
    are also compared by content on resuming. `metrics` names what evaluation reports. `world` is the number of devices,
    if that is not the number of ranks.
    """
    global _latest
    metrics = with_dataset_metrics(args, metrics, train, valid)
    holds_out = isinstance(args, SourceFlags) and args.eval_fraction != 0 and args.do_train and args.do_eval
    if holds_out and valid is None and len(train) * DEFAULT_EVAL_FRACTION < 1:
        say(f"{len(train)} row(s) are too few to hold any out, so all are trained on and nothing is evaluated.")
    elif valid is None and (args.metric_for_best_model or not args.do_train):
        wish = "--metric_for_best_model" if args.do_train else "--do_train false"
        raise UsageError(f"{wish} needs evaluation data: give --eval_data_path or --eval_fraction.")
    elif _evaluates_on_start(args) and (valid is None or not args.do_eval):
        raise UsageError("--eval_on_start needs evaluation data: give --eval_data_path or --eval_fraction.")
    if valid is not None and args.metric_for_best_model and args.metric_for_best_model not in metrics:
        hint = suggest(args.metric_for_best_model, metrics)
        raise UsageError(f"--metric_for_best_model: this run reports only {', '.join(metrics)}.{hint}")
    plan = on_rank_zero(lambda: _plan(args, recipe, train, valid, world or rank_and_world()[1]))
    if plan is None:
        raise SystemExit(0)
    choose_compiling(args, plan.total, plan.batch_size / rank_and_world()[1])
    if (mix := mix_of(train)) and plan.total:
        say(mix.forecast(plan.total * plan.batch_size))
        plan = dataclasses.replace(plan, sizes=tuple(mix.sizes), weights=tuple(mix.weights or ()) or None)
    mixes: Any = tuple(rows.mix if isinstance(rows, MixedRows) else None for rows in (train, valid))
    _latest = args, dataclasses.replace(plan, mixes=mixes)
    return _latest[1]


def _evaluates_on_start(args: RunFlags) -> bool:
    return isinstance(args, ScheduleFlags) and args.eval_on_start


def _plan(args: RunFlags, recipe: str, train: Any, valid: Any, world: int) -> Plan | None:
    settings = identify(args, recipe, data_path=train, eval_data_path=valid)
    take_edited = args.resume_edited or not args.do_train  # evaluating changes nothing in the run
    folder = choose_folder(args, recipe, settings, take_edited=take_edited, batch=asked_batch(args))
    if not args.do_train:
        return _plan_evaluation(args, folder, settings, valid)

    lock_folder(folder)
    checkpoint = _choose_checkpoint(args.resume_from_checkpoint, folder)
    exports = [folder / name for name in (EXPORT, ADAPTER) if (folder / name).exists()]
    previous = checkpoint or next(filter(read_manifest, exports), None)
    manifest = (read_manifest(previous) if previous else None) or {"step": 0, "settings": {}}
    if previous and not manifest.get("settings"):
        raise UsageError(f"{previous} has no record of its settings, so it is another run's. Use another --output_dir.")
    saved = manifest["settings"]
    batch_size = _batch_size(args, saved.get("global_batch_size"), world)
    # In a run that goes by epochs, a batch larger than the data shrinks to it, or several epochs would be one step.
    # A resumed run does as it did when it began.
    may_shrink = saved["global_batch_size"] == len(train) if "global_batch_size" in saved else not args.max_steps
    if batch_size > len(train) and may_shrink:
        say(f"The data has fewer rows than a batch of {batch_size}, so each step takes its {len(train)}.")
        batch_size = len(train)
    settings["global_batch_size"] = batch_size
    if previous:
        settings = continue_run(previous, args, settings)

    epoch = Fraction(len(train), batch_size)
    total = args.max_steps or math.ceil(Fraction(str(args.num_train_epochs or DEFAULT_EPOCHS)) * epoch)
    # A warmup begins at the rate 0, so a run of one step has none.
    by_ratio = math.ceil(Fraction(str(args.warmup_ratio or 0)) * total) if total > 1 else 0
    warmup = saved.get("warmup", args.warmup_steps or by_ratio)
    earlier_total = saved.get("total_steps", total)
    if previous and FIRST_READING in settings:
        length = {"max_steps": None, "num_train_epochs": args.num_train_epochs}
        if args.max_steps is None and length.items() <= run_file_in(previous.parent).items():
            total = max(total, earlier_total)  # the same epochs may now hold fewer rows
    if total < earlier_total:
        raise UsageError(
            f"{previous} belongs to a run of {earlier_total} steps, and --max_steps or --num_train_epochs now asks "
            f"for {total}. Use --stop_after_step to stop early, or another --output_dir for a shorter run."
        )
    merges = not isinstance(args, LoraFlags) or args.merge_adapter
    has_its_exports = (folder / EXPORT).exists() or not merges
    results = _results_at(folder, total)
    is_finished = results is not None and has_its_exports and _are_whole(exports, checkpoint)
    if is_finished and not (merges and _exports_again(args, folder, bool(checkpoint) and manifest["step"] == total)):
        say(f"This run is finished: {total} steps, and the model is in {exports[0]}")
        unlock_folder(folder)
        return None
    if total > earlier_total and checkpoint is None:
        raise UsageError(f"{folder} has a finished model but no checkpoint to continue from. Use another --output_dir.")
    start = manifest["step"] if checkpoint else 0
    if args.stop_after_step is not None and args.stop_after_step <= start < total:
        say(f"{checkpoint} is already at step {start}. Raise or leave out --stop_after_step to go on.")
        unlock_folder(folder)
        return None

    _write_run_file(dataclasses.replace(args, global_batch_size=batch_size, gradient_accumulation_steps=1), folder)
    say(f"train: {summarise_data(train)}" + ("" if valid is None else f"\nevaluation: {summarise_data(valid)}"))
    say(f"{total:,} steps of {batch_size} rows ({float(total / epoch):.3g} epochs, {warmup} warmup steps) in {folder}")
    if checkpoint:
        say(f"Resuming from {checkpoint}, after step {start}")
    if total > earlier_total:
        say(f"The run grows from {earlier_total} to {total} steps: its warmup is kept and its decay recomputed.")
    evaluating = valid is not None and args.do_eval
    eval_every = {"steps": Fraction(args.eval_steps), "epoch": epoch}.get(args.eval_strategy) if evaluating else None
    save_every = {"steps": Fraction(args.save_steps), "epoch": epoch}.get(args.save_strategy)
    final_results = results if is_finished and results else {}
    return Plan(
        output_dir=folder,
        checkpoint=checkpoint,
        start=start,
        total=total,
        warmup=warmup,
        batch_size=batch_size,
        eval_every=eval_every,
        save_every=save_every,
        settings=settings | {"total_steps": total, "warmup": warmup},
        merge_adapter=merges,
        eval_first=evaluating and _evaluates_on_start(args) and start == 0,
        eval_last=evaluating and (eval_every is None or start == total) and not final_results,
        log_every=args.logging_steps,
        stop_after=args.stop_after_step,
        keep=args.save_total_limit,
        is_ranked=evaluating and args.metric_for_best_model is not None,
        saves_in_background=isinstance(args, LoopFlags) and args.save_in_background,
        seed=args.seed,
        sizes=(len(train),),
        export=export_form(args),
        results=final_results,
    )


def _plan_evaluation(args: RunFlags, folder: Path, settings: dict[str, Any], valid: Any) -> Plan:
    """Evaluate a training run's weights if `folder` holds one, writing beside its results and never over them."""
    weights = None
    is_trained = newest_saved(folder) or list_checkpoints(folder)
    if args.resume_from_checkpoint.lower() not in ("latest", "true", "false"):
        weights = _named_checkpoint(args.resume_from_checkpoint, folder)
    elif is_trained:
        final = folder / (ADAPTER if trains_adapters(args) else EXPORT)
        weights = find_checkpoint(final) or find_checkpoint(folder)
    model_name = args.model_name_or_path if isinstance(args, ModelFlags) else "the model"
    if weights is None and model_name is None:
        raise UsageError("--do_train false needs weights: give --model_name_or_path, or a trained run's --output_dir.")
    if is_trained:
        folder /= f"eval-{short_hash([dataclasses.asdict(args), settings, weights])[:8]}"
    lock_folder(folder)
    _write_run_file(args, folder)
    say(f"evaluation: {summarise_data(valid)}")
    say(f"Evaluating {weights or model_name}, results in {folder}")
    return Plan(folder, weights, 0, 0, 0, 1, None, None, settings, eval_last=True)


def _named_checkpoint(name: str, folder: Path) -> Path:
    path = Path(name).expanduser()
    path = path if path.exists() else folder / path
    found = find_checkpoint(path) if path.exists() else None
    if found is None:
        raise UsageError(f"--resume_from_checkpoint: no checkpoint at {name}.")
    return found


def _choose_checkpoint(name: str, folder: Path) -> Path | None:
    choice = name.lower()
    if choice == "false":
        if any(path.name not in (LOCK, MARK) for path in folder.iterdir()):
            raise UsageError(f"--resume_from_checkpoint false needs an empty --output_dir, and {folder} is not.")
        return None
    own = find_checkpoint(folder)
    if own == folder:
        raise UsageError(f"--output_dir {folder} is itself a checkpoint or a model. Give the run's folder.")
    if choice in ("latest", "true"):
        return own
    named = _named_checkpoint(name, folder)
    if own is None or own.samefile(named):
        return named
    if named.parent.samefile(folder):
        raise UsageError(f"Resuming from {named} would overwrite later work, up to {own}. Use another --output_dir.")
    if (read_manifest(own) or {})["step"] <= (read_manifest(named) or {})["step"]:
        raise UsageError(f"--output_dir already holds {own}, which does not continue {named}. Use another folder.")
    return own  # the same command again, after this folder has got further than where it began


def _batch_size(args: RunFlags, saved: int | None, world: int) -> int:
    product = args.per_device_train_batch_size * args.gradient_accumulation_steps * world
    if args.global_batch_size is None:
        if saved not in (None, product):
            say(f"A resumed run keeps its batch of {saved} rows; these flags and ranks alone would give {product}.")
        return saved or product
    if args.gradient_accumulation_steps != 1 and product != args.global_batch_size:
        raise UsageError(
            f"--global_batch_size is {args.global_batch_size}, but --gradient_accumulation_steps makes it {product}. "
            "Give one of them."
        )
    return args.global_batch_size


def _results_at(folder: Path, step: int) -> dict[str, float] | None:
    """Return the final metrics, if the run has finished at this step."""
    try:
        results = dict(json.loads((folder / RESULTS).read_bytes()))
        return results if results.pop("step") == step else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _exports_again(args: RunFlags, folder: Path, has_last_checkpoint: bool) -> bool:
    """Whether the flags ask for a finished run's `model/` in another form."""
    made = (read_manifest(folder / EXPORT) or {}).get("export", USUAL_EXPORT)
    if made == export_form(args):
        return False
    if not has_last_checkpoint:
        raise UsageError(
            f"{folder / EXPORT} was written with another --export_dtype or --max_shard_size, and the last step has no "
            "checkpoint to export again. To convert it, use from_pretrained and then save_pretrained to a new folder."
        )
    say("This run is finished, so it is only exported again, as --export_dtype and --max_shard_size now ask.")
    return True


def _are_whole(exports: list[Path], checkpoint: Path | None) -> bool:
    """Say what has changed in a finished run's exports. An edit of their settings is the user's, and is no damage."""
    for export in exports:
        if fault := damage(export):
            if checkpoint is None:
                raise UsageError(
                    f"{export} is damaged ({fault}), and there is no checkpoint to build it from. Move it away "
                    "to train again."
                )
            say(f"{export} is damaged ({fault}), so it is built again from the checkpoints.")
            return False
        for name in changes(export):
            say(f"{export / name} has changed. If you did not edit it, delete {export} and run this again.")
    return bool(exports)


def _write_run_file(args: RunFlags, folder: Path) -> None:
    values = dataclasses.asdict(args) | {"output_dir": args.output_dir or str(folder)}
    values["resume_edited"] = False  # or repeating the run from this file would let every later edit through
    write_atomically(folder / RUN_FILE, yaml.safe_dump(as_json(values), sort_keys=False))
